"""Estimates readings as they come, and keeps what it has learned on disk."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pydsse.errors import InputError
from pydsse.estimator import arrivals
from pydsse.estimator.classical import ClassicalEstimator
from pydsse.estimator.interface import Estimate, chunk_steps
from pydsse.estimator.prior import zone_name, zone_named
from pydsse.estimator.smoother import Belief
from pydsse.estimator.tracking import Filter, Mark
from pydsse.grid.feeder import Feeder
from pydsse.metering.readings import Readings
from pydsse.migrations.stored import read_stored_feeder
from pydsse.models.estimate import Subject, opened
from pydsse.models.intake import take_in
from pydsse.models.rows import Rows
from pydsse.models.store import sensors_from, sensors_record
from pydsse.storage import manifests, staging
from pydsse.storage.records import read_record, write_record
from pydsse.tables.cells import Source
from pydsse.tables.layout import Layout
from pydsse.tables.plausibility import check_plausible
from pydsse.tables.reader import namer_for

Record = dict[str, Any]


class Tracker:
    """Carries a belief from call to call. No estimate uses a later reading, as with `estimate(causal=True)`.

    Parameters
    ----------
    feeder_or_model : Feeder, model or path
        As for `estimate`, but not a network. Or a folder that `save` wrote.
    sensors : path or DataFrame, optional
        Each channel's accuracy, interval and name, for every update. It is not saved.
    layout : Layout, optional
        How to read every update's tables. It is not saved.

    Raises
    ------
    InputError
        If the feeder, the model or the folder cannot be used.
    """

    def __init__(
        self, feeder_or_model: Subject, sensors: Source | None = None, *, layout: Layout | None = None
    ) -> None:
        self._sensors, self._layout = sensors, layout
        if (
            isinstance(feeder_or_model, str | Path)
            and (Path(feeder_or_model).expanduser() / "tracker.json").exists()
        ):
            self._filter, self._rows = _load(Path(feeder_or_model).expanduser())
            return
        self._filter = Filter(trackable(feeder_or_model, "a Tracker"))
        self._rows = Rows()

    def __repr__(self) -> str:
        return f"<Tracker of {self._filter.feeder.name}: {self._filter.marks[-1].count:,} steps>"

    def update(
        self, readings: Source | Sequence[Source], sensors: Source | None = None, uncertainty: bool = True
    ) -> Estimate:
        """Takes in one step or many, new or late.

        Parameters
        ----------
        readings : path, DataFrame, or a list of them
            A reading with the stamp and the channel of an earlier one replaces it.
        sensors : path or DataFrame, optional
            In place of the tracker's own, for these readings.
        uncertainty : bool
            False skips the sigmas.

        Returns
        -------
        Estimate
            From the first step of these readings to the latest so far, so late readings revise what followed them.
            It starts earlier where they show what earlier energies meant.

        Raises
        ------
        InputError
            If the readings cannot be used, or are all older than the steps that are kept. The tracker is then as it was.
        """
        tracked, mark = self._filter, self._filter.marks[-1]
        known = mark.model.sensors if mark.model else None
        if mark.sensors and not (known and set(mark.sensors.channels.keys) <= set(known.channels.keys)):
            known = arrivals.united(tracked.feeder, [*([known] if known else []), mark.sensors])
        listed = self._sensors if sensors is None else sensors
        namer = namer_for(tracked.feeder, listed, self._layout, known, expects_more=True)
        intake = take_in(readings, namer, self._rows, tracked)
        given = intake.readings
        # Units do not change from step to step, and one step of a real event can look like wrong ones.
        is_known = mark.sensors and set(given.sensors.channels.keys) <= set(mark.sensors.channels.keys)
        if not (is_known or intake.is_waiting):
            check_plausible(given, self._layout, "A sensors file can rename and scale them")
        before = tracked.feeder, [*tracked.marks], [*tracked.pieces]
        try:
            parts = list(tracked.chunks(given, chunk_steps(tracked.feeder), uncertainty))
        except BaseException:
            tracked.feeder, tracked.marks, tracked.pieces = before
            raise
        if intake.is_waiting:
            tracked.feeder, tracked.marks, tracked.pieces = before
        horizon = tracked.marks[0].time
        if intake.rows is not self._rows:
            self._rows = intake.rows if horizon is None else intake.rows.after(horizon)
        return Estimate.joined(iter(parts), parts[0].time.append([part.time for part in parts[1:]]))

    def save(self, out: staging.PathLike) -> Path:
        """Writes a folder that `Tracker(out)` goes on from, in place of an earlier tracker's. Returns its path.

        Raises InputError if `out` holds anything else.
        """
        feeder = self._filter.feeder
        with staging.staged_folder("tracker", out, feeder.name, force=True) as staged:
            record = filter_record(self._filter) | {"rows": self._rows.as_record()}
            write_record(record, staged.path / "tracker.safetensors")
            write_record(feeder.portable(), staged.path / "feeder.safetensors")
            facts = {"model": self._filter.kind, "feeder": feeder.name, "fingerprint": feeder.fingerprint}
            manifests.write_manifest(staged.path, "tracker", facts, {})
        return staged.final


def trackable(feeder_or_model: Subject, user: str) -> Feeder | ClassicalEstimator:
    subject = opened(feeder_or_model)
    if not isinstance(subject, Feeder | ClassicalEstimator):
        raise InputError(f"{user} takes a feeder, or a wls or bayes model, and not {subject.kind}")
    return subject


def filter_record(tracked: Filter) -> Record:
    """All but the feeder and the kind of model."""
    models = list({id(mark.model): mark.model for mark in tracked.marks if mark.model}.values())
    sensors = list({id(mark.sensors): mark.sensors for mark in tracked.marks if mark.sensors}.values())
    record: Record = {"marks": {}, "models": {}, "sensors": {}, "recent": None}
    for k, mark in enumerate(tracked.marks):
        record["marks"][k] = {
            "time": None if mark.time is None else mark.time.value,
            "count": mark.count,
            "model": models.index(mark.model) if mark.model else None,
            "sensors": sensors.index(mark.sensors) if mark.sensors else None,
            "belief": mark.belief.as_record(),
        }
    for k, model in enumerate(models):
        whole = model.for_feeder(tracked.feeder)
        steps = model.manifest.get("steps", 0)
        record["models"][k] = {
            "sensors": sensors_record(whole.sensors),
            "parameters": whole.parameters(),
            "steps": steps,
        }
    record["sensors"] = dict(enumerate(map(sensors_record, sensors)))
    if tracked.pieces:
        recent = arrivals.merged(
            tracked.pieces, arrivals.united(tracked.feeder, [each.sensors for each in tracked.pieces])
        )
        record["recent"] = {
            "time": recent.time.as_unit("us").asi8,
            "zone": zone_name(recent.time),
            "values": recent.values,
            "sensors": sensors_record(recent.sensors),
        }
    return record


def _load(folder: Path) -> tuple[Filter, Rows]:
    manifest = manifests.read_manifest(folder, "tracker")
    feeder = read_stored_feeder(folder, manifest)
    file = manifests.verified(folder, manifest, "tracker.safetensors")
    with manifests.refusing_damage(file):
        record = read_record(dict, file)
        return filter_from(record, feeder, manifest["model"]), Rows.from_record(record["rows"])


def filter_from(record: Record, feeder: Feeder, kind: str) -> Filter:
    tracked = Filter(feeder)
    tracked.kind = kind
    sensors = [sensors_from(each, feeder) for each in record["sensors"].values()]
    models = []
    for each in record["models"].values():
        models.append(
            ClassicalEstimator.restored(
                tracked.kind, sensors_from(each["sensors"], feeder), each["parameters"]
            )
        )
        models[-1].manifest = {"steps": each["steps"]}
    zone = None
    if recent := record["recent"]:
        time = pd.DatetimeIndex(recent["time"].astype("M8[us]"))
        if recent["zone"]:
            zone = zone_named(recent["zone"])
            time = time.tz_localize("UTC").tz_convert(zone)
        values = np.asfortranarray(recent["values"])
        tracked.pieces = [Readings.of_snapshots(time, values, sensors_from(recent["sensors"], feeder))]
    tracked.marks = []
    for each in record["marks"].values():
        mark = Mark(
            time=None if each["time"] is None else pd.Timestamp(each["time"], tz=zone),
            count=each["count"],
            model=None if each["model"] is None else models[each["model"]],
            sensors=None if each["sensors"] is None else sensors[each["sensors"]],
            belief=Belief.from_record(each["belief"]),
        )
        tracked.marks.append(mark)
    return tracked
