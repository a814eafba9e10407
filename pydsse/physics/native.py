"""The extension, and what every call to it needs."""

import sys
from typing import Any

import numpy as np

from pydsse.errors import InputError
from pydsse.grid.matrices import SwitchedMatrix
from pydsse.physics import _native  # type: ignore[attr-defined]

extension: Any = _native
Place = tuple[int, int, int]  # a CUDA device or −1, its stream, CPU threads


def threads() -> int:
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    return extension.default_threads()


def describe_build() -> str:
    return f"instruction set {extension.instruction_set()}, CUDA {'built' if extension.cuda_built else 'not built'}"


def on_cpu() -> Place:
    return -1, 0, threads()


def address(array: np.ndarray | None) -> int:
    return 0 if array is None else array.ctypes.data


def sparse_table(matrix: SwitchedMatrix, base_state: np.ndarray) -> Any:
    rows, columns = matrix.shape
    try:
        return extension.Sparse(
            rows=rows,
            columns=columns,
            row=matrix.row,
            column=matrix.column,
            value=matrix.value,
            term_row=matrix.term_row,
            term_column=matrix.term_column,
            term_value=matrix.term_value,
            term_control=matrix.term_control,
            term_order=matrix.term_order,
            base_state=base_state,
        )
    except (ValueError, IndexError) as error:
        raise InputError(f"the sparse matrix is malformed: {error}") from None


class Product:
    """A SwitchedMatrix that multiplies NumPy batches, each snapshot at its own state."""

    def __init__(self, matrix: SwitchedMatrix, base_state: np.ndarray) -> None:
        self._native = extension.Matrix(sparse_table(matrix, base_state))
        self._values = np.ascontiguousarray(matrix.value, np.complex128)
        self._shape = matrix.shape
        self._controls = len(base_state)

    def __call__(self, x: np.ndarray, state: np.ndarray) -> np.ndarray:
        """(steps, columns) and (steps, controls) to (steps, rows)."""
        x = np.ascontiguousarray(x, np.complex128).reshape(len(x), self._shape[1])
        state = np.ascontiguousarray(state, np.float64).reshape(len(x), self._controls)
        out = np.empty((len(x), self._shape[0]), np.complex128)
        self._native.product_double(
            on_cpu(), len(x), adjoint=False, values=self._values, x=x, offset=None, state=state, out=out
        )
        return out
