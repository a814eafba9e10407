"""A run of estimates, reduced to as much as a page can show."""

import numpy as np

from pydsse.estimator.interface import FAILED, Estimate
from pydsse.grid.matrices import GROUND
from pydsse.metering.readings import Readings
from pydsse.outputs.reports.contents import Line
from pydsse.outputs.reports.meters import Meters
from pydsse.outputs.reports.spans import PU_RESOLUTION, Envelope, Spans
from pydsse.outputs.run import Run
from pydsse.outputs.tally import Judged

SUPPLIED, METERED, UNMETERED, LOST = range(4)  # the columns of the balance, as in Kilowatts


class History:
    """Envelopes over spans of time, whose memory does not grow with the steps.

    `voltage` has the nodes' points, and then those of the customers that are none of them.
    """

    def __init__(self, run: Run) -> None:
        self.tally = tally = run.tally
        readings = run.readings
        self.time = readings.time
        feeder, channels = tally.feeder, readings.sensors.channels
        self._column: dict[tuple[int, int], int] = {}
        self._number(feeder.supply.nodes.ends)
        self.customer_column = self._number(feeder.supply.customers.ends)
        columns, first = np.unique(self.customer_column, return_index=True)
        self._further = first[columns >= len(tally.points.names)]
        self._base_volts = self.joined(tally.points.base_volts, tally.customers.points.base_volts)

        estimates = len(self._column) + len(feeder.devices) + len(tally.loading.names)
        self.spans = spans = Spans.of(self.time, 3 * estimates + 4 * len(channels))
        self.voltage = Envelope(spans, len(self._column), PU_RESOLUTION)
        self.power = Envelope(spans, len(feeder.devices))
        self.loading = Envelope(spans, len(tally.loading.names), 0.001)
        self._state = Envelope(
            spans, len(feeder.controls), np.array([1e-5 if each.winding else 1 for each in feeder.controlled])
        )
        self._range = Envelope(spans, 2, PU_RESOLUTION)
        self._balance = Envelope(spans, 4)
        self.meters = Meters(run, spans, self._estimated_channels(readings))

        self.code = np.zeros(len(readings), np.int8)
        self.worst_step = 0
        self.snapshot = np.full(len(tally.points.names), np.nan)
        self._worst_margin = np.inf
        self._done = 0

    def _number(self, ends: np.ndarray) -> np.ndarray:
        return np.array([self._column.setdefault((a, b), len(self._column)) for a, b in ends.tolist()], int)

    def joined(self, nodes: np.ndarray, customers: np.ndarray) -> np.ndarray:
        """From a last axis of the nodes' points and one of the customers', to the columns of `voltage`."""
        return (
            np.concatenate([nodes, customers[..., self._further]], axis=-1) if len(self._further) else nodes
        )

    def _estimated_channels(self, readings: Readings) -> dict[int, Line]:
        channels, lines = readings.sensors.channels, {}
        other = np.where(channels.other == len(channels.feeder.nodes), GROUND, channels.other)
        for k in np.flatnonzero(channels.of("v")).tolist():
            if (column := self._column.get((channels.index[k], other[k]))) is not None:
                lines[k] = Line("expected", "voltage", column, scale=float(self._base_volts[column]))
        for k in np.flatnonzero(channels.of("p") & (channels.place == "device")).tolist():
            lines[k] = Line("expected", "power", int(channels.index[k]))
        return lines

    def add(self, estimate: Estimate, judged: Judged) -> None:
        """Takes the next steps, and what the tally made of them."""
        first = self._done
        self._done += len(estimate.time)
        self.code[first : self._done] = estimate.code
        nodes, customers = judged.nodes, judged.customers
        per_unit, sigma = self.joined(nodes.values, customers.values), None
        if nodes.sigma is not None and customers.sigma is not None:
            sigma = self.joined(nodes.sigma, customers.sigma)
        dead = np.isnan(per_unit) & (estimate.code != FAILED)[:, None]
        self.voltage.add(first, per_unit, sigma, dead)
        served = (customers if customers.values.size else nodes).values
        self._range.add(first, np.column_stack([each.reduce(served, axis=1) for each in (np.fmin, np.fmax)]))
        if estimate.power is not None:
            self.power.add(first, estimate.power.real, estimate.p_sigma)
        if judged.gauges is not None:
            self.loading.add(first, *self.tally.loading.by_asset(judged.gauges))
        if judged.kilowatts is not None:
            self._balance.add(first, np.column_stack(judged.kilowatts))
        self._state.add(first, estimate.state[:, : self._state.columns])
        self.meters.add(first, estimate)

        lowest, highest = (each.reduce(nodes.values, axis=1) for each in (np.fmin, np.fmax))
        margin = np.nan_to_num(np.fmin(*map(self.tally.limits.margin, (lowest, highest))), nan=np.inf)
        if margin[row := int(margin.argmin())] < self._worst_margin:
            self._worst_margin = margin[row]
            self.worst_step = first + row
            self.snapshot = nodes.values[row].copy()

    def envelopes(self) -> dict[str, Envelope]:
        """By the names that the charts' lines use."""
        own = {"voltage": self.voltage, "power": self.power, "loading": self.loading}
        return {
            **own,
            "state": self._state,
            "range": self._range,
            "balance": self._balance,
            **self.meters.envelopes(),
        }
