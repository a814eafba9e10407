"""Where each customer's meter sits, and which transformer serves it."""

from dataclasses import dataclass

import numpy as np

from pydsse.grid.devices import Branches
from pydsse.grid.elements import Elements
from pydsse.grid.matrices import ReadOnly


@dataclass(frozen=True, eq=False, repr=False)
class ServicePoints(ReadOnly):
    """Arrays in the order of Feeder.devices."""

    ends: np.ndarray  # (devices, 2) nodes between which its meter reads the voltage; len(nodes) is the ground
    rated_volts: np.ndarray  # between those
    phases: np.ndarray
    transformer: np.ndarray  # the element that steps down to it, the largest of a bank; −1 above 1 kV
    transformer_kva: np.ndarray  # of all the units that feed its phases; NaN where there is none


def metered_ends(branches: Branches, device: int, ground: int) -> tuple[int, int]:
    """A customer's meter reads between a one-phase device's terminals, or else its first phase to neutral or ground."""
    first, last = np.searchsorted(branches.device, [device, device + 1])
    ends = branches.ends[first:last].tolist()
    node, other = ends[0]
    if len(ends) > 1 and other != ends[1][1]:  # a delta
        return node, ground
    return (other, node) if node == ground else (node, other)


def find_service_points(
    elements: Elements, branches: Branches, phase: np.ndarray, device_count: int
) -> ServicePoints:
    from pydsse.grid.topology import service_transformers  # SciPy is slow to import

    devices = np.arange(device_count)
    ends = np.array([metered_ends(branches, k, len(phase)) for k in range(device_count)], np.int64).reshape(
        -1, 2
    )
    first = np.searchsorted(branches.device, devices)
    is_delta = (np.sort(ends) != np.sort(branches.ends[first])).any(axis=1)

    served = service_transformers(elements, branches, phase, device_count).tocoo()
    kva = elements.rated_kva[served.col]
    transformer, by_size = np.full(device_count, -1), np.argsort(kva)
    transformer[served.row[by_size]] = served.col[by_size]
    return ServicePoints(
        ends=ends,
        rated_volts=branches.base_volts[first] / np.where(is_delta, 3**0.5, 1),
        phases=np.bincount(branches.device, minlength=device_count),
        transformer=transformer,
        transformer_kva=np.where(transformer >= 0, np.bincount(served.row, kva, device_count), np.nan),
    )
