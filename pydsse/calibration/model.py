"""The feeder and its meters as calibration now believes them to be."""

from dataclasses import replace

import numpy as np

from pydsse.calibration import bands, beliefs
from pydsse.calibration.attachments import find_attachments, reconnected
from pydsse.calibration.demand import Demand
from pydsse.calibration.generation import find_generation
from pydsse.calibration.history import History
from pydsse.calibration.impedances import Impedances
from pydsse.calibration.linearisation import Linearisation, at_constant_power, scaled, solved
from pydsse.calibration.parameters import Parameters
from pydsse.calibration.patches import Patches, Tree
from pydsse.calibration.questions import Answer, Key, Outcome
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import Channels, parse_channels

SOURCE_UNKNOWNS = 3  # its magnitude, and two patterns of unbalance
_CLEAR_STEP = 0.7  # of a bank's step: a smaller change stays in the residuals, where it is linear


class Model:
    """The topics of the answers, with what a key's item counts and what a value is:

    connection   an attachment; its option
    tap          an element; the logarithm of the rise in voltage behind it
    gain         a channel; the logarithm of what it reads, against the truth
    recorded     a device; the logarithm of what it draws, against its meter's readings
    sign         a channel; 1 if it is reversed
    reversed     a device; likewise
    label        a channel; the phase that it is really on
    clock        a meter; the intervals by which its stamps are late
    """

    def __init__(self, history: History) -> None:
        self.history, self.channels = history, history.sensors.channels
        self.feeder = feeder = self.channels.feeder
        self.tree = Tree(feeder)
        self.patches = Patches.of(self.tree, self.channels)
        self.impedances = Impedances(feeder, self.tree)
        self.attachments = find_attachments(feeder, self.tree, self.channels)
        self.channel_bus = feeder.buses.of_node[self.channels.node]
        self.is_voltage = self.channels.of("v")
        self.answers: dict[Key, Answer] = {}
        self.stopped: dict[int, float] = {}  # by device, the probability that its meter is

        # A meter is a place: all the channels of one customer, or of one conductor.
        places = [*(name.partition(":")[2] for name in self.channels.names), *feeder.devices]
        self.meters, meter = np.unique(places, return_inverse=True)
        self.channel_meter, self.device_meter = np.split(meter, [len(self.channels)])
        # P and Q come through the same instrument transformers, so the gain of Q is that of its P.
        self.gain_of = np.arange(len(self.channels))
        of_p = dict(
            zip(self.channel_meter[self.channels.of("p")], np.flatnonzero(self.channels.of("p")), strict=True)
        )
        for k in np.flatnonzero(self.channels.of("q")):
            self.gain_of[k] = of_p.get(self.channel_meter[k], k)
        # Readings from before something changed are left out.
        self.channel_since, self.device_since = (
            np.zeros(len(self.channels), int),
            np.zeros(len(feeder.devices), int),
        )
        self.spikes = np.zeros(
            history.kw.shape, bool
        )  # a mask of the kW that the network's meters contradict
        self.size = _sizes(self.channels, history.values)

        self.generation = find_generation(feeder, history, history.kw)
        self.demand = Demand(feeder, history.kw, history.kvar, self.generation)
        self.parameters = Parameters(
            feeder, self.tree, self.patches, self.impedances, self.demand, self.channel_bus[self.is_voltage]
        )
        self.controls = np.flatnonzero(feeder.control_table.kind != "switch")
        self.shared = np.zeros(
            (SOURCE_UNKNOWNS + len(self.controls) + len(self.demand.by_factors), len(history))
        )
        self.of_controls = slice(SOURCE_UNKNOWNS, SOURCE_UNKNOWNS + len(self.controls))
        self.of_factors = slice(self.of_controls.stop, None)
        self.own_drop = np.zeros(len(feeder.devices))  # the most that a device's kW moves a voltage meter
        self.common = np.zeros(2)  # of Demand.power
        reported = history.reported[self.controls] - feeder.state[self.controls, None]
        self.shared[self.of_controls] = np.where(np.abs(reported) < 0.25, reported, 0)

    def accept(self, outcome: Outcome) -> bool:
        """Returns whether that changes an answer or a date."""
        self.answers |= outcome.answers
        if outcome.dated:
            question, since = outcome.dated
            if question.key.topic in ("recorded", "reversed", "clock"):
                self.device_since[question.devices] = since
            self.channel_since[question.channels] = np.maximum(self.channel_since[question.channels], since)
        return outcome.changed or outcome.dated is not None

    def adopted(self, topic: str) -> dict[int, float]:
        return {
            key.item: each.value for key, each in self.answers.items() if key.topic == topic and each.value
        }

    def by_index(self, topic: str, count: int) -> np.ndarray:
        values, adopted = np.zeros(count), self.adopted(topic)
        values[list(adopted)] = list(adopted.values())
        return values

    @property
    def taps(self) -> np.ndarray:
        """By element: the factor of its first winding's tap."""
        return np.exp(-self.by_index("tap", len(self.feeder.elements)))

    def corrected(self) -> Feeder:
        elements = self.feeder.elements
        primitive = self.impedances.primitives(self.parameters.of_impedances, self.taps)
        feeder = replace(self.feeder, elements=replace(elements, primitive=primitive))
        moves = [(self.attachments[k], int(option)) for k, option in self.adopted("connection").items()]
        return reconnected(feeder, self.tree, moves).recompiled()

    def names(self) -> list[str]:
        """The channels' real names."""
        names = list(self.channels.names)
        for k, phase in self.adopted("label").items():
            names[k] = f"{names[k].rpartition('.')[0]}.{phase:.0f}"
        return names

    def readings(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The history's values, kW and kvar, as sound meters would have read them."""
        history, channels, devices = self.history, len(self.channels), len(self.feeder.devices)
        of_channels = np.exp(-self.by_index("gain", channels))[self.gain_of] * (
            1 - 2 * self.by_index("sign", channels)
        )
        of_devices = np.exp(self.by_index("recorded", devices)) * (1 - 2 * self.by_index("reversed", devices))
        found = []
        for values, factor, meter, since in (
            (history.values, of_channels, self.channel_meter, self.channel_since),
            (np.where(self.spikes, np.nan, history.kw), of_devices, self.device_meter, self.device_since),
            (history.kvar, of_devices, self.device_meter, self.device_since),
        ):
            values = values * factor[:, None]
            for k, lag in self.adopted("clock").items():
                values[meter == k] = history.later(values[meter == k], int(lag))
            values[np.arange(len(history)) < since[:, None]] = np.nan
            found.append(values)
        return found[0], found[1], found[2]

    def states(self) -> np.ndarray:
        """(intervals, controls). A tap is left between its steps, as an interval's mean is."""
        feeder, table = self.feeder, self.feeder.control_table
        states = np.where(np.isnan(self.history.reported.T), feeder.state, self.history.reported.T)
        is_tap, change = table.kind == "tap", self.shared[self.of_controls]
        steps = np.trunc(change + np.copysign(1 - _CLEAR_STEP, change))
        states[:, self.controls] = (
            feeder.state[self.controls] + np.where(is_tap[self.controls, None], change, steps).T
        )
        return np.where(is_tap, states.clip(0.75, 1.25), states.round().clip(table.lowest, table.highest))

    def linearised(self) -> tuple[Linearisation, np.ndarray]:
        """Also the residuals (channels, intervals), in which the shared unknowns' whole effect is left."""
        values, kw, kvar = self.readings()
        self.demand = demand = Demand(self.feeder, kw, kvar, self.generation)
        parameters, states = self.parameters, self.states()
        # The factors' fast changes stay out of the flow: they come from the residuals, and would seem to explain them.
        self.in_flow = self.shared.copy()
        self.in_flow[1:SOURCE_UNKNOWNS] = 0
        self.in_flow[self.of_controls] = (states - self.feeder.state)[:, self.controls].T
        self.in_flow[self.of_factors] = bands.block_means(self.shared[self.of_factors])
        power = demand.power(self.in_flow[self.of_factors], parameters.of_devices, self.common).T

        channels = parse_channels(at_constant_power(self.corrected()), self.names())
        steps = solved(channels, power, 1 + self.shared[0], states)
        found = Linearisation(channels, self.size, steps, self.controls, demand.by_factors)
        return found, scaled(channels, values, self.size) - found.modelled + found.by_shared.T @ self.in_flow

    def learn_power_factor(self) -> None:
        """Moves what follows the customers' kW out of the common factor of kvar, and into each one's own kvar."""
        series, factor = self.demand.by_common(), self.shared[-1]
        normal, score = (
            series @ series.T / bands.BLOCK,
            series @ factor / bands.BLOCK,
        )  # a block counts as one reading
        left = factor - np.linalg.lstsq(normal, score)[0] @ series
        pull = left.var() / (2 * beliefs.SLOPE_SPREAD) ** 2 + 1e-12
        step = np.linalg.solve(normal + pull * np.eye(2), score - pull * self.common)
        self.common += step
        self.shared[-1] -= step @ series

    def misfit(self, flow: Linearisation, residual: np.ndarray) -> np.ndarray:
        """(channels, intervals): what the shared unknowns leave of the residuals."""
        return residual - flow.by_shared.T @ self.shared


def _sizes(channels: Channels, values: np.ndarray) -> np.ndarray:
    """Each channel's usual size. That of P or Q is the larger of the two."""
    size = np.sqrt(np.nanmean(values**2, axis=1))
    is_power, largest = channels.of("p", "q"), np.zeros(len(channels))
    np.maximum.at(largest, channels.meter[is_power], size[is_power])
    return np.maximum(np.where(is_power, largest[channels.meter], size), 1e-3)
