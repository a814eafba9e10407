"""A run of estimates, reduced to as much as a page can show."""

import numpy as np
import pandas as pd

from pydsse.estimator.interface import Estimate
from pydsse.outputs.run import Run

_MOST_SPANS = 1000
_MOST_VALUES = 3_000_000


class History:
    """Divides the steps into spans, and keeps each span's extremes as (spans, points) or (spans, channels)."""

    def __init__(self, run: Run) -> None:
        self.tally = tally = run.tally
        self.readings = run.readings
        self.code = np.zeros(len(run.readings), np.int8)
        steps = len(self.readings)
        points = len(tally.points.names)
        channels = len(self.readings.sensors.channels)
        self.steps_a_span = -(-steps // int(np.clip(_MOST_VALUES // max(points, channels), 50, _MOST_SPANS)))
        self.starts = np.arange(0, steps, self.steps_a_span)
        self.lowest, self.highest, self.sigma = np.full((3, len(self.starts), points), np.nan, np.float32)
        self.missing, self.suspects = np.zeros((2, len(self.starts), channels), np.int32)
        self.worst_step = 0
        self.snapshot = np.full(points, np.nan)
        self._worst_margin = np.inf
        self._done = 0

    def add(self, estimate: Estimate) -> None:
        tally = self.tally
        first = self._done
        self._done += len(estimate.time)
        self.code[first : self._done] = estimate.code
        spans, rows = np.unique(np.arange(first, self._done) // self.steps_a_span, return_index=True)
        per_unit = tally.points.per_unit(estimate.voltages)
        sigma = tally.points.sigma(estimate)
        for kept, values, extreme in (
            (self.lowest, per_unit, np.fmin),
            (self.highest, per_unit, np.fmax),
            (self.sigma, sigma, np.fmax),
        ):
            if values is not None:
                kept[spans] = extreme(kept[spans], extreme.reduceat(values, rows))
        self.missing[spans] += np.add.reduceat(
            np.isnan(self.readings.values[first : self._done]), rows, dtype=np.int32
        )
        if estimate.suspects is not None:
            span = (first + estimate.time.get_indexer(estimate.suspects["time"])) // self.steps_a_span
            np.add.at(
                self.suspects,
                (
                    span,
                    pd.Index(self.readings.sensors.channels.names).get_indexer(estimate.suspects["channel"]),
                ),
                1,
            )
        margin = np.fmin.reduce(tally.limits.margin(per_unit), axis=1, initial=np.inf)
        if margin[row := int(margin.argmin())] < self._worst_margin:
            self._worst_margin = margin[row]
            self.worst_step = first + row
            self.snapshot = per_unit[row].copy()
