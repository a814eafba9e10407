"""A feeder whose elements' series impedances are scaled, and the gradient of its power flow by those factors."""

import numpy as np

from pydsse.errors import InputError, some_of
from pydsse.grid import changes
from pydsse.grid.feeder import Feeder
from pydsse.grid.matrices import GROUND
from pydsse.physics.solver import Solver, as_numbers

_STEPS_AT_ONCE = 64  # each takes a number for every entry of every element


class Scaled:
    """`elements` are distinct indices, and `factors` real or complex. Raises InputError for one that is 0 or not finite."""

    def __init__(self, feeder: Feeder, elements: np.ndarray, factors: object) -> None:
        self.elements = elements
        self.factors = np.array(as_numbers("impedance", factors))
        if self.factors.shape != elements.shape:
            raise InputError(
                f"impedance must hold one factor for each of {len(elements)} elements, not the shape {self.factors.shape}"
            )
        if (is_void := (self.factors == 0) | ~np.isfinite(self.factors)).any():
            names = some_of(feeder.elements.names[k] for k in elements[is_void])
            raise InputError(f"an impedance's factor must be finite and not 0, unlike that of {names}")
        pairs = zip(elements.tolist(), self.factors.tolist(), strict=True)
        changed = [feeder.elements[k].with_impedance(factor) for k, factor in pairs if factor != 1]
        self.feeder = changes.with_elements(feeder, changed) if changed else feeder
        self.solver = Solver.of(self.feeder)

    def gradient(
        self, multipliers: np.ndarray, voltages: np.ndarray, states: np.ndarray | None
    ) -> np.ndarray:
        """By the factors, in torch's convention, summed over the (steps, nodes) of the adjoint's multipliers.

        A change of Y injects −δY·V, and so moves the loss by −Re(multipliersᵀ·δY·V).
        """
        scores = np.zeros(len(self.elements), complex)
        control_of = {each.element: k for k, each in enumerate(self.feeder.controlled)}
        is_moving = np.isin(self.elements, [] if states is None else list(control_of))
        usable = np.flatnonzero(~is_moving & self.feeder.elements.enabled[self.elements])
        scores[usable] = _scores(self.feeder, self.elements[usable].tolist(), multipliers, voltages)
        for k in np.flatnonzero(is_moving):
            assert states is not None
            control = control_of[self.elements[k]]
            for value in np.unique(states[:, control]).tolist():
                rows = states[:, control] == value
                scores[k] += self._score_at(control, value, multipliers[rows], voltages[rows])
        gradient = (-scores / self.factors).conj()
        return gradient if np.iscomplexobj(self.factors) else gradient.real

    def _score_at(self, control: int, value: float, multipliers: np.ndarray, voltages: np.ndarray) -> complex:
        moved = self.feeder.controlled[control]
        element = self.feeder.elements[moved.element]
        status = int(np.clip(value, 0, element.steps))
        element = element.with_tap(moved.winding, value) if moved.winding else element.with_status(status)
        nodes = element.nodes.ravel()
        left, right = (np.where(nodes == GROUND, 0, each[:, nodes]) for each in (multipliers, voltages))
        return np.einsum("si,ij,sj", left, element.by_impedance(), right)


def _scores(feeder: Feeder, elements: list[int], multipliers: np.ndarray, voltages: np.ndarray) -> np.ndarray:
    derivatives = changes.by_impedance(feeder, elements)
    scores = np.zeros(len(elements), complex)
    for first in range(0, len(voltages), _STEPS_AT_ONCE):
        rows = slice(first, first + _STEPS_AT_ONCE)
        scores += derivatives.scores(multipliers[rows], voltages[rows]).sum(axis=0)
    return scores
