"""Is the estimate right on this feeder? Hides some of its meters, predicts them, and compares."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pydsse.calibration.predictions import Predictions, predicted
from pydsse.errors import InputError, PydsseWarning
from pydsse.estimator.classical import ClassicalEstimator
from pydsse.estimator.equations import bus_tree
from pydsse.estimator.fitting import MIN_STEPS
from pydsse.estimator.interface import Estimator
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import parse_channels
from pydsse.metering.readings import Readings
from pydsse.models.estimate import Subject, read_for
from pydsse.models.selection import dataset_of
from pydsse.progress import Progress, silent
from pydsse.simulation.dataset import load_dataset
from pydsse.tables.cells import Source
from pydsse.tables.layout import Layout

GROUPS = 4
LATER_SHARE = 0.2  # of the steps, as in a dataset's test split
MOST_VALUES = 8_000_000  # of later steps × nodes, which bounds the time and the memory
_OF_VOLTAGE = ("v", "vang", "vre", "vim")


@dataclass(frozen=True, eq=False, repr=False)
class Validation:
    """`predictions` has the test "meters" and, where the readings allow it, "live". docs/validate.md explains both."""

    feeder: Feeder
    model: str  # its kind; "nominal" for a bare feeder
    fitted_on: pd.DatetimeIndex  # the earlier steps
    time: pd.DatetimeIndex  # the later steps, which are scored
    predictions: dict[str, Predictions]
    refitted: tuple[str, ...]  # the tests for which a model was fitted on the earlier steps

    def __repr__(self) -> str:
        return f"<Validation of {self.feeder.name}: {len(self.time):,} steps>"

    @cached_property
    def scores(self) -> pd.DataFrame:
        """A row for each test and method."""
        return _by_test({test: each.in_all() for test, each in self.predictions.items()})

    @cached_property
    def meters(self) -> pd.DataFrame:
        """A row for each test and hidden channel."""
        return _by_test({test: each.by_meter() for test, each in self.predictions.items()})

    def as_dict(self) -> dict[str, Any]:
        """Plain values, as `pydsse validate --json` prints them. What is not known is None."""

        def rows(table: pd.DataFrame) -> list[dict[str, Any]]:
            return table.astype(object).where(table.notna(), None).to_dict("records")

        return {
            "feeder": self.feeder.name,
            "model": self.model,
            "fitted_on": [self.fitted_on[0].isoformat(), self.fitted_on[-1].isoformat()],
            "scored_on": [self.time[0].isoformat(), self.time[-1].isoformat()],
            "refitted": list(self.refitted),
            "scores": rows(self.scores),
            "meters": rows(self.meters),
        }


def _by_test(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, names=["test"]).reset_index("test").reset_index(drop=True)


def validate(
    feeder_or_model: Subject,
    readings: Source | Sequence[Source],
    sensors: Source | None = None,
    *,
    groups: int = GROUPS,
    layout: Layout | None = None,
    device: str | None = None,
    progress: Progress = silent,
) -> Validation:
    """Predicts voltage meters that neither the fitting nor the estimate has seen, in the last fifth of the readings.

    Parameters
    ----------
    feeder_or_model : Feeder, model or path
        A model or its folder; or a feeder, an OpenDSS script or a built-in name. Where a wls or bayes model
        has seen the hidden meters or steps, one of its kind is fitted again without them.
    readings : path, DataFrame, or a list of them
        The meters' readings, with voltage magnitudes at two buses or more.
    sensors : path or DataFrame, optional
        Each channel's accuracy. By default the model's own, or what is usual for the channel's kind.
    groups : int
        The voltage meters are dealt into so many groups, which are hidden in turn. Each costs a fit.
    layout : Layout, optional
        How to read tables whose units, times or columns are not the usual ones.
    device : str, optional
        Where a network that is given by its folder runs.
    progress : callable
        Called as progress(task, done, total).

    Returns
    -------
    Validation
        With the tables `scores` and `meters`, and each reading beside its prediction.

    Raises
    ------
    InputError
        If an input cannot be used, the readings have too few steps or voltage meters, or a network was
        trained on the very steps that would be scored.
    """
    if groups < 1:
        raise InputError(f"the number of groups must be at least 1, not {groups}")
    model, table = read_for(feeder_or_model, readings, sensors, layout, device)
    return validate_readings(table, model, groups=groups, progress=progress)


def validate_readings(
    readings: Readings,
    model: Estimator | None = None,
    *,
    groups: int = GROUPS,
    tried: int | None = None,
    live: bool = True,
    progress: Progress = silent,
) -> Validation:
    """As `validate`, on the readings' own feeder. Only the first `tried` groups are hidden, and `live` can be left out."""
    channels, start = readings.sensors.channels, later_start(readings)
    earlier, later = before(readings, start), readings[start : _end_of_voltages(readings)]
    head, group = _meter_groups(later, groups)
    is_new = model is not None and not _has_seen(model, later)
    if model and "calibrated_on" in model.manifest and _overlaps(model.manifest["calibrated_on"], later.time):
        warnings.warn(
            "this model's corrections were found from the very steps that are scored, which flatters it; give later readings",
            PydsseWarning,
            stacklevel=2,
        )
    numbers = range(group.max() + 1)[:tried]
    magnitudes = channels.of("v") & channels.feeder.phase_nodes[channels.node]

    parts, estimators = [], []
    for number in numbers:
        progress("predicting hidden meters", number, len(numbers))
        hidden = group == number
        estimator = model
        if model is None or not is_new or _has_learned(model, channels.node[hidden]):
            estimator = _fitted_like(model, earlier.columns(~hidden))
        assert estimator is not None
        parts.append(predicted(estimator, later, ~hidden, hidden & magnitudes, head & magnitudes, number))
        estimators.append(estimator)
    predictions = {"meters": Predictions.joined(parts)}
    refitted = ["meters"] if any(each is not model for each in estimators) else []

    shown = (group < 0) & ~readings.sensors.is_smart
    if live and (shown & channels.of("p", "i") & (later.counts > 0)).any():
        estimator = model if model and is_new else estimators[0]
        predictions["live"] = predicted(
            estimator, later, shown, (group >= 0) & magnitudes, head & magnitudes, 0
        )
        refitted += [] if is_new else ["live"]
    progress("predicting hidden meters", len(numbers), len(numbers))
    if not predictions["meters"].scored.any():
        raise InputError(
            f"no hidden reading from {later.time[0]} on can be scored: each is far from the nominal voltage, "
            "or at a step that has no estimate"
        )
    kind = model.kind if model else "nominal"
    return Validation(channels.feeder, kind, earlier.time, later.time, predictions, tuple(refitted))


def later_start(readings: Readings) -> int:
    """The first step of the stretch that no fit may see. Raises InputError if too few steps lie before it."""
    most = max(MOST_VALUES // len(readings.sensors.channels.feeder.nodes), MIN_STEPS)
    end = _end_of_voltages(readings)
    start = end - min(round(LATER_SHARE * end), most)
    if start < MIN_STEPS:
        raise InputError(
            f"validation needs at least {round(MIN_STEPS / (1 - LATER_SHARE))} steps of readings, "
            f"and is better with some days; these have {end}"
        )
    return start


def _end_of_voltages(readings: Readings) -> int:
    """The step after the last with voltages at two buses. Smart meters' files often end before the head's."""
    channels = readings.sensors.channels
    buses = channels.feeder.buses
    ends = np.zeros(len(buses.names) + 1, int)
    for series in readings.series:
        voltages = channels.of("v")[series.columns]
        heard = ~np.isnan(series.values[:, voltages])
        last = (heard * (series.last_steps[:, None] + 1)).max(axis=0, initial=0)
        np.maximum.at(ends, buses.of_node[channels.node[series.columns[voltages]]], last)
    return min(int(np.sort(ends)[-2]), len(readings)) or len(readings)


def before(readings: Readings, step: int) -> Readings:
    """The steps before one, without any interval that reaches it."""
    earlier = readings[:step]
    series = (replace(each, values=each.values[: (each.last_steps < step).sum()]) for each in earlier.series)
    return replace(earlier, series=tuple(each for each in series if len(each.values)))


def on_feeder(readings: Readings, feeder: Feeder) -> Readings:
    """The same readings, with their channels' names looked up on another model of the feeder."""
    channels = parse_channels(feeder, readings.sensors.channels.names)
    return replace(readings, sensors=replace(readings.sensors, channels=channels))


def _meter_groups(later: Readings, groups: int) -> tuple[np.ndarray, np.ndarray]:
    """By channel: a mask of the head's voltages, and each other voltage's group, or −1.

    The head is the metered bus nearest the source. All that is read of one bus's voltage is hidden together.
    """
    channels = later.sensors.channels
    feeder = channels.feeder
    bus = np.where(channels.of(*_OF_VOLTAGE), feeder.buses.of_node[channels.node], -1)
    heard = np.flatnonzero(channels.of("v") & feeder.phase_nodes[channels.node] & (later.counts > 0))
    buses = pd.unique(bus[sorted(heard, key=channels.names.__getitem__)])
    if len(buses) < 2:
        found = f"only at {feeder.buses.names[buses[0]]}" if len(buses) else "none"
        raise InputError(
            "validation needs voltage magnitudes at two buses or more, such as the head's and some customers', "
            f"so that one can be hidden; from {later.time[0]} on, these readings have {found}"
        )
    order, _ = bus_tree(feeder)
    head = order[np.isin(order, buses)][0]
    others = buses[buses != head]
    of_bus = np.full(len(feeder.buses.names) + 1, -1)
    of_bus[others] = np.arange(len(others)) % groups
    return bus == head, of_bus[bus]


def _has_seen(model: Estimator, later: Readings) -> bool:
    """Whether its training may have held these steps. Raises InputError if so for a network, which readings cannot train."""
    if isinstance(model, ClassicalEstimator):
        return _overlaps(model.manifest.get("trained_on"), later.time)
    try:
        dataset = dataset_of(model)
    except InputError:  # then these readings are not its own either
        return False
    trained = load_dataset(dataset)
    known, given = trained.readings[trained.history].to_frame(), later.to_frame()
    if (known.index.tz is None) == (given.index.tz is None):
        known, given = known.align(given, join="inner")
        present = given.notna().to_numpy()
        if present.any() and np.allclose(known.to_numpy()[present], given.to_numpy()[present]):
            raise InputError(
                f"this {model.kind} model was trained on the readings from {given.index[0]} on, which would be scored; "
                "give readings that end later, or `evaluate` it"
            )
    return False


def _overlaps(span: list[str] | None, time: pd.DatetimeIndex) -> bool:
    """Or might: a span that is not known, or whose stamps cannot be compared with these."""
    if span is None:
        return True
    first, last = map(pd.Timestamp, span)
    return (first.tz is None) != (time.tz is None) or bool(first <= time[-1] and last >= time[0])


def _has_learned(model: Estimator, nodes: np.ndarray) -> bool:
    """Whether a voltage meter at one of these nodes shaped its prior. A network learns from a simulation alone."""
    if not isinstance(model, ClassicalEstimator):
        return False
    channels = model.sensors.channels
    return bool(np.isin(channels.node[channels.of(*_OF_VOLTAGE)], nodes).any())


def _fitted_like(model: Estimator | None, history: Readings) -> Estimator:
    if not isinstance(model, ClassicalEstimator):
        return ClassicalEstimator.fitted("nominal", history)
    controls = model.prior.controls
    is_frozen = not controls.spread.any() and np.array_equal(controls.usual, model.feeder.state)
    return ClassicalEstimator.fitted(model.kind, history, live=not is_frozen)
