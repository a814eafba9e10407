"""An estimate as long tables, with a row for each step and place."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from pydsse.errors import InputError
from pydsse.estimator.interface import FAILED, STATUSES, Estimate, chunk_steps
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import parse_channels
from pydsse.metering.readings import Readings
from pydsse.metering.sensors import default_sensors
from pydsse.outputs.assets import assets
from pydsse.outputs.loading import gauge_currents
from pydsse.outputs.standards import limits_for
from pydsse.outputs.summary import event_columns
from pydsse.outputs.tally import Tally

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
        v_pu=volts / estimate.feeder.supply.nominal_volts,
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
    terminals, rows = estimate.feeder.terminals, estimate.feeder.gauges.terminals
    current = gauge_currents(estimate)[:, rows]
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
        i_sigma=None if estimate.i_sigma is None else estimate.i_sigma[:, rows],
    )


def _controls(estimate: Estimate) -> Rows:
    """The feeder's controls at every step, and any other element's status at the steps where switching was inferred."""
    feeder, state = estimate.feeder, np.array(estimate.state, float)
    names = {name: k for k, name in enumerate(feeder.controls)}
    inferred = []
    for rows, network in estimate.networks():
        for name, status in _switched(feeder, network).items():
            if name in feeder.controls:
                state[rows, names[name]] = status
                continue
            column = np.full(len(rows), names.setdefault(name, len(names)))
            inferred.append((rows, column, np.full(len(rows), status)))
    state[estimate.code == FAILED] = np.nan
    step, place = np.indices(state.shape).reshape(2, -1)
    step, place, value = map(np.concatenate, zip((step, place, state.ravel()), *inferred, strict=True))
    order = np.argsort(step, kind="stable")
    return Rows(estimate.time, step[order], {"control": (list(names), place[order])}, {"value": value[order]})


def _switched(feeder: Feeder, network: Feeder) -> dict[str, int]:
    """The status of each element that differs, or of its conductor where only some are open."""
    before, after = feeder.elements, network.elements
    found: dict[str, int] = {}
    differ = np.union1d(
        before.conductors[0][before.closed != after.closed], np.flatnonzero(before.status != after.status)
    )
    for element in map(after.__getitem__, differ.tolist()):
        opened = np.flatnonzero(~element.closed.all(axis=0))
        if element.status and len(opened):
            found |= {f"status:{element.name}.{feeder.phase[node]}": 0 for node in element.nodes[0, opened]}
        else:
            found[f"status:{element.name}"] = element.status
    return found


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
    "controls": _controls,
    "suspects": _suspects,
    "steps": _steps,
}


WHOLE_TABLES = ("assets", "events")  # of the whole run, and not by step


def require_table(table: str, among: Sequence[str] = tuple(TABLES)) -> None:
    if table not in among:
        raise InputError(f"the table is one of {', '.join(among)}, not {table!r}")


def whole_table(tally: Tally, table: str, meter_names: Mapping[str, str] | None = None) -> pd.DataFrame:
    """One of WHOLE_TABLES."""
    if table == "assets":
        return assets(tally, meter_names)
    if not tally.state.events.is_inferred:
        raise InputError("a network infers no events; use the feeder, or a wls or bayes model")
    return pd.DataFrame(event_columns(tally)).astype(
        dict.fromkeys(("kind", "element", "likeliest"), "string")
    )


def to_frame(
    estimate: Estimate,
    table: str = "voltages",
    *,
    limits: tuple[float, float] | None = None,
    standard: str | None = None,
) -> pd.DataFrame:
    """An estimate as one of the tables that `pydsse estimate` writes.

    Parameters
    ----------
    estimate : Estimate
    table : str
        "voltages", "devices", "lines", "controls", "suspects" or "steps", with a row for each step and place.
        Or "events", or "assets". docs/results.md lists their columns.
    limits, standard : optional
        For the assets, as `estimate_to_files` takes them.

    Returns
    -------
    DataFrame
        An estimate does not keep its readings, so the assets' `meters` are empty.

    Raises
    ------
    InputError
        For an unknown table, or one that the model does not give: a network has no devices, suspects or events.
    """
    require_table(table, (*TABLES, *WHOLE_TABLES))
    if table in TABLES:
        return TABLES[table](estimate).arrow().to_pandas()
    tally = Tally(estimate.feeder, limits_for(standard, limits), standard)
    nothing = default_sensors(parse_channels(estimate.feeder, ()))
    size = chunk_steps(estimate.feeder)
    for first in range(0, len(estimate.time), size):
        part = estimate[first : first + size]
        tally.add(part, Readings.of_snapshots(part.time, np.zeros((len(part.time), 0)), nothing))
    return whole_table(tally, table)
