"""From the rows of new files to the tables and the report.

The tables are written before the rows are saved, and writing a step again replaces it. So whatever breaks off is
simply done again, in this process or the next.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pydsse.errors import InputError
from pydsse.grid.feeder import Feeder
from pydsse.live import units
from pydsse.live.follower import Follower
from pydsse.live.publishing import Publisher
from pydsse.live.repeated_hour import in_their_hour
from pydsse.live.state import State
from pydsse.metering.readings import Readings
from pydsse.models.rows import News, microseconds
from pydsse.tables.blocks import Block
from pydsse.tables.names.naming import Namer
from pydsse.tables.timing.zones import as_index

# A new row can change what the rows before it mean, as when it catches up on a gap.
LOOK_BACK = pd.Timedelta(days=1)
SAVING_STEPS = 256  # estimated between two saves of the filter, and so at most again after a kill
_CLOCK_ERROR = pd.Timedelta(days=1)  # more than any time zone


@dataclass(frozen=True)
class Update:
    news: News
    steps: int = 0  # that were estimated
    revised: int = 0  # of those, how many are not later than all earlier estimates
    start: pd.Timestamp | None = None
    end: pd.Timestamp | None = None


class Estimation:
    def __init__(
        self, state: State, publisher: Publisher, namer_for: Callable[[Feeder], Namer], window: pd.Timedelta
    ) -> None:
        self._state = state
        self._publisher = publisher
        self._namer_for = namer_for
        self._window = window
        self._follower = Follower(state.filter(), window)
        self._rows = state.rows()
        self._readings: Readings | None = None  # those of the estimates
        self._is_behind = bool(self._rows.blocks)  # the filter or the tables may not be those of the rows
        self._is_reported = True

    @property
    def namer(self) -> Namer:
        return self._namer_for(self._follower.filter.feeder)

    def check_times(self, blocks: Sequence[Block], stamps: np.ndarray, earliest: int) -> str:
        """Returns a note on the rows that are too old. Raises InputError if all are, or if any is far ahead.

        `earliest` is the first stamp of all the files at hand.
        """
        first, last = as_index(stamps[[0, -1]], blocks[0].zone)
        present, horizon = self._follower.present, self._follower.horizon
        tomorrow = microseconds(pd.Timestamp.now("UTC") + _CLOCK_ERROR)
        # A simulation may run in any year, but a feed from the past does not leap into the future.
        if (earliest if present is None else microseconds(present)) <= tomorrow < stamps[-1]:
            raise InputError(f"it has a reading at {last}, which is in the future")
        if horizon is None or stamps[0] > microseconds(horizon):
            return ""
        if stamps[-1] <= microseconds(horizon):
            raise InputError(f"its readings end at {last}, and only the steps after {horizon} can be revised")
        return f"the readings from {first} to {horizon} are too old to revise any estimate"

    def take(self, files: Sequence[Sequence[Block]]) -> Update:
        """Once it has caught up. If it raises, the rows are as they were, and `catch_up` puts the tables right."""
        is_local = self.namer.layout.timezone
        blocks = in_their_hour(files, self._rows) if is_local else [block for each in files for block in each]
        news = self._rows.news_in(blocks)
        if news.start is None:
            return Update(news)
        rows = self._rows.added(blocks)
        units.check_files(files, self._rows if self._rows.blocks else rows, self.namer)
        update = Update(news)
        if (readings := rows.readings(self.namer)) is not None:
            units.check_new_channels(readings, self._follower.filter.marks[-1].sensors, self.namer)
            since = as_index(np.array([news.start]), readings.time.tz)[0] - LOOK_BACK
            update = self._estimate(readings, since, update)
        self._state.save_rows(rows)
        self._rows = rows
        self._is_behind = False
        return update

    def catch_up(self) -> None:
        """After a start, or a `take` that broke off."""
        if self._is_behind:
            if (readings := self._rows.readings(self.namer)) is None:
                self._follower = Follower(self._state.filter(), self._window)
                self._readings = None
            else:
                self._estimate(readings, None, Update(News()))
            self._is_behind = False

    def report(self) -> None:
        if not self._is_reported and self._readings is not None and self._follower.recent:
            self._publisher.list_events()
            self._publisher.report(self._follower.filter.kind, *self._follower.recent_of(self._readings))
        self._is_reported = True

    def save_if_due(self) -> bool:
        """The filter. The rows that it can no longer go back to are then dropped."""
        follower = self._follower
        if follower.unsaved_steps < SAVING_STEPS:
            return False
        self._state.save_filter(follower.filter)
        follower.unsaved_steps = 0
        if follower.horizon is not None:  # a few earlier rows say what the first mean
            self._rows = self._rows.after(follower.horizon - (follower.present - follower.horizon) / 8)
        return True

    def _estimate(self, readings: Readings, since: pd.Timestamp | None, update: Update) -> Update:
        if self._readings is not None and readings.sensors.equals(self._readings.sensors):
            readings = replace(readings, sensors=self._readings.sensors)  # each step would keep its own copy
        present = self._follower.present
        self._is_behind = True
        self._is_reported = False
        for revision in self._follower.follow(readings, since):
            self._publisher.revise(revision)
            if revision.estimate:
                time = revision.estimate.time
                revised = update.revised + (0 if present is None else int((time <= present).sum()))
                update = Update(
                    update.news, update.steps + len(time), revised, update.start or time[0], time[-1]
                )
        self._readings = readings
        return update
