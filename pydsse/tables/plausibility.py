"""Refuses readings that are plainly in the wrong unit or sign, or have P and Q swapped.

Such a mistake affects a whole kind of channel, so each kind is compared with the feeder's base case, and a
few wrong meters are left to the estimator. The base case is only a rough guide: nominal loads can be several
times off, and generation that the model lacks reverses P by day.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from pydsse.errors import InputError, some_of
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import Channels
from pydsse.metering.measure import base_case, measure, wrapped
from pydsse.metering.quantities import ENERGY, QUANTITY
from pydsse.metering.readings import Readings
from pydsse.metering.sensors import Sensors
from pydsse.metering.voltmeters import nominal_volts
from pydsse.tables.cells import Source
from pydsse.tables.findings import option
from pydsse.tables.layout import Layout
from pydsse.tables.names.places import KEPT
from pydsse.tables.reader import read_readings

SAMPLED_STEPS = 48
MOST = 0.75  # of a kind's channels
DAYLIGHT_HOURS = 16
TOO_LARGE, TOO_SMALL = 60, 1 / 200  # times the base case

_MOST_OPTIONS = 9  # in one piece of advice
_SIGN = (
    "have the opposite sign: consumption is positive, so generation and the source read negative; "
    "they need a scale of -1"
)


@dataclass(frozen=True)
class _Kinds:
    """Indices of the channels whose base-case value is large enough to compare with."""

    expected: np.ndarray
    volts: list[np.ndarray]  # by quantity and voltage level
    angles: list[np.ndarray]
    powers: dict[tuple[str, str], np.ndarray]  # by quantity, and load, generator or flow
    pairs: list[np.ndarray]  # (2, meters) P and Q, of loads and of flows, where P is the larger
    taps: np.ndarray


@lru_cache(KEPT)
def _kinds(channels: Channels) -> _Kinds:
    feeder = channels.feeder
    is_power = channels.of("p", "q")
    base = base_case(feeder)
    expected = measure(channels, base)[0]
    real = measure(replace(channels, quantity=np.where(is_power, "p", channels.quantity)), base)[0]
    size = np.abs(expected)
    level = feeder.base_volts[channels.node]
    on_phase = feeder.phase_nodes[channels.node]

    at_source = (channels.place == "node") & np.isin(channels.index, feeder.source_nodes)
    flow = at_source | np.isin(channels.place, ("terminal", "element"))
    role = np.where(flow, "flow", np.where(real > 0, "load", "generator"))
    storage = np.flatnonzero(feeder.device_kind == "storage")
    role[(channels.place == "device") & np.isin(channels.index, storage)] = "storage"
    usable = (size > 0.05) & (size > 0.05 * np.abs(real)) & (on_phase | ~flow)
    powers = {
        (quantity, each): np.flatnonzero(channels.of(quantity) & (role == each) & usable)
        for quantity in "pqi"
        for each in ("load", "generator", "flow")
    }
    q_of = {channels.meter[k]: k for k in np.flatnonzero(channels.of("q"))}
    pairs = []
    for each in ("load", "flow"):
        both = [(k, q_of[channels.meter[k]]) for k in powers["p", each] if channels.meter[k] in q_of]
        pairs.append(np.array([(p, q) for p, q in both if size[p] > 1.3 * size[q]], int).reshape(-1, 2).T)

    volts = []
    octave = np.round(np.log2(level))
    for quantities in (("v",), ("vre", "vim")):
        chosen = channels.of(*quantities) & on_phase & (size > 0.4 * level)
        volts += [np.flatnonzero(chosen & (octave == each)) for each in np.unique(octave[chosen])]
    angles = [np.flatnonzero(channels.of(quantity) & on_phase & (size > 20)) for quantity in ("vang", "iang")]
    return _Kinds(expected, volts, angles, powers, pairs, np.flatnonzero(channels.of("tap")))


class _Sample:
    """Some steps of the readings, and what they say of each channel."""

    def __init__(self, readings: Readings) -> None:
        self._time = readings.time
        self.channels = readings.sensors.channels
        self.kinds = _kinds(self.channels)
        self._rows: np.ndarray | slice = slice(None)
        if len(readings) > SAMPLED_STEPS:
            self._rows = _sampled_steps(readings)
            self.values = readings.at(self._rows)
        else:
            self.values = readings.values
        self.count = (~np.isnan(self.values)).sum(axis=0)
        self.typical = self.values[0]
        if len(self.values) > 1:
            middle = np.maximum(self.count - 1, 0)[None] // 2
            self.typical = np.take_along_axis(np.sort(self.values, axis=0), middle, axis=0)[0]
        self.ratio = self.typical / self.kinds.expected

    @cached_property
    def clock_hours(self) -> float:
        """How far around the clock the steps reach."""
        hours = np.sort(self._time.asi8[self._rows] / 3.6e9 % 24)
        return float(24 - np.diff(hours, append=hours[0] + 24).max())

    @property
    def has_night(self) -> bool:
        return self.clock_hours > DAYLIGHT_HOURS

    def most(self, kind: np.ndarray, wrong: np.ndarray, at_least: int = 2) -> bool:
        """`wrong` marks channels of `kind`. A lone one counts only where there is little else."""
        count = np.count_nonzero(wrong)
        if not count or count < min(at_least, np.count_nonzero(self.count) / 4):
            return False
        return bool(count >= MOST * np.count_nonzero(self.count[kind]))

    def persists(self, holds: np.ndarray, count: np.ndarray) -> np.ndarray:
        """The columns that hold in nearly all of their `count` steps, or for longer than the sun can shine."""
        share = min(0.9, DAYLIGHT_HOURS / max(self.clock_hours, 1))
        return holds.sum(axis=0) >= np.maximum(share * count, 1)

    def finding(self, wrong: np.ndarray, problem: str, advice: str = "") -> str:
        names = self.channels.names
        k = wrong[0]
        example = f"{names[k]} reads about {self.typical[k]:.4g}, and the model's base case has {self.kinds.expected[k]:.4g}"
        return f"{some_of((names[k] for k in wrong), 3)} {problem} ({example}){advice and '; '}{advice}"

    def advice(self, wrong: np.ndarray, flag: str, value: str, tolerance: float) -> str:
        """Options that reach the wrong channels, and none that is within `tolerance` times of its base case."""
        names = self.channels.names
        is_right = np.abs(np.log(np.abs(self.ratio))) < np.log(tolerance)
        is_right[wrong] = False
        right = [names[k] for k in np.flatnonzero(is_right)]
        spoilt = {scope for name in right for scope in _scopes(name)}
        scopes = dict.fromkeys(next(each for each in _scopes(names[k]) if each not in spoilt) for k in wrong)
        if len(scopes) > _MOST_OPTIONS:
            return f"give {flag} NAME={value} with the name of their file or column, or a scale in the sensors file"
        options = []
        for scope in scopes:
            written = scope.partition(":")[0]
            options.append(option(flag, scope, value + "h" * (written in ENERGY)))
        return f"give {' '.join(options)}"


def _scopes(channel: str) -> tuple[str, ...]:
    """The names by which an option can reach a channel, from the widest."""
    return channel.partition(":")[0], f"{channel.partition('.')[0]}.*", channel


def _sampled_steps(readings: Readings) -> np.ndarray:
    """Spaced by the golden ratio, which cannot fall in step with the day. A slow meter that they miss adds its own."""
    steps = (np.arange(SAMPLED_STEPS) * (5**0.5 - 1) / 2 % 1 * len(readings)).astype(int)
    for series in readings.series:
        if series.span > 1:
            continue
        unseen = np.flatnonzero(
            np.isnan(series.values[(steps - series.start).clip(0, len(series.values) - 1)]).all(axis=0)
        )
        if len(unseen):
            own = np.flatnonzero(~np.isnan(series.values[:, unseen[0]])) + series.start
            steps = np.append(steps, own[:: max(1, len(own) // SAMPLED_STEPS)])
    return np.unique(steps)


def read_plausible(
    sources: Source | Sequence[Source],
    feeder: Feeder,
    sensors: Source | None,
    layout: Layout | None,
    known: Sensors | None = None,
) -> Readings:
    """As read_readings, followed by check_plausible."""
    readings = read_readings(sources, feeder, sensors, layout, known)
    check_plausible(readings, layout, "A sensors file can rename and scale them")
    return readings


def check_plausible(readings: Readings, layout: Layout | None, remedy: str) -> None:
    """Raises InputError that names each wrong kind of channel, and ends with `remedy`."""
    if layout and not layout.unit_check:
        return
    with np.errstate(divide="ignore", invalid="ignore"):
        sample = _Sample(readings)
        units = [*_voltages(sample), *_angles(sample), *_taps(sample), *_sizes(sample)]
        findings = units + ([*_swaps(sample)] or [*_signs(sample)])
    if findings:
        raise InputError(
            f"{'. '.join(findings[:4])}. {remedy}; if they are right as they are, give --no-unit-check"
        )


def _voltages(sample: _Sample) -> Iterator[str]:
    for kind in sample.kinds.volts:
        is_magnitude = sample.channels.quantity[kind[0]] == "v"
        # The parts of a phasor also turn with the angle reference.
        low, high = (0.7, 1.35) if is_magnitude else (0.03, 30)
        ratio = np.abs(sample.ratio[kind])
        for wrong in ((ratio > 0) & (ratio < low), ratio > high):
            if sample.most(kind, wrong):
                yield _voltage_unit(sample, kind[wrong], high)
        if is_magnitude and sample.most(kind, wrong := sample.ratio[kind] < 0):
            yield sample.finding(kind[wrong], "have the wrong sign for a magnitude")


def _voltage_unit(sample: _Sample, wrong: np.ndarray, tolerance: float) -> str:
    ratio = float(np.median(np.abs(sample.ratio[wrong])))
    nominal = float(np.median(nominal_volts(sample.channels[wrong])))

    def fits(scale: float) -> bool:
        return bool(abs(np.log(ratio * scale)) < 0.15)

    # What they would be, the scale that mends that, and the option.
    units = [
        ("kilovolts", 1000, "--unit", "kV"),
        ("per unit", nominal, "--unit", "pu"),
        ("volts on a 120 V base", nominal / 120, "--voltage-base", "120"),
        ("per cent", nominal / 100, "--voltage-base", "100"),
        ("millivolts", 0.001, "--unit", "mV"),
    ]
    unit, scale, flag, value = min(units, key=lambda each: abs(np.log(ratio * each[1])))
    if fits(scale):
        problem = f"look like {unit}, which need a scale of {scale:.6g}"
        return sample.finding(wrong, problem, sample.advice(wrong, flag, value, tolerance))
    for factor in (3**0.5, 2):
        if fits(1 / factor) or fits(1000 / factor):
            problem = f"look like line-to-line {'kilo' * fits(1000 / factor)}volts, {factor:.3g} times those to ground"
            return sample.finding(wrong, problem, "name both nodes, as in v:bus.1.2")
        if fits(factor):
            problem = f"look like volts to ground, 1/{factor:.3g} of those between lines"
            return sample.finding(wrong, problem, "name one node, as in v:bus.1")
    advice = "check their unit, their --voltage-base or --pt-ratio, and that they are for this feeder"
    return sample.finding(wrong, f"are {ratio:.3g} times the model's volts", advice)


def _angles(sample: _Sample) -> Iterator[str]:
    for kind in sample.kinds.angles:
        read = sample.typical[kind]
        expected = sample.kinds.expected[kind]
        leeway = np.where(sample.channels.quantity[kind] == "vang", 15, 45)
        in_radians = (np.abs(read) < 6.3) & (np.abs(wrapped(np.degrees(read) - expected)) < leeway)
        if sample.most(kind, in_radians, 1):
            advice = f"give --unit {sample.channels.quantity[kind[0]]}=rad"
            yield sample.finding(kind[in_radians], "look like radians, not degrees", advice)
        mirrored = (np.abs(wrapped(read + expected)) < 15) & (np.abs(wrapped(read - expected)) > 90)
        if sample.most(kind, mirrored):
            advice = "check their phases, or they need a scale of -1"
            yield sample.finding(kind[mirrored], "have the opposite sign", advice)


def _taps(sample: _Sample) -> Iterator[str]:
    taps = sample.kinds.taps
    if (wrong := np.abs(sample.typical[taps] - 1) > 0.5).any():
        yield sample.finding(taps[wrong], "look like tap positions; give the ratio, such as 1.0125")


def _sizes(sample: _Sample) -> Iterator[str]:
    for (name, role), kind in sample.kinds.powers.items():
        if not len(kind):
            continue
        quantity = QUANTITY[name]
        ratio = np.abs(sample.ratio[kind])
        suspicions = [(ratio > TOO_LARGE, quantity.smaller_unit)]
        # A generator may idle, and a flow may pass through zero.
        if role == "load" or (role == "flow" and len(sample.values) >= 8):
            suspicions.append(((ratio > 0) & (ratio < TOO_SMALL), quantity.larger_unit))
        for wrong, unit in suspicions:
            if sample.most(kind, wrong):
                advice = sample.advice(kind[wrong], "--unit", unit, TOO_LARGE**0.5)
                if unit == quantity.smaller_unit and sample.channels.is_energy[kind[wrong]].any():
                    advice += ", or --energy total if they are running totals"
                yield sample.finding(kind[wrong], f"look like {unit}, not {quantity.unit}", advice)


def _swaps(sample: _Sample) -> Iterator[str]:
    expected = sample.kinds.expected
    for (p, q), is_load in zip(sample.kinds.pairs, (True, False), strict=True):
        if not sample.most(p, np.abs(sample.typical[q]) > np.abs(sample.typical[p])):
            continue
        share = sample.values[:, p] / sample.values[:, q]
        holds = np.abs(share) < 0.9
        if not sample.has_night:
            # PV also shrinks P. But it does not give every load the model's own power factor, reversed, nor
            # does it raise their Q to the size of their P.
            match = share * expected[p] / expected[q]
            is_raised = np.median(np.abs(sample.typical[q]) / np.sqrt(np.abs(expected[p] * expected[q]))) > 1
            holds &= (match > 0) if is_raised else (match > 2 / 3) & (match < 1.5)
            holds &= is_load and len(p) >= 5
        wrong = sample.persists(holds, (~np.isnan(share)).sum(axis=0))
        if sample.most(p, wrong, 2 if sample.has_night else 5):
            yield sample.finding(p[wrong], "stay below their Q, so P and Q look swapped")
            return


def _signs(sample: _Sample) -> Iterator[str]:
    powers = sample.kinds.powers
    expected = sample.kinds.expected

    def opposed(quantity: str, role: str, at_least: int = 2) -> np.ndarray:
        kind = powers[quantity, role]
        if not sample.most(kind, sample.ratio[kind] < 0, at_least):
            return kind[:0]
        wrong = sample.persists(sample.values[:, kind] / expected[kind] < 0, sample.count[kind])
        return kind[wrong] if sample.most(kind, wrong, at_least) else kind[:0]

    def loading(role: str) -> np.ndarray:
        """For each step, the metered P over that of the base case."""
        kind = powers["p", role]
        read = sample.values[:, kind] * np.sign(expected[kind])
        return np.nansum(read, axis=1) / (~np.isnan(read) @ np.abs(expected[kind]))

    def unbalanced() -> bool:
        """The flows say that the feeder takes what the loads say that it gives, or the reverse."""
        ratio = loading("flow") / loading("load")
        return bool(sample.persists((ratio < -0.7) & (ratio > -1.4), np.isfinite(ratio).sum()))

    p, q = opposed("p", "load"), opposed("q", "load")
    if len(p) and (sample.has_night or len(q) or unbalanced()):
        yield sample.finding(np.concatenate([p, q]), _SIGN)
    elif len(q := opposed("q", "load", 5)) >= 5:
        level = np.abs(sample.ratio[powers["p", "load"]])
        # Lightly loaded electronics do lead a little.
        if (level > 0).any() and np.median(sample.ratio[q]) < -0.3 * np.median(level[level > 0]):
            yield sample.finding(q, _SIGN)

    p, q = opposed("p", "flow"), opposed("q", "flow")
    if len(p) and (sample.has_night or ((len(q) or len(sample.values) >= 8) and unbalanced())):
        yield sample.finding(np.concatenate([p, q]), _SIGN)

    if len(kind := powers["p", "generator"]):
        kind = kind[sample.channels.place[kind] == "device"]  # a node may also have load
        output = sample.values[:, kind] / expected[kind]
        wrong = ((output < -0.1).sum(axis=0) > 0.2 * sample.count[kind]) & ~(output > 0.1).any(axis=0)
        if sample.most(kind, wrong):
            yield sample.finding(kind[wrong], _SIGN)
