"""Capacitors and regulators, judged by what the fit shows them to have done in each interval."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.special

from pydsse.calibration import bands, beliefs
from pydsse.calibration.finding import CANNOT_TELL, Finding, dated
from pydsse.calibration.hypotheses import Patch
from pydsse.calibration.linearisation import Linearisation
from pydsse.calibration.model import Model
from pydsse.calibration.search import Search
from pydsse.estimator import assumptions as assumed
from pydsse.estimator.relays import Relay
from pydsse.grid.controls import CapacitorControl, Regulator
from pydsse.grid.element import Element
from pydsse.grid.matrices import GROUND, SwitchedMatrix
from pydsse.opendss import corrections
from pydsse.physics.native import Product

_FEWEST_BLOCKS = 3  # in which a bank must be seen not to be as it should
_SET_POINTS = np.arange(-8, 8.1, 0.25)  # volts from the script's, on the relay's 120
_COMPENSATIONS = ((0, 0), (1, 2), (2, 2), (2, 4), (3, 6), (4, 4), (5, 10), (6, 6), (8, 8))  # R and X in volts
_OWN_COMPENSATION = 0.7  # the probability that the script's is right, if another setting is wrong
_COMPENSATION_ERROR = 0.05  # of the compensator's volts, from the current's unmetered parts
_USUAL = (0.1, 0.9)  # quantiles that leave out the intervals in which a tap was on its way


def capacitors(search: Search, flow: Linearisation) -> Iterator[Finding]:
    model, feeder, table = search.model, search.model.feeder, search.model.feeder.control_table
    controls = {each.element: each for each in feeder.capacitor_controls if each.active}
    for row, control in enumerate(model.controls.tolist(), model.of_controls.start):
        if table.kind[control] != "capacitor" or not feeder.elements.enabled[table.element[control]]:
            continue
        bank, scripted = feeder.elements[table.element[control]], int(feeder.state[control])
        doubt = np.sqrt(search.seen_variance[row])
        status = scripted + search.seen_mean[row] + model.shared[row] - model.shared[row].mean()
        if relay := controls.get(int(table.element[control])):
            due, usual = _called_for(model, flow, relay, scripted), bank.steps
        else:
            due, usual = np.ones(len(status), bool), scripted
        since = _last_change(status, due)
        due[:since] = False
        if due.sum() < _FEWEST_BLOCKS * bands.BLOCK:
            continue

        # A bank that has moved was in one state or the other.
        odds = 1 if since else assumed.OTHER_STATUS_PROBABILITY[""]
        states = [
            _State(
                _status(closed, bank.steps),
                closed,
                np.log(odds),
                corrections.bank_status(bank, feeder, closed),
            )
            for closed in ([0] if relay else range(bank.steps + 1))
            if closed != usual
        ]
        if not relay and usual == bank.steps == 1:
            states += _blown_fuses(search.trunk, bank)
        level, spread = status[due].mean(), np.hypot(doubt, assumed.PRIMARY_IMPEDANCE_SPREAD)
        levels, log_odds = np.transpose([*((each.level, each.log_odds) for each in states), (usual, 0)])
        posterior = scipy.special.softmax(log_odds - ((level - levels) / spread) ** 2 / 2)[:-1]
        state, probability = states[posterior.argmax()], posterior.max()
        if posterior.sum() < beliefs.SURE_OF_SCRIPT:
            continue

        kvar, (start, when) = bank.rated_kva / bank.steps, dated(model.history, since)
        note = (
            f"{'While its control calls for it, the' if relay else 'The'} voltages and flows show "
            f"{level * kvar:.0f} ± {doubt * kvar:.0f} kvar there, and it should give {usual * kvar:.0f}.{when}"
        )
        if probability < beliefs.WORTH_LISTING:
            state, probability = state._replace(text=CANNOT_TELL, commands=[]), posterior.sum()
            note += " The bank is too small to see with these meters."
        yield Finding(
            kind="capacitor",
            element=bank.name,
            model="switched" if relay else _status(usual, bank.steps),
            found=state.text,
            probability=probability,
            note=note,
            bus=feeder.buses.names[model.tree.near[table.element[control]]],
            customers=int(feeder.loads.sum()),
            effect=np.abs(flow.by_shared[row, model.is_voltage]).mean() * abs(state.level - usual),
            since=start,
            commands=tuple(state.commands),
        )


class _State(NamedTuple):
    text: str
    level: float  # in the bank's steps
    log_odds: float  # against the script, from all but that level
    commands: list[str]


def _blown_fuses(trunk: Patch, bank: Element) -> list[_State]:
    """Those of a grounded wye, which show in how the phases differ."""
    if bank.phases != 3 or len(bank.nodes) != 2 or (bank.nodes[1] != GROUND).any() or not bank.closed.all():
        return []
    ports = bank.nodes.T
    kvar = (np.abs(trunk.flow.across(ports)) ** 2 * np.diag(bank.primitive)[:3].imag / 1000)[:, None]
    directions = trunk.flow.by_port_power(trunk.by_injection, ports).imag * kvar
    score, information = (
        directions @ trunk.fit.weighted[:, 0],
        directions @ trunk.fit.noise.weights[0] @ directions.T,
    )
    states = []
    for blown in itertools.chain(*(itertools.combinations(range(3), count) for count in (1, 2))):
        uneven = np.isin(range(3), blown) - len(blown) / 3
        log_odds = uneven @ score - uneven @ information @ uneven / 2 + np.log(beliefs.BLOWN_FUSES / 6)
        text = "off on phase " + " and ".join(str(trunk.flow.feeder.phase[ports[k, 0]]) for k in blown)
        states.append(_State(text, 1 - len(blown) / 3, log_odds, corrections.blown_fuses(bank, blown)))
    return states


def _status(closed: int, steps: int) -> str:
    return "off" if not closed else "on" if steps == 1 else f"{closed} of {steps} steps on"


def _last_change(status: np.ndarray, due: np.ndarray) -> int:
    """The interval at which the mean of the `due` statuses moves by most, if that is most of a step; else 0."""
    rows, least = np.flatnonzero(due), _FEWEST_BLOCKS * bands.BLOCK
    if len(rows) <= 2 * least:
        return 0
    count = np.arange(least, len(rows) - least)
    excess = np.cumsum(status[rows] - status[rows].mean())[count - 1]
    weight = 1 / count + 1 / (len(rows) - count)
    best = (excess**2 * weight).argmax()
    return int(rows[count[best]]) if abs(excess[best]) * weight[best] > 0.5 else 0


def _currents(flow: Linearisation, matrix: SwitchedMatrix) -> np.ndarray:
    return Product(matrix, flow.feeder.state)(flow.voltages[:-1].T, flow.steps.state)


def _across(flow: Linearisation, ends: tuple[tuple[int, ...], ...]) -> np.ndarray:
    """(intervals, pairs) volts."""
    ports = np.reshape(ends, (-1, 2)).astype(int)
    volts = flow.voltages[ports[:, 0]] - flow.voltages[ports[:, 1]]
    return (np.exp(flow.levels(ports) + 1j * np.angle(volts))).T


def _called_for(model: Model, flow: Linearisation, control: CapacitorControl, scripted: int) -> np.ndarray:
    """A mask of the intervals in which a bank's control would have it closed."""
    on, off, nothing = control.onsetting, control.offsetting, np.zeros(len(model.history), bool)
    if control.type == "time":
        return np.asarray((model.history.time.hour - on) % 24 < (off - on) % 24)
    volts = _across(flow, control.ends)
    if control.type == "voltage":
        value, on, off = -_of_phase(np.abs(volts), control.ptphase) / control.ptratio, -on, -off
    elif control.type in ("current", "kvar") and control.monitored in flow.feeder.elements:
        amps = _currents(flow, flow.feeder.currents_into(control.monitored, control.terminal))
        kvar = (volts * amps.conj()).imag.sum(axis=1) / 1000
        value = kvar if control.type == "kvar" else _of_phase(np.abs(amps), control.ctphase) / control.ctratio
    else:
        return nothing
    return nothing | bool(scripted) if (value > off).all() and not (value > on).any() else value > on


def _of_phase(values: np.ndarray, phase: int | str) -> np.ndarray:
    if isinstance(phase, int):
        return values[:, min(phase, values.shape[1]) - 1]
    return getattr(values, {"avg": "mean"}.get(phase, phase))(axis=1)


def regulators(search: Search, flow: Linearisation) -> Iterator[Finding]:
    """A regulator keeps its relay's voltage in its band. Settings are as likely as the fitted voltages keep to theirs."""
    model, feeder, table = search.model, flow.feeder, flow.feeder.control_table
    for setting in feeder.regulators:
        if not setting.active or setting.control < 0:
            continue
        tap, step = flow.steps.state[:, setting.control], table.step[setting.control]
        free = (tap > table.lowest[setting.control] + step) & (tap < table.highest[setting.control] - step)
        level = flow.levels_by_shared(np.array(setting.ends)).mean(axis=1)
        doubt = np.sqrt(
            max(level @ search.mean_covariance @ level, 0) / step**2 + assumed.POSITION_TOLERANCE**2
        )
        if doubt > 1 or free.sum() < _FEWEST_BLOCKS * bands.BLOCK:  # no meter shows where its tap is
            continue
        parts = _across(flow, setting.ends), _currents(flow, feeder.sensed_currents(setting))
        compensation = abs(complex(setting.r, setting.x)) * np.abs(parts[1]).mean() / setting.ctprim
        doubt = np.hypot(doubt, _COMPENSATION_ERROR * compensation / setting.vreg / step)
        probes = np.hstack([*parts, _across(flow, setting.remote_ends)])[free]
        options = [setting, *(replace(setting, r=r, x=x) for r, x in _COMPENSATIONS if not setting.bus)]
        beyond = np.array([_beyond_band(each, np.nan_to_num(probes), tap[free], step) for each in options])
        fits = -((beyond / doubt) ** 2) / 2
        prior = np.append(
            _OWN_COMPENSATION, np.full(len(options) - 1, (1 - _OWN_COMPENSATION) / len(_COMPENSATIONS))
        )
        others = fits + np.log(beliefs.WRONG_SETTING * prior / len(_SET_POINTS))[:, None]
        probability = scipy.special.expit(scipy.special.logsumexp(others) - fits[0, len(_SET_POINTS) // 2])
        if probability < beliefs.WORTH_LISTING:
            continue

        best = scipy.special.logsumexp(others, axis=1).argmax()
        shift = scipy.special.softmax(others[best]) @ _SET_POINTS
        real = replace(options[best], vreg=round(setting.vreg + shift, 1))
        missed = beyond[0, len(_SET_POINTS) // 2] * step
        note = f"With the script's settings its relay would be up to {missed * setting.vreg:.1f} V outside its band"
        found, commands = _settings(real), [corrections.regulator_settings(real)]
        if beyond[best].min() > 3 * doubt or np.ptp(np.quantile(tap, _USUAL)) < step / 2:
            found, commands = "not regulating", []
            note += ", and its tap does not move as any other setting would have it. It may be stuck, or run by hand."
        else:
            note += ", and with these it stays inside."
        far = model.tree.far[setting.element]
        yield Finding(
            *("tap", feeder.elements.names[setting.element], _settings(setting), found, probability, note),
            *(
                feeder.buses.names[far],
                int(model.tree.beyond(far, model.tree.device_bus).sum()),
                missed,
                None,
                tuple(commands),
            ),
        )


def _settings(regulator: Regulator) -> str:
    return f"vreg={regulator.vreg:g} r={regulator.r:g} x={regulator.x:g}"


def _beyond_band(setting: Regulator, probes: np.ndarray, tap: np.ndarray, step: float) -> np.ndarray:
    """For each of the set points: the tap steps by which the relay's usual range overhangs the band."""
    phases = len(setting.ends)
    places = slice(phases), slice(phases, 2 * phases), slice(2 * phases, None)
    offset, half_width = Relay(setting, *places).offset(probes, tap, step)
    by_volt = Relay(replace(setting, vreg=setting.vreg + 1), *places).offset(probes, tap, step)[0] - offset
    moved = offset + _SET_POINTS[:, None] * by_volt
    low, high = (
        np.quantile(moved + half_width, _USUAL[0], axis=1),
        np.quantile(moved - half_width, _USUAL[1], axis=1),
    )
    return np.hypot(np.minimum(low, 0), np.maximum(high, 0))
