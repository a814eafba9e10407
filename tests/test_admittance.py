"""Building an Admittance from SciPy's formats, and refusing what would read out of bounds."""

import numpy as np
import pytest
import scipy.sparse
import torch

import pydsse

DENSE = np.array([[2, 0, -1], [0, 0, 0], [-3, 0, 4]])


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
@pytest.mark.parametrize("family", [scipy.sparse.coo_matrix, scipy.sparse.coo_array])
def test_any_sparse_format(family, layout):
    y = pydsse.Admittance(family(DENSE).asformat(layout))
    assert (y.rows.tolist(), y.columns.tolist(), y.values.tolist()) == (
        [0, 0, 2, 2],
        [0, 2, 0, 2],
        [2, -1, -3, 4],
    )


def test_repeated_entries_add_up_and_the_matrix_is_copied():
    matrix = scipy.sparse.csr_matrix(([1j, 2, 3], [1, 0, 1], [0, 3, 3]), shape=(2, 2))
    y = pydsse.Admittance(matrix)
    assert matrix.indices.tolist() == [1, 0, 1]
    matrix.data[:], matrix.indices[:] = 0, 99
    v = torch.tensor([1, 10], dtype=torch.complex128)
    assert pydsse.current_residual(y, v, 0 * v).tolist() == [32 + 10j, 0]


@pytest.mark.parametrize("value", [-1, 7, 2**30])
@pytest.mark.parametrize(
    ("layout", "array"),
    [
        ("csr", "indices"),
        ("csr", "indptr"),
        ("csc", "indices"),
        ("bsr", "indices"),
        ("coo", "row"),
        ("coo", "col"),
    ],
)
def test_malformed_indices(layout, array, value):
    matrix = scipy.sparse.coo_matrix(DENSE).asformat(layout)
    getattr(matrix, array)[1] = value
    with pytest.raises(pydsse.InputError, match="malformed"):
        pydsse.Admittance(matrix)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (DENSE, "SciPy sparse matrix"),
        (scipy.sparse.csr_matrix(DENSE[:2]), "square"),
        (scipy.sparse.csr_matrix(DENSE * np.nan), "NaN"),
    ],
)
def test_wrong_matrices(matrix, message):
    with pytest.raises(pydsse.InputError, match=message):
        pydsse.Admittance(matrix)
