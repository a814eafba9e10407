"""What a watcher tells of its work."""

import re
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from pydsse.errors import PydsseWarning

_REMEMBERED = 200


@dataclass(frozen=True)
class Notice:
    """`kind` is started, taken, estimated, waiting, skipped, note or error. `file` is relative to the folder."""

    kind: str
    text: str
    file: str | None = None


Notify = Callable[[Notice], None]


def warn(notice: Notice) -> None:
    if notice.kind in ("skipped", "note", "error"):
        # warnings.warn would remember every message for ever.
        warnings.warn_explicit(notice.text, PydsseWarning, __file__, 1, __name__)


class Notes:
    """Tells each kind of note once, since the same export brings it again with every file."""

    def __init__(self, notify: Notify) -> None:
        self._notify = notify
        self._told: deque[str] = deque(maxlen=_REMEMBERED)

    def tell(self, notes: list[str]) -> None:
        for note in notes:
            if (gist := re.sub(r"\d[\d,.:]*", "", note)) not in self._told:
                self._told.append(gist)
                self._notify(Notice("note", note))
