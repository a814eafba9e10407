"""The feeder's energy balance: what came in at the head, what the meters counted, and what was lost."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from pydsse.estimator import assumptions as assumed
from pydsse.estimator.equations import bus_tree
from pydsse.estimator.interface import Estimate
from pydsse.estimator.prior import nominal_size, supply_limit
from pydsse.metering.channels import Channels
from pydsse.metering.readings import Readings
from pydsse.outputs.excursions import Record, Series, Steps
from pydsse.outputs.expected import expected_readings
from pydsse.outputs.loading import losses


class Kilowatts(NamedTuple):
    """By step."""

    supplied: np.ndarray  # at the head: as read, and as estimated where no meter reads it
    metered: np.ndarray  # by the devices' meters
    unmetered: np.ndarray  # the estimate for devices that have no reading
    lost: np.ndarray


class BalanceMeters:
    """The channels of P at the head and at the devices, with nothing counted twice."""

    def __init__(self, channels: Channels) -> None:
        feeder, power = channels.feeder, np.flatnonzero(channels.of("p"))
        # A place may have both kW and kWh.
        _, first, self._place = np.unique(
            np.array(channels.keys)[power], return_index=True, return_inverse=True
        )
        self._power, places = power, channels[power[first]]
        inward = _inward_at_head(places)
        self._used = np.flatnonzero((inward != 0) | _is_at_devices(places))
        self.columns, self.inward = power[first[self._used]], inward[self._used]
        self.channels = channels[self.columns]
        at_device, size = (
            np.where(self.channels.place == "device", self.channels.index, -1),
            nominal_size(feeder),
        )
        self._reach = np.append(
            np.maximum(assumed.PLAUSIBLE_SIZES * size, 2 * supply_limit(feeder)),
            assumed.PLAUSIBLE_SIZES * size.sum(),
        )[at_device]

    def read(self, readings: Readings) -> np.ndarray:
        """(steps, channels) kW, without what no such place can carry."""
        values = readings.values[:, self.columns]
        column = np.full(len(self._power), -1)
        column[self._used] = np.arange(len(self._used))
        twice = ~np.isin(self._power, self.columns) & (column[self._place] >= 0)
        for channel, k in zip(self._power[twice], column[self._place[twice]], strict=True):
            values[:, k] = np.where(np.isnan(values[:, k]), readings.values[:, channel], values[:, k])
        values[np.abs(values) > self._reach] = np.nan
        return values


def _is_at_devices(channels: Channels) -> np.ndarray:
    """A node's meter counts unless a device there has its own."""
    feeder, is_own = channels.feeder, channels.place == "device"
    counted = feeder.branches.ends[np.isin(feeder.branches.device, channels.index[is_own])]
    return is_own | (
        (channels.place == "node") & ~np.isin(channels.index, [*counted.flat, *feeder.source_nodes])
    )


def _inward_at_head(channels: Channels) -> np.ndarray:
    """By channel: 1 or −1 if it is a head meter that reads the supply with that sign, and else 0.

    Those are the sources' meters, or else the flow meters with none before them, if they serve most of the load.
    """
    feeder, bus = channels.feeder, channels.feeder.buses.of_node
    at_source = (channels.place == "node") & np.isin(channels.index, feeder.source_nodes)
    flows = np.flatnonzero(np.isin(channels.place, ("terminal", "element")))
    inward = -1.0 * at_source
    if at_source.any() or not len(flows):
        return inward
    order, parent = bus_tree(feeder)
    element = np.array([feeder.terminals.element[channels.terminal_rows(k)[0]] for k in flows.tolist()])
    near = bus[channels.node[flows]]
    far = np.append(bus, 0)[[feeder.elements[int(k)].nodes[-1].max() for k in element]]
    sign = np.select([parent[far] == near, parent[near] == far], [1, -1])
    fed = np.where(sign > 0, far, near)
    meters_before = np.zeros(len(parent), int)
    meters_before[fed[sign != 0]] = 1
    for each, before in zip(order[1:].tolist(), parent[order[1:]].tolist(), strict=True):
        meters_before[each] += meters_before[before]
    has_total = np.isin(element, element[channels.place[flows] == "element"])
    inward[flows] = sign * (meters_before[fed] == 1) * (has_total == (channels.place[flows] == "element"))
    first_branch = np.searchsorted(feeder.branches.device, np.arange(len(feeder.devices)))
    served = meters_before[bus[feeder.branches.ends[first_branch].min(axis=1)]] > 0
    size = nominal_size(feeder) * feeder.live_devices
    return inward * (size[served].sum() > size.sum() / 2)


@dataclass
class Balance:
    """kWh so far."""

    lost: np.ndarray  # by element
    drawn: np.ndarray  # by device
    peak: Record  # of the estimated kW at the head
    totals: np.ndarray  # of Kilowatts
    hours: float = 0.0
    head_hours: float = 0.0  # with a reading at the head
    doubt: dict[str, float] = field(
        default_factory=dict
    )  # by channel: its energy, off by its sigma throughout

    @classmethod
    def none(cls, elements: int, devices: int) -> Self:
        return cls(np.zeros(elements), np.zeros(devices), Record.none(1), np.zeros(len(Kilowatts._fields)))

    def add(
        self, estimate: Estimate, power: np.ndarray, steps: Steps, meters: BalanceMeters, readings: Readings
    ) -> Kilowatts:
        lost, by_element = losses(estimate, steps.hours)
        drawn, good = power.real.sum(axis=1), ~np.isnan(lost)
        self.peak.add(np.fmax, Series((drawn + lost)[:, None]), steps.time)
        self.lost += by_element
        self.drawn += np.einsum("t,tk->k", steps.hours[good], power.real if good.all() else power.real[good])

        read, expected = meters.read(readings), expected_readings(meters.channels, estimate)
        absent, at_devices = np.isnan(read), 1.0 * (meters.inward == 0)
        read[absent] = expected[absent] = 0
        head = np.flatnonzero(meters.inward)
        kw = Kilowatts(
            supplied=drawn
            + lost
            + np.einsum("tk,k->t", read[:, head] - expected[:, head], meters.inward[head]),
            metered=np.einsum("tk,k->t", read, at_devices),
            unmetered=drawn - np.einsum("tk,k->t", expected, at_devices),
            lost=lost,
        )
        self.totals += np.einsum("t,kt->k", steps.hours[good], np.array(kw)[:, good])
        self.hours += float(steps.hours.sum())
        self.head_hours += float(steps.hours[~absent[:, head].all(axis=1)].sum())
        sensors, energy = readings.sensors, np.einsum("t,tk->k", steps.hours, read)
        doubt = sensors.share[meters.columns] * energy + sensors.absolute[meters.columns] * steps.hours.sum()
        for name, more in zip(meters.channels.names, doubt.tolist(), strict=True):
            self.doubt[name] = self.doubt.get(name, 0.0) + more
        return kw

    def summary(self) -> dict[str, Any]:
        """Without a meter at the head, nothing is known to be unaccounted for."""
        supplied, metered, unmetered, lost = self.totals.tolist()
        sigma = float(np.linalg.norm([*self.doubt.values(), assumed.PRIMARY_IMPEDANCE_SPREAD * lost]))
        return {
            "hours": self.hours,
            "supplied_kwh": supplied,
            "metered_kwh": metered,
            "loss_kwh": lost,
            "unaccounted_kwh": supplied - metered - lost if self.head_hours else None,
            "unaccounted_sigma": sigma if self.head_hours else None,
            "unmetered_kwh": unmetered,
        }
