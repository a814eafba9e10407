"""Signs of a wrong script in what an estimate leaves unexplained at the voltage meters.

With a right script, a meter's residual is its gain and its noise. With a wrong one it follows something: another
phase's voltage, or the customer's own power. So each meter's residual is regressed on those.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import scipy.sparse

from pydsse.errors import some_of
from pydsse.estimator import assumptions as assumed
from pydsse.estimator.equations import bus_tree
from pydsse.estimator.interface import Estimate
from pydsse.metering.channels import Channels
from pydsse.metering.readings import Readings
from pydsse.metering.voltmeters import as_read, nominal_volts, volts_across

MOST_VALUES = 1_000_000  # of steps × meters. The latest steps are taken
MIN_READINGS = 48
SIGMAS = 4.0
USUAL_SWING = (
    1.75e-4  # per unit RMS. Up to about this follows the load where only the customers' Q is unknown
)
LEAST_OFFSET = 5e-3  # per unit. A smaller one passes for the meter's own, whatever its class
FAULTY_SHARE = (
    0.05  # of the meters, or of the decisions about a bank, that may be wrong where the script is right
)
_ONE, _KW, _NEXT_PHASE, _LAST_PHASE, _RESIDUAL = range(5)


class Symptoms:
    """Takes the estimates of these readings in order, chunk by chunk."""

    def __init__(self, readings: Readings) -> None:
        channels = readings.sensors.channels
        self._feeder = feeder = channels.feeder
        voltmeters = channels.of("v") & feeder.phase_nodes[channels.node]
        self._first = max(len(readings) - MOST_VALUES // max(int(voltmeters.sum()), 1), 0)
        self._readings = readings[self._first :].columns(voltmeters)
        self._channels = self._readings.sensors.channels
        self._phases = _phases_upstream(self._channels)

        metered = channels[channels.of("p") & (channels.place == "device")]
        buses = scipy.sparse.identity(len(feeder.buses.names), format="csr")[feeder.buses.of_node]
        self._metered = metered.index
        self._at_meter = buses[metered.node] @ buses[self._channels.node].T
        self._products = np.zeros((len(self._channels), 5, 5))
        self._steps = 0
        self._reported = np.isin(np.arange(len(feeder.controls)), channels.index[channels.place == "control"])
        self._as_scripted = np.zeros(len(feeder.controls))

    def add(self, estimate: Estimate) -> None:
        if estimate.power is None:  # a network's residual is its own, and no sign of the script
            return
        first = self._steps - self._first
        self._steps += len(estimate.time)
        self._as_scripted += (estimate.state == self._feeder.state).sum(axis=0)
        if self._steps <= self._first or not len(self._channels):
            return
        voltages, power = estimate.voltages[max(-first, 0) :], estimate.power.real[max(-first, 0) :]
        base = nominal_volts(self._channels)
        own, *others = (volts_across(voltages, each) / nominal_volts(each) for each in self._phases)
        by_step = np.ones((5, *own.shape))
        by_step[_KW] = power[:, self._metered] @ self._at_meter
        by_step[_NEXT_PHASE], by_step[_LAST_PHASE] = others - own
        by_step[_RESIDUAL] = volts_across(voltages, self._channels) / base
        reading, terms = as_read(self._readings[max(first, 0) : self._steps - self._first], by_step)
        terms[_RESIDUAL] = reading / base - terms[_RESIDUAL]
        usable = np.abs(terms[_RESIDUAL]) < assumed.WORST_VOLTAGE_ERROR
        usable &= np.abs(reading / base - 1) < assumed.PLAUSIBLE_VOLTAGE
        terms = np.where(usable, terms, 0)[:, usable.any(axis=1)].transpose(2, 0, 1).copy()
        self._products += terms @ terms.transpose(0, 2, 1)

    def warning(self) -> str | None:
        """A sentence with each sign of a wrong script, or None if there is none."""
        signs = [*self._at_meters(), *self._at_banks()]
        if not signs:
            return None
        return f"{'; '.join(signs)}. `pydsse calibrate` can correct it from these readings"

    def _at_meters(self) -> Iterator[str]:
        tested = self._products[:, _ONE, _ONE] >= MIN_READINGS
        if not tested.any():
            return
        products, sensors = self._products[tested], self._readings.sensors[tested]
        names = np.array(sensors.channels.names, object)

        # The slope is 1 by the phase that the meter is really on, and 0 if the script is right.
        elsewhere = np.zeros(len(names), bool)
        for phase in (_NEXT_PHASE, _LAST_PHASE):
            slope, error, spread = _slope(products, phase, _ONE, _KW)
            elsewhere |= (slope - SIGMAS * error > 0.5) & (spread > USUAL_SWING)
        if elsewhere.any():
            yield f"the voltage follows another phase at {some_of(names[elsewhere], 2)}"

        slope, error, spread = _slope(products, _KW, _ONE)
        swing = np.maximum(np.abs(slope) - SIGMAS * error, 0) * spread * ~elsewhere
        if np.sqrt(np.mean(swing**2)) > USUAL_SWING:
            yield f"the voltage drops with the load otherwise than modelled, most at {names[swing.argmax()]}"

        offset = np.abs(products[:, _ONE, _RESIDUAL]) / products[:, _ONE, _ONE]
        base = nominal_volts(sensors.channels)
        off = (offset > np.maximum(SIGMAS * sensors.sigma(base) / base, LEAST_OFFSET)) & ~elsewhere
        if off.sum() > max(FAULTY_SHARE * len(off), 1):
            yield f"the voltage is steadily up to {offset[off].max():.1%} off at {some_of(names[off], 2)}"

    def _at_banks(self) -> Iterator[str]:
        """A bank that nothing switches, and that is hardly ever as the script has it."""
        table = self._feeder.control_table
        fixed = (table.kind == "capacitor") & (table.moved_by == "") & ~self._reported
        wrong = np.flatnonzero(fixed & (self._as_scripted < FAULTY_SHARE * self._steps))
        if len(wrong) and self._steps >= MIN_READINGS:
            names = (self._feeder.controls[k].removeprefix("status:") for k in wrong)
            yield f"the status of {some_of(names, 2)} is not the script's"


def _slope(products: np.ndarray, of: int, *held: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By meter: the residual's slope by one term with others held, its standard error, and that term's RMS."""
    count = products[:, _ONE, _ONE]
    for k in held:
        pivot = products[:, k, k, None, None] + 1e-300
        products = products - products[:, :, k, None] * products[:, None, k] / pivot
    square = np.maximum(products[:, of, of], 0) + count * assumed.EXACT**2
    slope = products[:, of, _RESIDUAL] / square
    left = np.maximum(products[:, _RESIDUAL, _RESIDUAL] - slope**2 * square, 0)
    return slope, np.sqrt(left / count / square), np.sqrt(square / count)


def _phases_upstream(channels: Channels) -> list[Channels]:
    """For each meter, at the nearest three-phase bus on its way to the source: the voltage that feeds it, and the other two.

    Those are to ground or between phases, as the meter's angle says. Without such a bus all three are the meter's own.
    """
    feeder, ground = channels.feeder, len(channels.feeder.nodes)
    order, parent = bus_tree(feeder)
    is_whole = np.append(feeder.phase_nodes, False)[feeder.bus_phases].all(axis=1)
    nearest = np.arange(len(parent))
    for bus in order[1:][~is_whole[order[1:]]].tolist():
        nearest[bus] = nearest[parent[bus]]
    bus = nearest[feeder.buses.of_node[channels.node]]
    nodes = np.where(is_whole[bus, None], feeder.bus_phases[bus], channels.node[:, None])

    first = np.tile(nodes, 2)
    second = np.hstack(
        [np.full(nodes.shape, ground), np.where(is_whole[bus, None], np.roll(nodes, -1, 1), ground)]
    )
    phasors = np.append(feeder.voltages, 0)
    across = (phasors[channels.index] - phasors[channels.other])[:, None]
    own = np.abs(np.cos(np.angle((phasors[first] - phasors[second]) * across.conj()))).argmax(axis=1)
    meters, columns = np.arange(len(own)), (own // 3 * 3 + (own + turn) % 3 for turn in range(3))
    return [replace(channels, index=first[meters, k], other=second[meters, k]) for k in columns]
