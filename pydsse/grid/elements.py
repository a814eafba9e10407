"""All the elements of a network, packed into arrays so that they load and compile at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pydsse.errors import InputError, nearest
from pydsse.grid.element import Element, Winding
from pydsse.grid.matrices import Entries, ReadOnly, starts

# The fields of an Element that are one value each, and those of a Winding.
_COLUMNS = {
    "phases": np.int64,
    "status": np.int64,
    "enabled": bool,
    "is_switch": bool,
    "rated_amps": np.float64,
    "rated_kva": np.float64,
    "km": np.float64,
}
_WINDING_TYPES = dict.fromkeys(Winding._fields, np.float64) | {"delta": bool, "magnetising": np.complex128}


@dataclass(frozen=True, eq=False, repr=False)
class Windings(ReadOnly):
    """A row for each winding of each transformer, in order. The columns are those of Winding."""

    element: np.ndarray
    kv: np.ndarray
    kva: np.ndarray
    delta: np.ndarray
    tap: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray
    step: np.ndarray
    magnetising: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class ClosedPrimitives(ReadOnly):
    """Element.when_closed, for an element that has one."""

    element: int
    steps: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Elements(ReadOnly):
    """Arrays by element, which Element describes. `elements[name]` and `elements[index]` give one whole."""

    names: tuple[str, ...]
    kind: np.ndarray
    phases: np.ndarray
    status: np.ndarray
    enabled: np.ndarray
    is_switch: np.ndarray
    rated_amps: np.ndarray
    rated_kva: np.ndarray
    km: np.ndarray
    terminals: np.ndarray
    width: np.ndarray  # conductors a terminal
    node: np.ndarray  # by conductor, element after element
    closed: np.ndarray  # by conductor
    primitive: np.ndarray  # the matrices row by row, element after element
    when_closed: tuple[ClosedPrimitives, ...]
    windings: Windings

    @classmethod
    def of(cls, elements: Sequence[Element]) -> "Elements":
        def joined(name: str, dtype: type) -> np.ndarray:
            return np.concatenate([np.zeros(0, dtype), *(getattr(each, name).ravel() for each in elements)])

        def column(items: Sequence[object], name: str, dtype: type) -> np.ndarray:
            return np.array([getattr(each, name) for each in items], dtype)

        windings = [winding for each in elements for winding in each.windings]
        wound = np.array([k for k, each in enumerate(elements) for _ in each.windings], np.int64)
        return cls(
            names=tuple(each.name for each in elements),
            kind=column(elements, "kind", str),
            terminals=np.array([each.nodes.shape[0] for each in elements], np.int64),
            width=np.array([each.nodes.shape[1] for each in elements], np.int64),
            node=joined("nodes", np.int64),
            closed=joined("closed", bool),
            primitive=joined("primitive", np.complex128),
            when_closed=tuple(
                ClosedPrimitives(k, each.when_closed)
                for k, each in enumerate(elements)
                if each.when_closed is not None
            ),
            windings=Windings(
                wound, **{name: column(windings, name, dtype) for name, dtype in _WINDING_TYPES.items()}
            ),
            **{name: column(elements, name, dtype) for name, dtype in _COLUMNS.items()},
        )

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Element]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._index

    def __getitem__(self, which: int | str) -> Element:
        k = self.index(which)
        conductors, entries, windings = self._runs(k)
        shape, size = (self.terminals[k], self.width[k]), self.size[k]
        columns = (getattr(self.windings, name)[windings].tolist() for name in Winding._fields)
        return Element(
            name=self.names[k],
            kind=self.kind.item(k),
            nodes=self.node[conductors].reshape(shape),
            primitive=self.primitive[entries].reshape(size, size),
            closed=self.closed[conductors].reshape(shape),
            when_closed=self._when_closed.get(k),
            windings=tuple(map(Winding, *columns)),
            **{name: getattr(self, name).item(k) for name in _COLUMNS},
        )

    def index(self, which: int | str) -> int:
        """The index of an element, given its name in any case. Raises InputError if there is none."""
        if not isinstance(which, str):
            return range(len(self))[which]
        if which not in self:
            raise InputError(f"the feeder has no element {which}{nearest(which.lower(), self.names)}")
        return self._index[which.lower()]

    def replaced(self, changed: Sequence[Element]) -> "Elements":
        """With these in the places of their namesakes, whose terminals and conductors they must match."""
        arrays = {name: getattr(self, name).copy() for name in (*_COLUMNS, "node", "closed", "primitive")}
        windings = {name: getattr(self.windings, name).copy() for name in Winding._fields}
        when_closed: dict[int, np.ndarray | None] = dict(self._when_closed)
        for element in changed:
            k = self.index(element.name)
            conductors, entries, wound = self._runs(k)
            for name in _COLUMNS:
                arrays[name][k] = getattr(element, name)
            arrays["node"][conductors] = element.nodes.ravel()
            arrays["closed"][conductors] = element.closed.ravel()
            arrays["primitive"][entries] = element.primitive.ravel()
            for name, column in windings.items():
                column[wound] = [getattr(winding, name) for winding in element.windings]
            when_closed[k] = element.when_closed
        return replace(
            self,
            **arrays,
            windings=replace(self.windings, **windings),
            when_closed=tuple(
                ClosedPrimitives(k, each) for k, each in when_closed.items() if each is not None
            ),
        )

    def entries(self, rows: np.ndarray | None = None, columns: np.ndarray | None = None) -> Entries:
        """Every primitive's entries. `rows` and `columns` place each conductor, by default at its node."""
        rows = self.node if rows is None else rows
        columns = self.node if columns is None else columns
        return Entries.of_packed(self.size, self.size, rows, columns, self.primitive)

    @cached_property
    def size(self) -> np.ndarray:
        """Each element's conductors, over all its terminals."""
        return self.terminals * self.width

    @cached_property
    def first_conductor(self) -> np.ndarray:
        """Where each element's run of `node` and `closed` starts, and then where the last one ends."""
        return starts(self.size)

    @cached_property
    def conductors(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """By conductor: its element, its terminal and its place in that terminal, all from 0."""
        element = np.repeat(np.arange(len(self)), self.size)
        terminal, place = np.divmod(
            np.arange(len(element)) - self.first_conductor[element], self.width[element]
        )
        return element, terminal, place

    def _runs(self, k: int) -> list[slice]:
        """An element's conductors, entries and windings."""
        return [slice(first[k], first[k + 1]) for first in self._starts]

    @cached_property
    def _starts(self) -> list[list[int]]:
        wound = np.bincount(self.windings.element, minlength=len(self))
        return [starts(sizes).tolist() for sizes in (self.size, self.size**2, wound)]

    @cached_property
    def _index(self) -> dict[str, int]:
        return {name: k for k, name in enumerate(self.names)}

    @cached_property
    def _when_closed(self) -> dict[int, np.ndarray]:
        return {each.element: each.steps for each in self.when_closed}
