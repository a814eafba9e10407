"""Time, thinned to what a page can hold, and the extremes of values within it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pydsse.metering.readings import Series
from pydsse.models.metrics import Z95
from pydsse.outputs.coverage import usual_step

MOST_SPANS = 2100  # a week of five-minute steps
MOST_VALUES = 9_000_000  # in all envelopes, which is about what a page has room for
PU_RESOLUTION = 1e-4
_ROUND_MINUTES = np.array([1, 2, 5, 10, 15, 20, 30, 60, 90, 120, 180, 240, 360, 480, 720])
_ROUND_SECONDS = np.append([1, 2, 5, 10, 15, 30], 60 * _ROUND_MINUTES)
_DAY = 86_400_000_000


def wall_clock(time: pd.DatetimeIndex) -> np.ndarray:
    """Microseconds since 1970 on the stamps' own clock."""
    return time.tz_localize(None).as_unit("us").asi8


@dataclass(frozen=True, eq=False)
class Spans:
    """Runs of consecutive steps, each within one cell of a grid that starts at midnight."""

    time: pd.DatetimeIndex
    width: int  # of a cell, in microseconds

    @classmethod
    def of(cls, time: pd.DatetimeIndex, values_a_span: int) -> "Spans":
        """The finest at which so many values fit."""
        most = int(np.clip(MOST_VALUES // values_a_span, 2, MOST_SPANS))
        spans = cls(time, 1)
        if len(time) <= most:
            return spans
        step = usual_step(time)
        widths = np.append(1_000_000 * _ROUND_SECONDS, _DAY * 2 ** np.arange(20))
        is_whole = (widths % step == 0) | (widths >= 10 * step)  # so that spans have like numbers of steps
        candidates = (
            cls(time, int(width)) for width in widths[is_whole & (widths >= step * len(time) / most)]
        )
        return next(spans for spans in candidates if len(spans) <= most)

    def __len__(self) -> int:
        return len(self.starts)

    @cached_property
    def starts(self) -> np.ndarray:
        """Each span's first step."""
        instants = self.time.as_unit("us").asi8
        midnight = instants[0] - wall_clock(self.time[:1])[0] % _DAY
        return np.flatnonzero(np.diff((instants - midnight) // self.width, prepend=-1))

    @cached_property
    def stops(self) -> np.ndarray:
        return np.append(self.starts[1:], len(self.time))

    def of_steps(self, steps: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, steps, "right") - 1

    def rows(self, series: Series) -> tuple[slice, np.ndarray, np.ndarray]:
        """The spans that a series overlaps, and its first and last row in each."""
        first, last = ((steps - series.start) // series.span for steps in (self.starts, self.stops - 1))
        spans = slice(np.searchsorted(last, 0), np.searchsorted(first, len(series.values)))
        return spans, np.maximum(first[spans], 0), np.minimum(last[spans], len(series.values) - 1)

    def coarser(self) -> "Spans":
        """Whole spans of these, joined."""
        wider = replace(self, width=usual_step(self.time) * 2 if self.width == 1 else self.width * 2)
        return wider if len(wider) < len(self) else wider.coarser()

    def timeline(self, flags: Sequence["Flag"]) -> dict[str, Any]:
        """What timeline.js takes, in milliseconds."""
        step = usual_step(self.time)
        instants = self.time.as_unit("us").asi8
        pauses = instants[self.starts[1:]] - instants[self.stops[:-1] - 1]
        first = self.time[self.starts]
        return {
            "first": (wall_clock(first) / 1000).tolist(),
            "last": (wall_clock(self.time[self.stops - 1]) / 1000).tolist(),
            "steps": (self.stops - self.starts).tolist(),
            "step": step / 1000,
            "zones": first.strftime(" %Z").tolist() if first.tz else None,
            "breaks": (1 + np.flatnonzero(np.round(pauses / step) > 1)).tolist(),
            "flags": [
                {
                    "label": flag.label,
                    "colour": flag.colour,
                    "is_washed": flag.is_washed,
                    "counts": np.add.reduceat(flag.steps, self.starts, dtype=int).tolist(),
                }
                for flag in flags
            ],
        }


@dataclass(frozen=True)
class Flag:
    """Steps that every chart marks, such as those that failed."""

    label: str
    colour: str
    steps: np.ndarray  # a mask
    is_washed: bool = True  # over the chart's whole height, and not only along its top


class Envelope:
    """Layers of (spans, columns): the `low` and `high` values, the widest 95% `band`, and whether ever `dead`.

    So no violation is averaged away. A layer that was never given does not exist.
    """

    def __init__(self, spans: Spans, columns: int, resolution: np.ndarray | float | None = None) -> None:
        """Values keep this `resolution` in the page, or by default about three digits of each column's largest."""
        self.spans = spans
        self.columns = columns
        self.layers: dict[str, np.ndarray] = {}
        self.resolution = resolution
        for name in ("low", "high"):
            self._layer(name)

    def _layer(self, name: str) -> np.ndarray:
        if name not in self.layers:
            self.layers[name] = np.full((len(self.spans), self.columns), np.nan, np.float32)
        return self.layers[name]

    def add(
        self, first: int, values: np.ndarray, sigma: np.ndarray | None = None, dead: np.ndarray | None = None
    ) -> "Envelope":
        """Takes (steps, columns) arrays for consecutive steps, from the step `first` on."""
        if dead is not None and not dead.any():
            dead = None
        spans, *rows = self.spans.rows(Series(np.arange(self.columns), values, start=first))
        for name, given in (("low", values), ("high", values), ("band", sigma), ("dead", dead)):
            if given is not None:
                layer, found = self._layer(name)[spans], _extremes(name, given, *rows)
                _extreme(name)(layer, Z95 * found if name == "band" else found, out=layer)
        return self

    def add_series(self, series: Series) -> None:
        spans, *rows = self.spans.rows(series)
        for name in ("low", "high"):
            layer = self.layers[name][spans]
            layer[:, series.columns] = _extreme(name)(
                layer[:, series.columns], _extremes(name, series.values, *rows)
            )

    def add_cells(self, spans: np.ndarray, columns: np.ndarray, values: np.ndarray) -> None:
        for name in ("low", "high"):
            _extreme(name).at(self.layers[name], (spans, columns), values)

    def thinned(self, spans: Spans) -> "Envelope":
        thinner = Envelope(spans, self.columns, self.resolution)
        rows = self.spans.of_steps(spans.starts)
        thinner.layers = {name: _extreme(name).reduceat(layer, rows) for name, layer in self.layers.items()}
        return thinner

    def resolutions(self) -> np.ndarray:
        if self.resolution is not None:
            return np.broadcast_to(self.resolution, self.columns)
        size = np.fmax(-np.fmin.reduce(self.layers["low"]), np.fmax.reduce(self.layers["high"]))
        return three_digits(size)


def three_digits(size: np.ndarray) -> np.ndarray:
    """The power of ten that divides each size into 200 to 2,000 parts."""
    return 10 ** np.floor(np.log10(np.fmax(np.abs(size, dtype=float), 0.2) / 200))


def _extreme(layer: str) -> np.ufunc:
    return np.fmin if layer == "low" else np.fmax


def _extremes(layer: str, values: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Of the rows from each `first` to its `last`. Those may overlap, which reduceat does not allow."""
    found = values[first]
    for offset in range(1, (last - first).max(initial=0) + 1):
        _extreme(layer)(found, values[np.minimum(first + offset, last)], out=found)
    return found
