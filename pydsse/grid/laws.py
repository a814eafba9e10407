"""How OpenDSS's devices respond to voltage, as rows of the table that the kernels read.

A branch with set point P + jQ draws P·p(u) + jQ·q(u), where u = |v| / base. Edges at vlowpu, vminpu
and vmaxpu cut u into four regions, and p and q are quadratics in each. A row is `struct Law` of
csrc/kernels/args.h: three edges, [region][P or Q][1, u, u²], two exponents for the band, a cut-off.
"""

from collections.abc import Sequence

import numpy as np

Law = tuple[float, ...]
LAW_SIZE = 30
_ONE, _LINEAR, _SQUARE = np.eye(3)


def load_law(
    model: int, low: float, minimum: float, maximum: float, cvr: Sequence[float], zipv: Sequence[float]
) -> Law:
    """For a load of that model, with its vlowpu, vminpu, vmaxpu, CVR exponents and ZIPV."""

    def ramp(top: float) -> np.ndarray:
        """The current rises in a straight line, from `low` at u = low to `top` at u = minimum."""
        slope = (top - low) / (minimum - low) if minimum > low else 0.0
        return low * (1 - slope) * _LINEAR + slope * _SQUARE

    below, above = _SQUARE / minimum**2, _SQUARE / maximum**2
    impedance = np.array([_SQUARE] * 4)
    current = np.array([_SQUARE, ramp(1.0), _LINEAR, _SQUARE / maximum])
    power = np.array([_SQUARE, ramp(1 / minimum), _ONE, above])
    stepped = np.array([_SQUARE, below, _ONE, above])

    def in_band(regions: np.ndarray, polynomial: np.ndarray) -> np.ndarray:
        return np.array([*regions[:2], polynomial, regions[3]])

    exponents, cutoff = [0.0, 0.0], 0.0
    if model == 4:
        whole = [int(e) if e in (0, 1, 2) else 2 for e in cvr]  # these need no logarithm
        p, q = (in_band(power, np.eye(3)[k]) for k in whole)
        exponents = [e - k for e, k in zip(cvr, whole, strict=True)]
    elif model == 8:
        p, q = (z * impedance + i * current + s * power for z, i, s in (zipv[:3], zipv[3:6]))
        p[0] = q[0] = _SQUARE
        cutoff = zipv[6]
    else:
        p, q = {
            1: (power, power),
            2: (impedance, impedance),
            3: (power, in_band(power, _SQUARE)),
            5: (current, current),
            6: (stepped, in_band(impedance, _ONE)),
            7: (stepped, impedance),
        }[model]
    return _row((low, minimum, maximum), p, q, exponents, cutoff)


def source_law(model: int, minimum: float, maximum: float, limit_current: bool, one_phase_delta: bool) -> Law:
    """For generators, PV and storage. Models that are not listed get constant power."""
    if limit_current and one_phase_delta and model != 2:
        minimum *= 3**0.5
    outside = 1 / 3 if one_phase_delta else 1.0
    below, above, square = (outside * _SQUARE / edge**2 for edge in (minimum, maximum, 1.0))
    p = q = np.array([below, below, _ONE, above])
    if model == 2:
        p = q = np.array([square] * 4)
    elif model == 4:
        q = np.array([square, square, _ONE, square])
    elif model == 5:
        q = np.array([square] * 4)
    elif model == 7 or limit_current:
        p = np.array([_LINEAR / minimum, _LINEAR / minimum, _ONE, _ONE])
        q = p * np.array([[-1], [-1], [1], [1]]) if model == 7 else p
    return _row((0.0, minimum, maximum), p, q, [0.0, 0.0], 0.0)


def response(table: np.ndarray, u: np.ndarray) -> np.ndarray:
    """(2, branches): p(u) and q(u), given a law for each branch."""
    region = np.where(u <= table[:, 0], 0, 1 + (u > table[:, 1]) + (u > table[:, 1:3].max(axis=1)))
    polynomial = table[:, 3:-3].reshape(-1, 4, 2, 3)[np.arange(len(u)), region]
    shares = np.einsum("bpk,bk->pb", polynomial, u[:, None] ** np.arange(3))
    shares *= u ** np.where(region == 2, table[:, -3:-1].T, 0)
    return shares * np.where(
        (table[:, -1] > 0) & (region > 0), (1 + np.tanh(500 * (u - table[:, -1]))) / 2, 1
    )


def _row(
    edges: Sequence[float], p: np.ndarray, q: np.ndarray, exponents: Sequence[float], cutoff: float
) -> Law:
    return (*edges, *np.stack([p, q], axis=1).ravel().tolist(), *exponents, cutoff)


# For a device that has no law of its own. Far from its rating it is an impedance, so that a dead one draws nothing.
CONSTANT_POWER = source_law(1, 0.5, 1.5, limit_current=False, one_phase_delta=False)
