"""Splits series by how fast they vary, so that their parts can be taken as independent.

A meter's gain lasts, an unmetered customer's habits are slow, and rounding is white. So each band has variances of its
own. The split is a cosine transform within blocks of intervals, which also keeps evidence in its place in time.
"""

import itertools

import numpy as np
import scipy.fft

BLOCK = 16
_EDGES = (0, 1, 4, BLOCK)  # of the cosines in each band, after the first band, which is the whole mean
COUNT = len(_EDGES)
_COSINES = scipy.fft.dct(np.eye(BLOCK), axis=0, norm="ortho")


def split(series: np.ndarray) -> np.ndarray:
    """(rows, intervals) to (rows, 1 + intervals): the mean, and then each cosine's weight in every block."""
    rows, intervals = series.shape
    parts = np.empty((rows, 1 + intervals))
    parts[:, 0] = series.mean(axis=1)
    blocks = intervals // BLOCK
    weights = (series.reshape(-1, BLOCK) @ _COSINES.T).reshape(rows, blocks, BLOCK)
    weights[:, :, 0] -= parts[:, :1] * BLOCK**0.5
    for k in range(BLOCK):
        parts[:, 1 + k * blocks : 1 + (k + 1) * blocks] = weights[:, :, k]
    return parts


def joined(parts: np.ndarray) -> np.ndarray:
    """The series that `split` made these of."""
    rows, intervals = len(parts), parts.shape[1] - 1
    weights = parts[:, 1:].reshape(rows, BLOCK, intervals // BLOCK).transpose(0, 2, 1)
    return parts[:, :1] + (weights @ _COSINES).reshape(rows, intervals)


def block_means(series: np.ndarray) -> np.ndarray:
    """Each block's mean, at every interval of it."""
    return series.reshape(len(series), series.shape[1] // BLOCK, BLOCK).mean(axis=2).repeat(BLOCK, axis=1)


def slices(intervals: int) -> list[slice]:
    """Each band's columns."""
    edges = [0, *(1 + edge * intervals // BLOCK for edge in _EDGES)]
    return [slice(*pair) for pair in itertools.pairwise(edges)]


def last_slower_than(period: float) -> int:
    """The last band with no shorter period than so many intervals, but at least that of the blocks' means."""
    return 1 + sum(2 * BLOCK / (edge - 1) >= period for edge in _EDGES[2:])


def sizes(intervals: int) -> np.ndarray:
    return np.array([band.stop - band.start for band in slices(intervals)])


def mean_squares(parts: np.ndarray) -> np.ndarray:
    """(rows, bands)."""
    intervals = parts.shape[1] - 1
    return np.add.reduceat(parts**2, [band.start for band in slices(intervals)], axis=1) / sizes(intervals)
