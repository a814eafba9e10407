"""Y for the torch operators: a checked pattern, and values that can be learned."""

import copy
import itertools
import weakref
from typing import Any, ClassVar

import numpy as np
import scipy.sparse
import torch

from pydsse.errors import InputError, OperandTypeError
from pydsse.grid.feeder import Feeder
from pydsse.grid.matrices import SwitchedMatrix
from pydsse.physics.native import extension, sparse_table


class Pattern:
    """Indices that the extension has checked and keeps.

    Registered operators take a pattern's `handle` and not its indices, so no call can bring unchecked ones.
    """

    _handles = itertools.count()
    _alive: ClassVar["weakref.WeakValueDictionary[int, Pattern]"] = weakref.WeakValueDictionary()

    def __init__(self, matrix: SwitchedMatrix, base_state: np.ndarray) -> None:
        self.matrix = matrix
        self.base_state = base_state
        self.native = extension.Matrix(sparse_table(matrix, base_state))
        self.nodes = matrix.shape[0]
        self.entries = len(matrix.value)
        self.controls = len(base_state)
        self.handle = next(self._handles)
        self._alive[self.handle] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Pattern, (self.matrix, self.base_state)

    @classmethod
    def find(cls, handle: int) -> "Pattern":
        try:
            return cls._alive[handle]
        except KeyError:
            raise InputError("the Admittance of this call no longer exists; keep a reference to it") from None


class Admittance:
    """The nodal admittance matrix Y, for `current_residual` and `current_loss`.

    Parameters
    ----------
    matrix : Feeder or SciPy sparse matrix
        Square, in siemens; it is copied. Only a feeder's Y can follow `state=`.

    Attributes
    ----------
    values : complex tensor
        The entries at `rows` and `columns`, in sorted CSR order. Set `values.requires_grad` to learn
        them, or compute them and call `with_values`.

    Raises
    ------
    InputError
        If the matrix is not sparse, not square or malformed, or holds a NaN or an infinity.
    """

    def __init__(self, matrix: Any) -> None:
        if isinstance(matrix, Feeder):
            self.pattern = Pattern(matrix.network, matrix.state)
        else:
            self.pattern = Pattern(_entries_of(matrix), np.zeros(0))
        self.values = torch.tensor(self.pattern.matrix.value, dtype=torch.complex128)

    def __repr__(self) -> str:
        return f"<Admittance: {self.pattern.nodes:,} nodes, {self.pattern.entries:,} entries>"

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.matrix.shape

    @property
    def rows(self) -> np.ndarray:
        return self.pattern.matrix.row

    @property
    def columns(self) -> np.ndarray:
        return self.pattern.matrix.column

    def with_values(self, values: torch.Tensor) -> "Admittance":
        """The same pattern with other values. Gradients flow back to them."""
        other = copy.copy(self)
        other.values = values
        return other

    def to(self, *args: Any, **kwargs: Any) -> "Admittance":
        """As Tensor.to. The operators convert the values on every call otherwise."""
        return self.with_values(self.values.to(*args, **kwargs))


def _entries_of(matrix: Any) -> SwitchedMatrix:
    if not scipy.sparse.issparse(matrix):
        raise OperandTypeError(
            f"Admittance takes a SciPy sparse matrix or a feeder, not {type(matrix).__name__}"
        )
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise InputError(f"an admittance matrix must be square, not {matrix.shape}")
    try:  # SciPy's own conversions trust the indices
        matrix = matrix.copy()
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)
        entries = scipy.sparse.coo_matrix(matrix.tocoo(), dtype=np.complex128, copy=True)
        entries.sum_duplicates()
    except ValueError as error:
        raise InputError(f"the sparse matrix is malformed: {error}") from None
    if not np.isfinite(entries.data).all():
        raise InputError("the admittance matrix holds a NaN or an infinity")
    return SwitchedMatrix(entries.shape, entries.row, entries.col, entries.data)
