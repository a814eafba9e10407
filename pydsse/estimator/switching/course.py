"""The network that is taken at each step, and what it and its rivals mean for the estimate."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from pydsse.estimator import assumptions as assumed
from pydsse.estimator.arrivals import causal_tables
from pydsse.estimator.clocks import Clocks, Mismatch, Table, hours_of
from pydsse.estimator.interface import chunk_steps
from pydsse.estimator.switching.changes import NORMAL, Change, State, physical
from pydsse.estimator.switching.evidence import Earlier, Evidence
from pydsse.estimator.switching.model import Model
from pydsse.estimator.switching.search import QUIET, Odds, Search
from pydsse.metering.readings import Readings


@dataclass(frozen=True)
class Memory:
    """What the earlier steps say of the network, for a causal estimate."""

    earlier: Earlier = field(default_factory=Earlier)
    odds: Odds = field(default_factory=QUIET.copy)
    changed: float = -np.inf  # when the network that was taken last changed, in hours since 1970

    def as_record(self) -> dict[str, Any]:
        states = {
            str(k): {"odds": odds, "changes": [list(change) for change in sorted(state)]}
            for k, (state, odds) in enumerate(self.odds.items())
        }
        return {"earlier": vars(self.earlier), "states": states, "changed": self.changed}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Memory":
        if not record:
            return cls()
        odds = {
            frozenset(Change(*change) for change in each["changes"]): each["odds"]
            for each in record["states"].values()
        }
        return cls(Earlier(**record["earlier"]), odds, record["changed"])


class Course:
    """`chances` has each network's probability at the steps where any but the usual one has some."""

    def __init__(
        self, model: Model, readings: Readings, search: Search, causal: bool, before: float = -np.inf
    ) -> None:
        self.model, self.readings, self.contradicting = model, readings, search.contradicting
        states = search.filtered() if causal else search.smoothed()
        has_means = (readings.sensors.mean_over > np.timedelta64(0)).any()
        self.reported = search.reported if has_means else set()  # a mean does not hold across those either
        self.hours = np.diff(hours_of(readings.time), prepend=before)
        self.chances = {step: _by_network(each) for step, each in states.items()}
        self._taken = {step: _taken(each) for step, each in self.chances.items()}
        if not causal:
            self._doubt_edges(max((series.span for series in readings.series), default=1))

    def _doubt_edges(self, span: int) -> None:
        """A mean that a change falls in can pass for either network. Only an outage has a step in the flows to time it."""
        for (_, before), (steps, after) in itertools.pairwise(list(self.runs())):
            if any(change.kind != "outage" for change in before ^ after):
                for step in range(max(steps.start + 1 - span, 0), steps.start + span - 1):
                    either = dict.fromkeys((before, after), assumed.MISTIMED_PROBABILITY)
                    chances = self.chances.get(step, {NORMAL: 1.0})
                    self.chances[step] = chances | {
                        state: max(least, chances.get(state, 0)) for state, least in either.items()
                    }

    def taken(self, step: int) -> State:
        return self._taken.get(step, NORMAL)

    def runs(self) -> Iterator[tuple[slice, State]]:
        """The stretches of steps that have one network."""
        near = {step + offset for step in self._taken for offset in (0, 1)}
        edges = {step for step in near if self.taken(step) != self.taken(step - 1)}
        for first, stop in itertools.pairwise(sorted(edges | self.reported | {0, len(self.readings)})):
            yield slice(first, stop), self.taken(first)

    def between_changes(self, steps: slice) -> Readings:
        """A run's readings, without the means that a change may lie in."""
        readings = self.readings
        if steps.stop - steps.start == len(readings):
            return readings
        kept = []
        for series in readings.series:
            margin = series.span // 2 + series.span - 1
            first = steps.start + margin if steps.start else 0
            stop = steps.stop - margin if steps.stop < len(readings) else steps.stop
            inner = series.within(first, stop)
            if len(inner.values):
                kept.append(replace(inner, start=inner.start + first - steps.start))
        return Readings(readings.time[steps], readings.sensors, tuple(kept))

    def without_events(self) -> Readings:
        """The readings of the usual network alone."""
        runs = [steps for steps, state in self.runs() if state]
        if not runs:
            return self.readings
        kept = []
        for series in self.readings.series:
            values, last = series.values.copy(), series.last_steps
            for steps in runs:
                values[
                    (last >= steps.start - series.span // 2)
                    & (last - series.span < steps.stop - 1 + series.span // 2)
                ] = np.nan
            kept.append(replace(series, values=values))
        return replace(self.readings, series=tuple(kept))


def smoothed_course(model: Model, readings: Readings) -> Course:
    clocks, search, earlier = Clocks(readings), Search(model), Earlier()
    size = max(chunk_steps(model.changes.feeder) // clocks.span, 256)
    for first in range(0, clocks.rows, size):
        rows = np.arange(first, min(first + size, clocks.rows))
        tables = partial(clocks.tables, rows, levels=1)
        evidence = Evidence(model, readings[clocks.steps_of(rows)], tables, earlier, causal=False)
        search.advance(evidence)
        earlier = evidence.last
    return Course(model, readings, search, causal=False)


def causal_course(model: Model, readings: Readings, memory: Memory) -> tuple[Course, Memory]:
    """For arrived readings. The course has them without the means that a change has fallen in."""

    def tables() -> list[Table]:
        steps, means = causal_tables(readings, model.problems.prior.source.process.step_hours)
        return [steps, *(_with_last_snapshots(each, readings) for each in means)]

    search, evidence = (
        Search(model, memory.odds),
        Evidence(model, readings, tables, memory.earlier, causal=True),
    )
    search.advance(evidence)
    course = Course(model, readings, search, True, memory.earlier.hours)

    changed = np.full(len(readings), memory.changed)
    state = _taken(_by_network({state: np.exp(odds) for state, odds in memory.odds.items()}))
    for steps, taken in course.runs():
        if taken != state or steps.start in course.reported:
            changed[steps.start :], state = evidence.time[steps.start], taken
    intervals = readings.sensors.mean_over / np.timedelta64(1, "h")
    spoilt = (evidence.time - changed + 1e-6)[:, None] < intervals * (
        intervals > 1.01 * course.hours[:, None]
    )
    if spoilt.any():
        course.readings = Readings.of_snapshots(
            readings.time, np.where(spoilt, np.nan, readings.values), readings.sensors
        )
    return course, Memory(evidence.last, search.odds, changed[-1])


def _with_last_snapshots(means: Table, readings: Readings) -> Table:
    """Mean voltages say little without the flows, for whose means the last step's values stand."""
    last = np.where(readings.sensors.mean_over > np.timedelta64(0), np.nan, readings.values[means.last_step])
    mismatch = Mismatch(0.0, means.hours, 1.0 * ~np.isnan(last))
    return replace(means, values=np.fmax(means.values, last), mismatches=[mismatch])


def _by_network(states: dict[State, float]) -> dict[State, float]:
    chances: dict[State, float] = defaultdict(float)
    for state, probability in states.items():
        chances[physical(state)] += probability
    return chances


def _taken(chances: dict[State, float]) -> State:
    """The usual network if it is likelier than not, and otherwise the likeliest of the others."""
    if chances.get(NORMAL, 0) >= 0.5:
        return NORMAL
    return max((state for state in chances if state), key=chances.__getitem__)
