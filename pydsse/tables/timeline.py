"""Puts series that have their own time stamps on one clock."""

import numpy as np
import pandas as pd

from pydsse import limits
from pydsse.errors import InputError, some_of
from pydsse.metering.quantities import ENERGY
from pydsse.tables.layout import Layout
from pydsse.tables.series import Block


def merged(blocks: list[Block], layout: Layout) -> tuple[pd.DatetimeIndex, list[str], np.ndarray]:
    if not blocks:
        raise InputError("there are no readings")
    if len({block.time.tz is None for block in blocks}) > 1:
        raise InputError(
            "some readings have a time zone and some have none; give the missing one with --timezone"
        )
    first = blocks[0]
    names = list(dict.fromkeys(name for block in blocks for name in block.names))
    is_clean = len(blocks) == 1 and len(names) == len(first.names) and first.time.is_unique
    if is_clean and first.time.is_monotonic_increasing and not layout.every:
        return first.time, names, first.values

    step = pd.Timedelta(layout.every) // pd.Timedelta(1, "us") if layout.every else 1
    instants = [(block.time.asi8 + step // 2) // step * step for block in blocks]
    grid = np.sort(pd.unique(np.concatenate(instants)))
    time = pd.DatetimeIndex(grid.astype("datetime64[us]"))
    time = time if first.time.tz is None else time.tz_localize("UTC").tz_convert(first.time.tz)
    limits.require(len(time), limits.STEPS, "time stamps")
    limits.require_memory(
        8.0 * len(time) * len(names), "a table of these readings", "align their stamps with --every"
    )

    pieces: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {name: [] for name in names}
    for block, instant in zip(blocks, instants, strict=True):
        rows = np.searchsorted(grid, instant)
        if layout.every:
            _require_whole_intervals(block, rows, layout.every)
        for name, column in zip(block.names, block.values.T, strict=True):
            pieces[name].append((rows, column))
    values = np.full((len(names), len(time)), np.nan).T
    for k, (name, parts) in enumerate(pieces.items()):
        rows, column = map(np.concatenate, zip(*parts, strict=True))
        rows, column = rows[~np.isnan(column)], column[~np.isnan(column)]
        values[rows, k] = column
        if (clash := values[rows, k] != column).any():
            if layout.duplicates == "refuse":
                row = rows[clash][0]
                raise InputError(
                    f"{name} has two different readings at {time[row]}: {some_of(column[rows == row], 2)}. If the clocks "
                    "went back, give --timezone; otherwise choose with --duplicates first, last or mean"
                )
            chosen = pd.Series(column).groupby(rows).agg(layout.duplicates)
            values[chosen.index, k] = chosen
    return time, names, values


def _require_whole_intervals(block: Block, rows: np.ndarray, every: str) -> None:
    """Two intervals' energy at one stamp would pass for that of one longer interval."""
    for name, column in zip(block.names, block.values.T, strict=True):
        if name.split(":")[0] in ENERGY:
            present = ~np.isnan(column)
            if len(np.unique(rows[present])) < block.time[present].nunique():
                raise InputError(
                    f"--every {every} is longer than the intervals of {name}; give a shorter one"
                )
