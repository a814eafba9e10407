"""The readings that calibration works on: whole blocks of intervals, with a row for each channel or device."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pydsse.calibration.bands import BLOCK
from pydsse.calibration.validation import before, later_start
from pydsse.errors import InputError
from pydsse.estimator import assumptions as assumed
from pydsse.estimator.clocks import Clocks
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import Channels, parse_channels
from pydsse.metering.readings import Readings
from pydsse.metering.sensors import Sensors

FEWEST_INTERVALS = 96
MOST_INTERVALS = 1536  # more would add time, and hardly any certainty
_RUN = 2 * BLOCK
_INTERRUPTED = 0.6  # of its usual voltage: an interval's mean that is lower holds an outage


@dataclass(frozen=True, eq=False)
class History:
    """Arrays have a column for each interval, and NaN for a gap."""

    time: pd.DatetimeIndex  # of each interval's middle
    number: np.ndarray  # of each interval, among all of the readings'
    hours: float  # from one interval to the next
    span: int  # likewise, in the readings' steps
    sensors: Sensors  # of the network's channels: voltages, flows and currents
    values: np.ndarray
    kw: np.ndarray  # by device, as its meter recorded it
    kvar: np.ndarray
    reported: np.ndarray  # by control

    @classmethod
    def of(cls, readings: Readings) -> "History":
        """Without the later steps that validation scores. Raises InputError if there are too few, or no voltages."""
        clocks, channels = Clocks(readings), readings.sensors.channels
        if not (channels.of("v") & (readings.counts > 0)).any():
            raise InputError(
                "calibrate needs voltage meters, and these readings have none: add the smart meters' volts "
                "(v:Load.NAME), or any v:BUS.PHASE along the feeder"
            )
        rows = clocks.rows_with_readings()
        if len(rows) < FEWEST_INTERVALS:
            raise InputError(
                f"calibrate needs at least {FEWEST_INTERVALS} intervals of history, and these readings have "
                f"{len(rows)}; two weeks of smart meters' kWh and volts is a good amount"
            )
        clocks = Clocks(before(readings, later_start(readings)))
        rows = _sampled(clocks.rows_with_readings())
        table = clocks.tables(rows)[0]
        values = np.full((len(channels), len(rows)), np.nan)
        values[table.columns] = table.values.T
        values[_absurd(channels, values)] = np.nan

        at_source = (channels.place == "node") & np.isin(channels.index, channels.feeder.source_nodes)
        is_flow = at_source | np.isin(channels.place, ("terminal", "element"))
        of_network = channels.of("v") | (channels.of("p", "q", "i") & is_flow)
        of_network &= (~np.isnan(values)).sum(axis=1) >= BLOCK
        if len(np.unique(channels.feeder.buses.of_node[channels.node[of_network & channels.of("v")]])) < 2:
            raise InputError(
                "calibrate needs voltage meters at two buses or more, and these readings have them at no more than "
                "one: add the smart meters' volts (v:Load.NAME), or any v:BUS.PHASE along the feeder"
            )
        reports = readings.columns(channels.place == "control")
        reported = np.full((len(channels.feeder.controls), len(rows)), np.nan)
        reported[reports.sensors.channels.index] = reports.to_frame().ffill().to_numpy()[table.last_step].T
        return cls(
            time=table.time,
            number=rows,
            hours=float(np.median(np.diff(table.time) / np.diff(rows)) / pd.Timedelta(hours=1)),
            span=clocks.span,
            sensors=readings.sensors[of_network],
            values=values[of_network],
            kw=_by_device(channels, values, "p"),
            kvar=_by_device(channels, values, "q"),
            reported=reported,
        )

    def __len__(self) -> int:
        return len(self.time)

    def at(self, intervals: np.ndarray) -> "History":
        """The intervals of a mask."""
        arrays: dict[str, Any] = {
            name: each[..., intervals] for name, each in vars(self).items() if isinstance(each, np.ndarray)
        }
        return replace(self, time=self.time[intervals], **arrays)

    def on(self, feeder: Feeder) -> "History":
        """With its channels on another model of the feeder."""
        channels = parse_channels(feeder, self.sensors.channels.names)
        return replace(self, sensors=replace(self.sensors, channels=channels))

    def later(self, series: np.ndarray, lag: int) -> np.ndarray:
        """What a series was `lag` intervals after each."""
        wanted = self.number + lag
        at = np.searchsorted(self.number, wanted).clip(max=len(self) - 1)
        return np.where(self.number[at] == wanted, series[..., at], np.nan)


def _sampled(rows: np.ndarray) -> np.ndarray:
    """Whole blocks. Of a long history: the latest intervals, and as many again in runs through the rest."""
    if len(rows) <= MOST_INTERVALS:
        return rows[len(rows) % BLOCK :]
    latest = MOST_INTERVALS // 2
    first = np.linspace(0, len(rows) - latest - _RUN, latest // _RUN).astype(int)
    return np.append(rows[(first[:, None] + np.arange(_RUN)).ravel()], rows[-latest:])


def _absurd(channels: Channels, values: np.ndarray) -> np.ndarray:
    size = np.abs(values)
    ordered, count = np.sort(size, axis=1), (~np.isnan(size)).sum(axis=1, keepdims=True)
    high = np.take_along_axis(ordered, (0.95 * count).astype(int), axis=1)
    return np.where(
        channels.of("v")[:, None],
        (values <= _INTERRUPTED * high) | (values > (1 + assumed.PLAUSIBLE_VOLTAGE) * high),
        (size > assumed.PLAUSIBLE_SIZES * high) & (high > 0),
    )


def _by_device(channels: Channels, values: np.ndarray, quantity: str) -> np.ndarray:
    """A device's own readings, or else the sum of those at nodes that it has to itself."""
    feeder, branches = channels.feeder, channels.feeder.branches
    power = np.full((len(feeder.devices), values.shape[1]), np.nan)
    at_nodes = np.flatnonzero(channels.of(quantity) & (channels.place == "node"))
    row_of_node = dict(zip(channels.index[at_nodes].tolist(), at_nodes.tolist(), strict=True))
    if row_of_node:
        on_phase = np.append(feeder.phase <= 3, False)[branches.ends]
        device, node = np.unique([np.repeat(branches.device, 2), branches.ends.ravel()], axis=1)
        alone = set(np.flatnonzero(np.bincount(node) == 1).tolist()) & row_of_node.keys()
        for k in np.unique(device).tolist():
            own = branches.device == k
            if (nodes := set(branches.ends[own][on_phase[own]].tolist())) <= alone:
                power[k] = sum(values[row_of_node[each]] for each in nodes)
    own = channels.of(quantity) & (channels.place == "device")
    power[channels.index[own]] = values[own]
    power[(~np.isnan(power)).sum(axis=1) < BLOCK] = np.nan
    return power
