"""A plain power flow with allocated loads, which is what a utility has without an estimator."""

import numpy as np
import scipy.sparse

from pydsse.estimator.interface import chunk_steps
from pydsse.estimator.prior import supply_limit
from pydsse.estimator.relays import Relay
from pydsse.grid.controls import Pairs, Regulator
from pydsse.grid.feeder import Feeder
from pydsse.grid.matrices import GROUND
from pydsse.metering.channels import Channels
from pydsse.metering.last_reports import last_known_state
from pydsse.metering.measure import Snapshots, measure
from pydsse.metering.readings import Readings
from pydsse.physics.native import Product
from pydsse.physics.solver import Solver

ROUNDS = 8  # of solving and adjusting. Regulators in series settle one after another
METERED_SHARE = 0.01  # of its size, that a metered load counts with when a flow is shared out
TOLERANCE = 1e-6


class Allocation:
    """A metered device draws what it reads, and the other loads share what the flow meters read beyond that.

    They share it by their nominal kW, and keep the script's power factor unless Q is metered upstream. The source
    matches the voltage channels `head`. A regulator follows its settings unless its tap is reported, and any other
    control is as last reported, or else as the script has it.
    """

    def __init__(self, readings: Readings, head: np.ndarray) -> None:
        channels = readings.sensors.channels
        self._readings, self._head, self._feeder = readings, head, channels.feeder
        self._solver = Solver(self._feeder)
        self._is_own = channels.place == "device"
        self._flows = channels.of("p", "q") & ~self._is_own
        self._carried = self._carried_by(channels[self._flows])
        reported = channels.index[channels.place == "control"]
        self._regulators = [
            each
            for each in self._feeder.regulators
            if each.active and each.control >= 0 and each.control not in reported
        ]
        self._state = last_known_state(readings.columns(channels.place == "control"), self._feeder.state)

    def voltages(self, steps: slice) -> np.ndarray:
        """(steps, nodes) complex volts, NaN where there is no solution."""
        feeder, channels = self._feeder, self._readings.sensors.channels
        values = self._readings.at(np.arange(len(self._readings))[steps])
        power, weight = self._start(values)
        source, state = np.ones(len(values)), self._state[steps].copy()
        limit = supply_limit(feeder).repeat(2)
        bound = np.maximum(limit, np.abs(power.view(float)))
        flows, head = channels[self._flows], channels[self._head]
        for _ in range(ROUNDS):
            found = solved(self._solver, power, source, state)
            change = self._shared_out(values[:, self._flows] - measure(flows, found), weight)
            power = (power.view(float) + change).clip(-bound, bound).view(complex)
            ratio = values[:, self._head] / measure(head, found)
            heard = np.isfinite(ratio) & (ratio > 0)
            scale = np.where(heard, ratio - 1, 0).sum(axis=1) / np.maximum(heard.sum(axis=1), 1) + 1
            source = source * scale
            state = self._regulated(found.voltages * scale[:, None], state)
        return solved(self._solver, power, source, state).voltages

    def _carried_by(self, flows: Channels) -> scipy.sparse.csr_matrix:
        """(flows, the devices' P and Q): the share of each that passes each flow meter, without the losses."""
        feeder, count = self._feeder, len(self._feeder.devices)
        shares = np.zeros((len(flows), count, 2))
        size = chunk_steps(feeder)
        for first in range(0, count if len(flows) else 0, size):
            devices = np.arange(first, min(first + size, count))
            power = np.zeros((len(devices) + 1, count), complex)
            power[np.arange(len(devices)), devices] = 1 + 1j
            state = np.tile(feeder.state, (len(power), 1))
            read = measure(flows, solved(self._solver, power, np.ones(len(power)), state))
            shares[np.arange(len(flows))[:, None], devices, 1 * flows.of("q")[:, None]] = (
                read[:-1] - read[-1]
            ).T
        # A phase carries a third, a half or all of a load.
        shares = np.round(6 * np.nan_to_num(shares)) / 6
        return scipy.sparse.csr_matrix(shares.reshape(len(flows), 2 * count))

    def _start(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The devices' kVA before any flow is shared out, and the weight of each P and Q in that."""
        feeder, channels = self._feeder, self._readings.sensors.channels
        nominal = feeder.nominal_power
        read = np.full((len(values), len(nominal), 2), np.nan)
        own = self._is_own & channels.of("p", "q")
        read[:, channels.index[own], 1 * channels.of("q")[own]] = values[:, own]
        kw, kvar = read[..., 0], read[..., 1]

        guides = ~np.isnan(kw) & feeder.loads
        expected = guides @ nominal.real
        level = np.divide(
            np.where(guides, kw, 0).sum(axis=1), expected, out=np.ones(len(kw)), where=expected > 0
        )
        kw = np.where(np.isnan(kw), nominal.real * np.where(feeder.loads, level[:, None], 1), kw)
        following = np.divide(kw, nominal.real, out=np.ones(kw.shape), where=nominal.real != 0)
        kvar = np.where(np.isnan(kvar), nominal.imag * following, kvar)
        size = np.abs(nominal.real) * (feeder.loads & feeder.live_devices)
        weight = size[:, None] * np.where(np.isnan(read), 1, METERED_SHARE)
        return np.ascontiguousarray(kw + 1j * kvar), weight.reshape(len(values), -1)

    def _shared_out(self, missing: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Each meter asks its loads for a multiple of their weight, and a load takes the mean of what it is asked."""
        carried = self._carried
        served = weight @ abs(carried).T
        heard = ~np.isnan(missing) & (served > 0)
        asked = np.divide(missing, served, out=np.zeros(missing.shape), where=heard)
        return weight * (asked @ carried) / np.maximum(heard @ abs(carried), 1)

    def _regulated(self, voltages: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Each tap whose relay is out of band goes to the nearest position that is in it."""
        moved = state.copy()
        for regulator in self._regulators:
            lowest, highest = taps_in_band(self._feeder, regulator, voltages, state)
            moved[:, regulator.control] = state[:, regulator.control].clip(lowest, highest)
        return moved


def solved(solver: Solver, power: np.ndarray, source: np.ndarray, state: np.ndarray) -> Snapshots:
    found = solver.solve(power, source, state, TOLERANCE, with_currents=True)
    return Snapshots(found.voltages, found.currents, power, found.drawn, state, source)


def taps_in_band(
    feeder: Feeder, regulator: Regulator, voltages: np.ndarray, state: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """By step: the lowest and the highest tap at which a regulator's relay would be content."""
    travel, control, phases = feeder.control_table, regulator.control, len(regulator.ends)

    def across(pairs: Pairs) -> np.ndarray:
        ends = np.array(pairs, int).reshape(-1, 2)
        return (voltages[:, ends] * (ends != GROUND)) @ [1, -1]

    amps = Product(feeder.sensed_currents(regulator), feeder.state)(voltages, state)
    probes = np.hstack([across(regulator.ends), amps, across(regulator.remote_ends)])
    relay = Relay(regulator, slice(phases), slice(phases, 2 * phases), slice(2 * phases, None))
    tap, step = state[:, control], travel.step[control]
    offset, half_width = relay.offset(probes, tap, step)
    moves = np.nan_to_num([np.ceil(-offset - half_width), np.floor(-offset + half_width)])
    lowest, highest = (tap + step * moves).clip(travel.lowest[control], travel.highest[control])
    return lowest, highest
