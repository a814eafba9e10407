"""The events of a run, which may span its chunks."""

from dataclasses import dataclass

import pandas as pd

from pydsse.estimator.events import events, incidents_table
from pydsse.estimator.interface import Estimate


@dataclass(frozen=True)
class Event:
    """A row of the events table, with times in microseconds since 1970."""

    start: int
    end: int
    kind: str
    element: str
    probability: float
    likeliest: str
    customers: int
    kwh_not_supplied: float


@dataclass
class EventLog:
    events: tuple[Event, ...] = ()
    is_inferred: bool = False  # a network infers none

    def add(self, estimate: Estimate) -> None:
        self.is_inferred |= estimate.incidents is not None
        if estimate.incidents is None or estimate.incidents.empty:
            return
        latest = {(each.kind, each.likeliest): each for each in self.events}.values()
        later = estimate.incidents.assign(time=pd.DatetimeIndex(estimate.incidents["time"]).values)
        joined = events(pd.concat([*map(_as_incidents, latest), later], ignore_index=True))
        joined = joined.assign(
            **{name: joined[name].dt.as_unit("us").astype("int64") for name in ("start", "end")}
        )
        found = {*self.events}.difference(latest) | {Event(**row) for row in joined.to_dict("records")}
        self.events = tuple(sorted(found, key=lambda each: (each.start, each.kind, each.likeliest)))


def _as_incidents(event: Event) -> pd.DataFrame:
    """A first and a last step, which join into the same event."""
    first = vars(event) | {"hours": 1.0, "kw": event.kwh_not_supplied}
    last = vars(event) | {"hours": (event.end - event.start) / 3.6e9, "kw": 0.0}
    return incidents_table(pd.to_datetime([event.start, event.end], unit="us"), [first, last])
