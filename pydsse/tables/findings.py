"""Gathers what is wrong with users' tables, and what was left out of them, so that each is told once."""

import shlex
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable

from pydsse.errors import InputError, PydsseWarning, some_of

MOST_LISTED = 1000  # places that are gathered for one problem of one column
_MOST_PROBLEMS = 12
_MOST_PLACES = 10


class Findings:
    def __init__(self, allows_remarks: bool = True) -> None:
        self.allows_remarks = allows_remarks  # lines of text among a table's rows, such as a footer
        self._problems: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)

    def refuse(self, problem: str, places: Iterable[str] = (), advice: str = "") -> None:
        """`places` say where it occurs. Those of one problem are listed together."""
        self._problems[problem, advice] += places

    def count(self, what: str, name: str, number: int = 1, advice: str = "") -> None:
        """For a note that gives the total of `what`, and the commonest names."""
        if number:
            self._counts[what, advice][name] += int(number)

    @property
    def is_refused(self) -> bool:
        return bool(self._problems)

    def raise_problems(self) -> None:
        sentences = [
            _sentence(problem, some_of(places, _MOST_PLACES), advice)
            for (problem, advice), places in self._problems.items()
        ]
        if len(sentences) > _MOST_PROBLEMS:
            sentences[_MOST_PROBLEMS:] = [f"There are {len(sentences) - _MOST_PROBLEMS:,} more problems"]
        if sentences:
            raise InputError(".\n".join(sentences))

    def give_notes(self) -> None:
        for (what, advice), counts in self._counts.items():
            names = (name if count == 1 else f"{name} ({count:,})" for name, count in counts.most_common())
            note(_sentence(f"{what} ({counts.total():,})", some_of(names), advice))


def note(message: str) -> None:
    warnings.warn(message, PydsseWarning, stacklevel=2)


def option(flag: str, name: str, value: str) -> str:
    """As it can be pasted into a shell."""
    return f"{flag} {shlex.quote(f'{name}={value}')}"


def _sentence(subject: str, places: str, advice: str) -> str:
    return subject + (f": {places}" if places else "") + (f"; {advice}" if advice else "")
