"""Regulators and capacitors that do not do what their settings ask. Each is a Markov chain, working or not."""

from collections.abc import Callable

import numpy as np
import scipy.special

from pydsse.estimator import assumptions as assumed
from pydsse.estimator.controls import Decisions
from pydsse.estimator.problem import Problem
from pydsse.grid.controls import CapacitorControl
from pydsse.grid.feeder import Feeder
from pydsse.physics.chains import smooth_discrete
from pydsse.physics.posterior import Posterior

_PICKS: dict[str, Callable[..., np.ndarray]] = {"min": np.min, "max": np.max, "avg": np.mean}


def malfunctions(
    problem: Problem,
    found: Posterior,
    decisions: Decisions,
    hours: np.ndarray,
    beliefs: dict[int, float],
    smooths: bool,
) -> dict[int, np.ndarray]:
    """By control: the probability at each step that it has stopped working. It updates `beliefs`.

    `found` has the voltages and the probes. A bank with no control is out of order wherever it is off.
    """
    feeder, usual = problem.channels.feeder, problem.prior.controls
    table, banks = (
        feeder.control_table,
        {each.control: each for each in feeder.capacitor_controls if each.active},
    )
    probabilities = {}
    for j, control in enumerate(problem.equations.doubtful.tolist()):
        state, variance = decisions.state[:, control], decisions.covariance[: len(hours), j, j]
        if control in problem.equations.relays and usual.regulated[control]:
            sigmas = _out_of_band(problem, control, found.probe, state, variance)
        elif control in banks:
            sigmas = np.where(
                (state == 0) & (variance < 0.05),
                _calls_for_closing(feeder, banks[control], found.voltages),
                -np.inf,
            )
        else:
            if table.kind[control] == "capacitor":
                probabilities[control] = (state < usual.usual[control]) * (1 - variance).clip(0)
            continue
        if control in beliefs or (sigmas > 0).any():
            probabilities[control] = _stopped(sigmas, hours, beliefs, control, smooths)
    return probabilities


def _stopped(
    sigmas: np.ndarray, hours: np.ndarray, beliefs: dict[int, float], control: int, smooths: bool
) -> np.ndarray:
    """`sigmas` is how far its relay is past acting. One that has stopped is as often past that as not."""
    usual = np.array([1 - assumed.MALFUNCTION_SHARE, assumed.MALFUNCTION_SHARE])
    if_working = np.where(
        np.isnan(sigmas), 0.5, scipy.special.ndtr(-sigmas) + assumed.UNREGULATED_PROBABILITY
    )
    looks = np.tanh(hours / assumed.RELAY_HOURS)
    likelihood = np.column_stack([if_working, np.full(len(hours), 0.5)]) ** looks[:, None]
    start = beliefs.get(control, usual[1])
    renewal = -np.expm1(-hours / assumed.SWITCHING_HOURS)
    earlier, later, _ = smooth_discrete(
        likelihood, renewal, usual, np.array([1 - start, start]), smooths=smooths
    )
    belief = earlier * likelihood
    beliefs[control] = float(belief[-1, 1] / belief[-1].sum())
    belief *= later
    return belief[:, 1] / belief.sum(axis=1)


def _out_of_band(
    problem: Problem, control: int, probes: np.ndarray, tap: np.ndarray, variance: np.ndarray
) -> np.ndarray:
    """In sigmas, given the `variance` of the tap in its steps. A tap at the end of its range has done all that it can."""
    table = problem.channels.feeder.control_table
    step = table.step[control]
    relay = problem.equations.relays[control]
    offset, half_width = relay.offset(probes, tap, step)
    room = np.where(offset > 0, tap - table.lowest[control], table.highest[control] - tap)
    # The tap was judged by meters anywhere beyond it, where the script is as wrong as on the whole feeder.
    sigma = np.sqrt(variance + assumed.RELAY_ERROR**2 + problem.prior.lasting.voltage.mean() / step**2)
    return np.where(room > step / 2, (np.abs(offset) - half_width) / sigma, -np.inf)


def _calls_for_closing(feeder: Feeder, control: CapacitorControl, voltages: np.ndarray) -> np.ndarray:
    """By how many sigmas its setting is passed. A control by time, by power factor or on a device never calls."""
    if (
        control.type not in ("voltage", "current", "kvar")
        or control.monitored not in feeder.elements
        or control.voltoverride
    ):
        return np.full(len(voltages), -np.inf)
    volts = voltages[:, np.ravel(control.ends)] * (np.ravel(control.ends) >= 0)
    volts = volts[:, ::2] - volts[:, 1::2]

    def picked(values: np.ndarray, phase: int | str) -> np.ndarray:
        return (
            _PICKS[phase](values, axis=1)
            if isinstance(phase, str)
            else values[:, min(phase, values.shape[1]) - 1]
        )

    if control.type == "voltage":
        sensed = picked(np.abs(volts), control.ptphase) / control.ptratio
        return np.where(
            sensed > 0.5 * control.onsetting,
            (1 - sensed / control.onsetting) / assumed.RELAY_VOLTAGE_ERROR,
            -np.inf,
        )
    amps = voltages @ feeder.currents_into(control.monitored, control.terminal).at_base().T
    if control.type == "current":
        return (
            picked(np.abs(amps), control.ctphase) / control.ctratio / control.onsetting - 1
        ) / assumed.RELAY_FLOW_ERROR
    kva = (volts * amps.conj()).sum(axis=1) / 1000
    return (kva.imag - control.onsetting) / (assumed.RELAY_FLOW_ERROR * np.abs(kva) + 1e-9)
