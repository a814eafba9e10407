"""What a watcher's output folder shows: the tables, the summary and the report."""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from pydsse.estimator.events import events
from pydsse.estimator.interface import Estimate
from pydsse.live.follower import Revision
from pydsse.live.parts import Parts
from pydsse.live.state import State
from pydsse.metering.readings import Readings
from pydsse.outputs.reports import estimates
from pydsse.outputs.reports.history import History
from pydsse.outputs.run import Run
from pydsse.outputs.summary import Summary
from pydsse.outputs.tables import TABLES, whole_table
from pydsse.outputs.voltage_limits import Limits

ALWAYS = ("voltages", "controls", "steps", "suspects")


class Publisher:
    def __init__(self, state: State, tables: Sequence[str], limits: Limits, standard: str | None) -> None:
        self._state = state
        self._limits = limits
        self._standard = standard
        begun = [table for table in TABLES if (state.out / table).is_dir()]  # these must not go stale
        self._parts = {
            table: Parts(state.out / table, state.replacing) for table in (*ALWAYS, *tables, *begun)
        }
        self._incidents = Parts(state.folder / "incidents", state.replacing)
        self._joined_writes: int | None = None  # of the incidents, when the events were last made of them
        self._of_estimates: Summary = {"steps": 0}
        self.summary: Summary = {}

    def revise(self, revision: Revision) -> None:
        for table, parts in self._parts.items():
            rows = revision.estimate and TABLES[table](revision.estimate).arrow()
            parts.put(revision.start, revision.end, rows)
        incidents = revision.estimate and pa.Table.from_pandas(
            revision.estimate.incidents, preserve_index=False
        )
        self._incidents.put(revision.start, revision.end, incidents)

    def list_events(self) -> None:
        """An event grows, and may be revised away, so their one table is written anew."""
        if self._joined_writes != self._incidents.writes:
            with self._state.replacing(self._state.out / "events.parquet") as partial:
                events(self._incidents.whole().to_pandas()).to_parquet(partial, index=False)
            self._joined_writes = self._incidents.writes

    def report(self, kind: str, readings: Readings, recent: Sequence[Estimate]) -> None:
        """The summary follows with the next `summarise`."""
        run = Run(readings, self._limits, self._standard)
        history = History(run)
        for estimate in recent:
            history.add(estimate, run.add(estimate))
        self._of_estimates = run.summary(kind)
        with self._state.replacing(self._state.out / "assets.parquet") as partial:
            whole_table(run.tally, "assets").to_parquet(partial, index=False)
        self._state.write_text(self._state.out / "report.html", estimates.page(history, self._of_estimates))

    def summarise(self, files: dict[str, Any]) -> None:
        summary = self._of_estimates | files
        if summary != self.summary:
            self._state.write_text(self._state.out / "summary.json", json.dumps(summary, indent=2) + "\n")
            self.summary = summary
