"""Everything that pydsse raises or warns of on purpose."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any


class PydsseError(Exception):
    """The base of all pydsse errors."""


class InputError(PydsseError, ValueError):
    """An argument or a file cannot be used. The message names the cause."""


class OperandTypeError(InputError, TypeError):
    """An operator was given the wrong kind of value."""


class FeederError(InputError):
    """An OpenDSS model cannot be read, or cannot do what was asked of it."""


class ConvergenceError(PydsseError):
    """Some snapshots have no solution. The others are kept.

    `failed` indexes the flattened batch. `voltages` is the whole result, NaN at those snapshots.
    """

    def __init__(self, failed: Sequence[int], voltages: Any) -> None:
        super().__init__(failed, voltages)
        self.failed = list(failed)
        self.voltages = voltages

    def __str__(self) -> str:
        return f"the power flow did not converge for snapshot {some_of(self.failed)}"


class TrainingError(PydsseError):
    """Training could not go on."""


class PydsseWarning(UserWarning):
    """Something about the input that the user should know, though the work goes on."""


def some_of(items: Iterable[object], most: int = 5) -> str:
    names = [str(item) for item in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def nearest(name: str, known: Iterable[str]) -> str:
    """A clause for a message about an unknown name."""
    matches = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f"; the nearest is {matches[0]}" if matches else ""
