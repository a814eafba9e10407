"""An estimate as long tables, with a row for each step and place."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from pydsse.errors import InputError
from pydsse.estimator.interface import STATUSES, Estimate
from pydsse.physics.native import Product

SUSPECT_COLUMNS = ("reading", "expected", "sigmas")


@dataclass(frozen=True)
class Rows:
    """A table that keeps each time and name once. A row holds indices into them."""

    time: pd.DatetimeIndex
    step: np.ndarray
    labels: Mapping[str, tuple[Sequence[str], np.ndarray]]  # by column: the names, and each row's
    figures: Mapping[str, np.ndarray | None]  # NaN and None are empty cells

    def arrow(self) -> pa.Table:
        columns = {"time": pa.array(self.time).take(self.step)}
        for column, (names, index) in self.labels.items():
            columns[column] = pa.DictionaryArray.from_arrays(
                pa.array(index, pa.int32()), pa.array(names, pa.string()), safe=False
            )
        for column, values in self.figures.items():
            if values is None:
                columns[column] = pa.nulls(len(self.step), pa.float64())
            else:
                columns[column] = pa.array(
                    values.ravel(), pa.float64(), from_pandas=bool(np.isnan(values.sum()))
                )
        return pa.table(columns)


def _grid(time: pd.DatetimeIndex, column: str, names: Sequence[str], **figures: np.ndarray | None) -> Rows:
    step = np.arange(len(time), dtype=np.int32)
    place = np.arange(len(names), dtype=np.int32)
    return Rows(time, step.repeat(len(names)), {column: (names, np.tile(place, len(time)))}, figures)


def _voltages(estimate: Estimate) -> Rows:
    volts = np.abs(estimate.voltages)
    return _grid(
        estimate.time,
        "node",
        estimate.nodes,
        v=volts,
        v_pu=volts / estimate.feeder.base_volts,
        vang=np.angle(estimate.voltages, deg=True),
        v_sigma=estimate.v_sigma,
        vang_sigma=estimate.vang_sigma,
    )


def _devices(estimate: Estimate) -> Rows:
    if estimate.power is None:
        raise InputError("a network estimates no device powers; use the feeder, or a wls or bayes model")
    power = estimate.power
    sigmas = {"p_sigma": estimate.p_sigma, "q_sigma": estimate.q_sigma}
    return _grid(estimate.time, "device", estimate.devices, p=power.real, q=power.imag, **sigmas)


def _lines(estimate: Estimate) -> Rows:
    terminals = estimate.feeder.terminals
    current = Product(terminals.current, estimate.feeder.state)(estimate.voltages, estimate.state)
    kva = estimate.voltages[:, terminals.node] * current.conj() / 1000
    amperes = np.abs(current)
    return _grid(
        estimate.time,
        "terminal",
        terminals.names,
        i=amperes,
        iang=np.angle(current, deg=True),
        p=kva.real,
        q=kva.imag,
        loading=amperes / np.where(terminals.rated_amps > 0, terminals.rated_amps, np.nan),
    )


def _suspects(estimate: Estimate) -> Rows:
    if (suspects := estimate.suspects) is None:
        raise InputError("a network does not check its readings; use the feeder, or a wls or bayes model")
    index, channels = pd.factorize(suspects["channel"])
    figures = {column: suspects[column].to_numpy(float) for column in SUSPECT_COLUMNS}
    step = estimate.time.get_indexer(suspects["time"])
    return Rows(estimate.time, step, {"channel": (list(channels), index)}, figures)


def _steps(estimate: Estimate) -> Rows:
    return Rows(
        estimate.time,
        np.arange(len(estimate.time)),
        {"status": (STATUSES, estimate.code.astype(np.int32))},
        {"fit": estimate.fit},
    )


TABLES: dict[str, Callable[[Estimate], Rows]] = {
    "voltages": _voltages,
    "devices": _devices,
    "lines": _lines,
    "suspects": _suspects,
    "steps": _steps,
}


def require_table(table: str) -> None:
    if table not in TABLES:
        raise InputError(f"the table is one of {', '.join(TABLES)}, not {table!r}")


def to_frame(estimate: Estimate, table: str = "voltages") -> pd.DataFrame:
    """An estimate as one of the long tables that `pydsse estimate` writes.

    Parameters
    ----------
    estimate : Estimate
    table : str
        "voltages", "devices", "lines", "suspects" or "steps". docs/results.md lists their columns.

    Returns
    -------
    DataFrame
        A row for each step and place.

    Raises
    ------
    InputError
        For an unknown table, or one that the model does not give: a network has no devices or suspects.
    """
    require_table(table)
    return TABLES[table](estimate).arrow().to_pandas()
