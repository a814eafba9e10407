"""Sparse matrices that follow the controls, and their assembly from dense blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import scipy.sparse

GROUND = -1  # as a node's index; it picks the 0 of np.append(voltages, 0)

_NO_INDICES = partial(np.zeros, 0, np.int64)
_NO_VALUES = partial(np.zeros, 0, np.complex128)


class ReadOnly:
    """Makes the arrays of a frozen dataclass immutable too."""

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False


@dataclass(frozen=True, eq=False, repr=False)
class SwitchedMatrix(ReadOnly):
    """A sparse matrix in siemens that follows the controls.

    M(state) = M(base) + Σ (w(state) − w(base)) · term, over the terms of each control.
    A term of order −1 or −2 has w = tap^order. One of order k ≥ 1 has w = 1 where status ≥ k, else 0.
    """

    shape: tuple[int, int]
    row: np.ndarray
    column: np.ndarray
    value: np.ndarray
    term_row: np.ndarray = field(default_factory=_NO_INDICES)
    term_column: np.ndarray = field(default_factory=_NO_INDICES)
    term_value: np.ndarray = field(default_factory=_NO_VALUES)
    term_control: np.ndarray = field(default_factory=_NO_INDICES)
    term_order: np.ndarray = field(default_factory=_NO_INDICES)

    def at_base(self) -> "scipy.sparse.csr_matrix":
        """The matrix with every control at its base state."""
        import scipy.sparse

        return scipy.sparse.csr_matrix((self.value, (self.row, self.column)), shape=self.shape)

    def above(self, other: "SwitchedMatrix") -> "SwitchedMatrix":
        """With the rows of another matrix after its own."""
        height = self.shape[0]
        lower = vars(other) | {"row": other.row + height, "term_row": other.term_row + height}
        arrays = {name: np.append(own, lower[name]) for name, own in vars(self).items() if name != "shape"}
        return SwitchedMatrix((height + other.shape[0], self.shape[1]), **arrays)

    def without_rows(self, rows: np.ndarray) -> "SwitchedMatrix":
        """With zeros in these."""
        entries, terms = ~np.isin(self.row, rows), ~np.isin(self.term_row, rows)
        arrays = {name: each for name, each in vars(self).items() if name != "shape"}
        kept = {name: each[terms if name.startswith("term_") else entries] for name, each in arrays.items()}
        return SwitchedMatrix(self.shape, **kept)

    def with_terms_of(self, other: "SwitchedMatrix", controls: int) -> "SwitchedMatrix":
        """With the terms of its first `controls` taken from another matrix, which has only those."""
        later = self.term_control >= controls
        return replace(
            self,
            term_row=np.append(other.term_row, self.term_row[later]),
            term_column=np.append(other.term_column, self.term_column[later]),
            term_value=np.append(other.term_value, self.term_value[later]),
            term_control=np.append(other.term_control, self.term_control[later]),
            term_order=np.append(other.term_order, self.term_order[later]),
        )


class Block(NamedTuple):
    """A dense part of a sparse matrix. A row or a column at GROUND is left out."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray


class Term(NamedTuple):
    """A block that a control weighs; see SwitchedMatrix."""

    control: int
    order: int
    block: Block


class Entries(NamedTuple):
    """The nonzero entries of some blocks, not summed. `owner` is the block that each came from."""

    owner: np.ndarray
    row: np.ndarray
    column: np.ndarray
    value: np.ndarray

    @classmethod
    def of(cls, blocks: Sequence[Block]) -> "Entries":
        return cls.of_packed(
            np.array([len(block.rows) for block in blocks], dtype=np.int64),
            np.array([len(block.columns) for block in blocks], dtype=np.int64),
            np.concatenate([_NO_INDICES(), *(block.rows for block in blocks)]),
            np.concatenate([_NO_INDICES(), *(block.columns for block in blocks)]),
            np.concatenate([_NO_VALUES(), *(block.values.ravel() for block in blocks)]),
        )

    @classmethod
    def of_packed(
        cls, height: np.ndarray, width: np.ndarray, rows: np.ndarray, columns: np.ndarray, values: np.ndarray
    ) -> "Entries":
        """From each block's shape, and the rows, columns and row-major values of all blocks end to end."""
        owner = np.repeat(np.arange(len(height)), height * width)
        i, j = np.divmod(np.arange(len(values)) - starts(height * width)[owner], width[owner])
        row = rows[starts(height)[owner] + i]
        column = columns[starts(width)[owner] + j]
        kept = (row != GROUND) & (column != GROUND) & (values != 0)
        return cls(owner[kept], row[kept], column[kept], values[kept])

    def summed(self, shape: tuple[int, int]) -> "scipy.sparse.csr_matrix":
        import scipy.sparse

        return scipy.sparse.csr_matrix((self.value, (self.row, self.column)), shape=shape)


def assemble(shape: tuple[int, int], base: Entries, terms: Sequence[Term] = ()) -> SwitchedMatrix:
    """Sums the entries of the base state, in the order of the rows, and lists those of the terms."""
    matrix = base.summed(shape).tocoo()
    moving = Entries.of([term.block for term in terms])
    return SwitchedMatrix(
        shape,
        matrix.row,
        matrix.col,
        matrix.data,
        term_row=moving.row,
        term_column=moving.column,
        term_value=moving.value,
        term_control=np.array([term.control for term in terms], dtype=np.int64)[moving.owner],
        term_order=np.array([term.order for term in terms], dtype=np.int64)[moving.owner],
    )


def starts(sizes: np.ndarray) -> np.ndarray:
    """Where each of some runs begins when they are laid end to end, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(sizes)])
