"""Decides what becomes of each file: it is taken, waited for or skipped."""

import gc
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from pydsse.errors import PydsseError, some_of
from pydsse.estimator.tracking import KEPT_STEPS
from pydsse.live import backlog
from pydsse.live.estimation import Estimation, Update
from pydsse.live.inbox import Arrival, Inbox
from pydsse.live.ledger import Ledger
from pydsse.live.notices import Notes, Notice, Notify
from pydsse.live.publishing import Publisher
from pydsse.live.reading import Contents, known_stem, noting, read
from pydsse.outputs.summary_text import counted, when
from pydsse.outputs.tally import LISTED
from pydsse.storage.staging import NO_ROOM


class Watcher:
    def __init__(
        self, inbox: Inbox, ledger: Ledger, estimation: Estimation, publisher: Publisher, notify: Notify
    ) -> None:
        self._inbox = inbox
        self._ledger = ledger
        self._estimation = estimation
        self._publisher = publisher
        self._notify = notify
        self._notes = Notes(notify)
        self._held_since: float | None = None

    def work(self) -> bool:
        """Takes the earliest batch of the files that are ready, and returns whether there was one.

        If it raises OSError, it can be called again.
        """
        self._catch_up()
        ready = self._inbox.ready()
        at_hand = self._survey([each for each in ready if not len(each.stamps)])
        readable = [each for each in ready if len(each.stamps)]
        has_batch = bool(readable) and not self._holds_back(readable)
        if has_batch:
            earliest = min(each.stamps[0] for each in readable)
            batch = [at_hand.get(each.name) or self._read(each) for each in backlog.first_batch(readable)]
            self._take([each for each in batch if each and self._is_timely(each, earliest)])
            self._catch_up()
            if self._estimation.save_if_due():
                self._ledger.forget(self._inbox.is_gone)
        self._estimation.report()
        self._publisher.summarise(self._files())
        if has_batch:
            gc.collect()  # Python counts objects, and would let cycles of a few large arrays pile up
        return has_batch

    def _catch_up(self) -> None:
        with noting() as notes:
            self._estimation.catch_up()
        self._notes.tell(notes)

    def _survey(self, arrivals: Sequence[Arrival]) -> dict[str, Contents]:
        """Reads files for their stamps, and returns the contents of as many as make a batch."""
        kept: dict[str, Contents] = {}
        size = 0
        for contents in filter(None, map(self._read, arrivals)):
            size += contents.arrival.size
            if size <= backlog.BATCH_BYTES or not kept:
                kept[contents.arrival.name] = contents
        return kept

    def _holds_back(self, readable: Sequence[Arrival]) -> bool:
        """A long backlog waits a while for files that are still being written, or it would leave them too far behind."""
        is_long = len(np.unique(np.concatenate([each.stamps for each in readable]))) > KEPT_STEPS
        if not is_long or all(each.is_finished for each in self._inbox.arrivals.values()):
            self._held_since = None
            return False
        self._held_since = self._held_since or time.monotonic()
        return time.monotonic() - self._held_since < self._inbox.patience

    def _read(self, arrival: Arrival) -> Contents | None:
        """None if that has settled what becomes of the file, for now."""
        namer = self._estimation.namer
        if namer.ignores(known_stem(arrival.path, namer)):
            self._done([Contents(arrival, is_finished=True)])
            return None
        try:
            contents = read(arrival, namer, self._inbox.is_overdue(arrival))
        except OSError as error:
            if error.errno in NO_ROOM:
                raise OSError(
                    f"a temporary copy of {arrival.path} cannot be written: {error.strerror}"
                ) from None
            if not self._inbox.is_gone(arrival.name):  # it may pass, as on a network share
                arrival.changed = time.monotonic()
                self._wait_for(arrival, f"it cannot be read: {error.strerror or error}")
            return None
        except Exception as error:
            contents = Contents(arrival, problem=_reason(error), is_finished=True)
        if contents.problem:
            self._refuse(contents, contents.problem)
            return None
        names = self._ledger.names_with(contents.digest)
        if any(name == arrival.name or self._inbox.is_gone(name) for name in names):
            contents.is_finished = True  # it was only touched, moved or renamed
            self._done([contents])
            return None
        arrival.stamps = backlog.stamps_of(contents.blocks)
        arrival.size = backlog.bytes_of(contents.blocks)
        arrival.is_finished = contents.is_finished
        return contents

    def _is_timely(self, contents: Contents, earliest: int) -> bool:
        try:
            note = self._estimation.check_times(contents.blocks, contents.arrival.stamps, earliest)
        except PydsseError as error:
            self._refuse(contents, str(error))
            return False
        contents.notes += [f"{contents.arrival.path}: {note}"] if note else []
        return True

    def _take(self, batch: Sequence[Contents]) -> None:
        """Files that fail together are tried in halves, until the one at fault is found."""
        if not batch:
            return
        self._catch_up()
        in_order = sorted(batch, key=lambda each: (each.arrival.modified, each.arrival.name))
        try:
            with noting() as notes:
                update = self._estimation.take([each.blocks for each in in_order])
        except OSError:
            raise
        except Exception as error:
            if len(batch) == 1:
                self._refuse(batch[0], _reason(error))
            else:
                self._take(batch[: len(batch) // 2])
                self._take(batch[len(batch) // 2 :])
            return
        self._done(batch)
        with noting() as unused:
            namer = self._estimation.namer
            namer.require_names_used([known_stem(each.arrival.path, namer) for each in batch])
        self._notes.tell([note for each in batch for note in each.notes] + notes + unused)
        for each in batch:
            if each.is_finished:
                self._notify(Notice("taken", f"took {each.arrival.path}", each.arrival.name))
            else:
                self._wait_for(each.arrival, "its last line has no end, and may be cut short")
        self._tell_of(update, batch)

    def _tell_of(self, update: Update, batch: Sequence[Contents]) -> None:
        if update.news.replaced:
            names = some_of(each.arrival.path for each in batch)
            text = f"{counted(update.news.replaced, 'earlier reading')} had other values than in {names}, and gave way"
            if update.start and update.start.tz is None:
                text += "; if that is because the clocks went back, give --timezone"
            self._notify(Notice("note", text))
        if update.start and update.end:
            text = f"estimated {counted(update.steps, 'step')} from {when(str(update.start))} to {when(str(update.end))}"
            self._notify(
                Notice("estimated", text + (f", revising {update.revised:,}" if update.revised else ""))
            )

    def _done(self, batch: Sequence[Contents], problem: str | None = None) -> None:
        """With those that are finished, until they change."""
        finished = [each for each in batch if each.is_finished]
        self._ledger.enter(
            [
                (each.arrival.name, each.arrival.version, None if problem else each.digest, problem)
                for each in finished
            ]
        )
        for each in finished:
            self._inbox.remove(each.arrival)

    def _refuse(self, contents: Contents, problem: str) -> None:
        arrival = contents.arrival
        problem = " ".join(problem.split()).encode(errors="backslashreplace").decode()
        if contents.is_finished:
            self._done([contents], problem)
            self._notify(Notice("skipped", f"skipped {arrival.path}: {problem}", arrival.name))
        else:
            self._wait_for(arrival, problem)

    def _wait_for(self, arrival: Arrival, reason: str) -> None:
        arrival.wait(reason)
        if arrival.waits == 1:
            self._notify(Notice("waiting", f"waiting for {arrival.path}: {reason}", arrival.name))

    def _files(self) -> dict[str, Any]:
        count, skipped = self._ledger.skipped(LISTED)
        waiting = {name: each.wanting for name, each in self._inbox.arrivals.items() if each.wanting}
        return {
            "files_skipped": count,
            "skipped": [{"file": name, "reason": reason} for name, reason in skipped.items()],
            "waiting": [{"file": name, "reason": reason} for name, reason in waiting.items()][:LISTED],
        }


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, PydsseError) else f"{type(error).__name__}: {error}"
