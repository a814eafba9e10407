"""Estimates from earlier readings alone, while the prior is learned from them.

Everything that is learned, and when, follows from the readings in the order of their stamps. So the results do not
depend on how those were cut into calls, nor on whether some came late.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pydsse.errors import InputError, PydsseWarning
from pydsse.estimator import arrivals
from pydsse.estimator.classical import ClassicalEstimator
from pydsse.estimator.interface import Estimate, chunk_steps
from pydsse.estimator.smoother import Belief
from pydsse.grid.feeder import Feeder
from pydsse.metering.readings import Readings
from pydsse.metering.sensors import Sensors

KEPT_STEPS = 4096  # to learn from, and to take late readings into
RELEARNING_STEPS = 2048  # between fits; before that, at each power of two
MARK_STEPS = 64  # between the beliefs that are kept to go back to
COVERED = 0.9  # the share of a trained model's channels that must have come again, for it to be fitted anew


@dataclass(frozen=True)
class Mark:
    """Where the filter stood after the step at `time`."""

    time: pd.Timestamp | None
    count: int  # of the steps that had readings
    model: ClassicalEstimator | None  # None before a bare feeder's first step
    sensors: Sensors | None  # the channels that have had a reading
    belief: Belief


class Filter:
    """`pieces` are the recent readings, as they arrived, and `marks` where it stood among them, the present last."""

    def __init__(self, subject: Feeder | ClassicalEstimator) -> None:
        model = subject if isinstance(subject, ClassicalEstimator) else None
        self.feeder = subject.feeder if isinstance(subject, ClassicalEstimator) else subject
        self.kind = model.kind if model else "nominal"
        self.marks = [Mark(None, 0, model, None, Belief())]
        self.pieces: list[Readings] = []

    def chunks(self, readings: Readings, size: int, uncertainty: bool = True) -> Iterator[Estimate]:
        """Takes in the readings. The estimates run from their first step to the latest so far, at most `size` at a time."""
        self.feeder = readings.sensors.channels.feeder
        present = self.marks[-1].time
        if present is not None and (present.tz is None) != (readings.time.tz is None):
            raise InputError(
                "some readings have a time zone and some have none; give the missing one with --timezone"
            )
        size, wanted_from = min(size, chunk_steps(self.feeder)), readings.time[0]
        if present is None or wanted_from > present:
            parts = (
                arrivals.arrived(readings[first : first + size]) for first in range(0, len(readings), size)
            )
        else:
            again = self._rewound(arrivals.arrived(readings))
            parts = (arrivals.arrived(again[first : first + size]) for first in range(0, len(again), size))
        for part in parts:
            for estimate in self._advanced(part, uncertainty):
                if estimate.time[-1] >= wanted_from:
                    yield estimate[int(estimate.time.searchsorted(wanted_from)) :]

    def _rewound(self, late: Readings) -> Readings:
        """Goes back to before these readings, and returns them among all that came since."""
        oldest = self.marks[0].time
        if oldest is not None and late.time[0] <= oldest:
            if late.time[-1] <= oldest:
                raise InputError(
                    f"these readings end at {late.time[-1]}, and the tracker keeps only the steps after {oldest}"
                )
            warnings.warn(
                f"the readings up to {oldest} are too old to be taken in", PydsseWarning, stacklevel=4
            )
            late = late[int(late.time.searchsorted(oldest, "right")) :]
        parts = [*self.go_back(late.time[0]), late]
        return arrivals.merged(parts, arrivals.united(self.feeder, [part.sensors for part in parts]))

    def go_back(self, before: pd.Timestamp) -> list[Readings]:
        """To the last mark before this time. Returns the readings since, which it has then forgotten."""
        self.marks = [mark for mark in self.marks if mark.time is None or mark.time < before]
        time = self.marks[-1].time
        cuts = [0 if time is None else int(piece.time.searchsorted(time, "right")) for piece in self.pieces]
        since = [piece[cut:] for piece, cut in zip(self.pieces, cuts, strict=True) if cut < len(piece)]
        self.pieces = [piece[:cut] for piece, cut in zip(self.pieces, cuts, strict=True) if cut]
        return since

    def _advanced(self, part: Readings, uncertainty: bool) -> Iterator[Estimate]:
        """A piece starts at each step that brings a new channel or is due for a fit."""
        mark, present = self.marks[-1], ~np.isnan(part.values)
        filled = present.any(axis=1)
        count = mark.count + filled.cumsum()
        is_due = filled & ((count % RELEARNING_STEPS == 0) | ((count & (count - 1)) == 0))
        known = set(mark.sensors.channels.keys) if mark.sensors else set()
        is_new = np.array([key not in known for key in part.sensors.channels.keys], bool) & present.any(
            axis=0
        )
        first_reading = np.where(is_new, present.argmax(axis=0), -1)
        starts = np.unique([0, *np.flatnonzero(is_due), *first_reading[is_new]])
        for first, stop in zip(starts.tolist(), [*starts[1:].tolist(), len(part)], strict=True):
            mark, piece = self.marks[-1], part[first:stop]
            sensors = self._sensors(mark.sensors, part.sensors, first_reading == first)
            model, belief = mark.model, mark.belief
            if model is None or is_due[first]:
                model = self._relearned(model, piece[:1], sensors, int(count[first]))
            if model is not mark.model:  # a new prior has other factors
                belief = replace(belief, latent=None, devices=None)
            if model.feeder.controls != self.feeder.controls:
                model = model.for_feeder(self.feeder)
            belief, estimate = model.advance(belief, arrivals.merged([piece], sensors), uncertainty)
            self._keep(piece, Mark(piece.time[-1], int(count[stop - 1]), model, sensors, belief))
            yield estimate

    def _sensors(self, known: Sensors | None, given: Sensors, is_new: np.ndarray) -> Sensors:
        """With the channels that start here, and the sigmas and intervals that are now given for the others."""
        is_taken = is_new | arrivals.redescribed(known, given) if known else is_new
        if known and not is_taken.any() and known.channels.feeder.controls == self.feeder.controls:
            return known
        return arrivals.united(self.feeder, [*([known] if known else []), given[is_taken]])

    def _relearned(
        self, model: ClassicalEstimator | None, step: Readings, sensors: Sensors, count: int
    ) -> ClassicalEstimator:
        """A trained model is kept until the recent readings are as rich as a history."""
        if model and self.kind != "nominal":
            covered = np.isin(model.sensors.channels.keys, sensors.channels.keys).mean()
            if covered < COVERED or count < min(
                max(model.manifest.get("steps", 0), RELEARNING_STEPS), KEPT_STEPS
            ):
                return model
        recent = arrivals.merged([*self.pieces, step], sensors)
        filled = np.flatnonzero(~np.isnan(recent.values).all(axis=1))[-KEPT_STEPS:]
        history = (
            Readings.of_snapshots(recent.time[filled], recent.values[filled], sensors)
            if len(filled)
            else recent
        )
        with warnings.catch_warnings(
            action="ignore" if model or not count else "default", category=PydsseWarning
        ):
            return ClassicalEstimator.fitted(self.kind, arrivals.regrouped(history))

    def _keep(self, piece: Readings, mark: Mark) -> None:
        is_near = len(self.marks) > 1 and mark.count - self.marks[-2].count <= MARK_STEPS
        if is_near and self.marks[-1].model is self.marks[-2].model:  # going back past a fit would repeat it
            self.marks.pop()
        self.marks.append(mark)
        self.pieces.append(piece)
        while self.marks[1].count <= mark.count - KEPT_STEPS:
            del self.marks[0]
        oldest = self.marks[0].time
        while oldest is not None and self.pieces[0].time[-1] <= oldest:
            del self.pieces[0]
