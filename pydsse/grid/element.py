"""One element of the network, and what its impedance, taps and status do to its primitive admittance."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

TRANSFORMERS = ("transformer", "autotrans")
_LEAK = 1e-12  # siemens that OpenDSS leaves at an open conductor, so that a node behind it has an equation


class Winding(NamedTuple):
    """A transformer's winding. `kv` is between phases, unless the transformer has only one."""

    kv: float
    kva: float
    delta: bool
    tap: float
    lowest: float
    highest: float
    step: float
    magnetising: complex = 0j  # siemens across each phase of it, at a tap of 1


@dataclass(frozen=True, eq=False, repr=False)
class Element:
    """A line, transformer, autotrans, capacitor, reactor or fault.

    Windings and terminals count from 1, as in a script. `primitive` takes the volts of the conductors,
    terminal by terminal, to the amperes that flow into them.
    """

    name: str
    kind: str
    phases: int
    nodes: np.ndarray  # (terminals, conductors); GROUND is the ground
    primitive: np.ndarray  # as the element stands: zero if it is disabled
    closed: np.ndarray  # (terminals, conductors)
    status: int = 1  # 0 if it is disabled or a terminal is open, else 1 or a capacitor's closed steps
    # (steps, n, n): the primitive at each status from 1 up, with no conductor open. None if that is `primitive`.
    when_closed: np.ndarray | None = None
    enabled: bool = True
    is_switch: bool = False
    rated_amps: float = 0.0
    rated_kva: float = np.nan  # of a transformer's first winding, or a capacitor's kvar
    km: float = 0.0
    windings: tuple[Winding, ...] = ()

    def __repr__(self) -> str:
        return f"<Element {self.name}: {self.phases} phases>"

    @property
    def steps(self) -> int:
        """The highest status."""
        return len(self._closed_steps)

    def winding_ends(self, winding: int) -> tuple[tuple[int, int], ...]:
        """The two nodes across each phase of a transformer's winding."""
        nodes, phases = self.nodes[winding - 1].tolist(), self.phases
        if not self.windings[winding - 1].delta or phases == 1:
            return tuple((nodes[k], nodes[phases + k * (self.kind == "autotrans")]) for k in range(phases))
        # A delta may be wound either way. The first phase of a wye beside it is coupled to the two ends of its own.
        terminals, width = self.nodes.shape
        blocks = self._closed_steps[0].reshape(terminals, width, terminals, width)
        wyes = [k for k, each in enumerate(self.windings) if not each.delta]
        step = -1 if wyes and blocks[wyes[0], 0, winding - 1, 2] else 1
        return tuple((nodes[k], nodes[(k + step) % 3]) for k in range(phases))

    def with_status(self, status: int) -> "Element":
        """Closed, or at 0 opened at its first terminal. A capacitor gets that many steps."""
        if status == self.status == 0:
            return self
        closed = np.ones_like(self.closed)
        if status == 0 and self.kind != "capacitor":
            closed = self.closed.copy()
            closed[0, : self.phases] = False
        changed = replace(self, closed=closed, status=status, enabled=self.enabled or status > 0)
        return changed._rebuilt(self._closed_steps)

    def with_open_conductor(self, terminal: int, conductor: int) -> "Element":
        """With one more conductor open, as behind a blown fuse."""
        closed = self.closed.copy()
        closed[terminal - 1, conductor - 1] = False
        conducts = closed[:, : self.phases].any(axis=1).all()
        return replace(self, closed=closed, status=self.status if conducts else 0)._rebuilt(
            self._closed_steps
        )

    def with_impedance(self, factor: complex) -> "Element":
        """With its series impedance times `factor`. Charging and magnetising currents stay."""
        steps = [step + (1 / factor - 1) * self._series_part(step) for step in self._closed_steps]
        return self._rebuilt(np.array(steps))

    def with_tap(self, winding: int, tap: float) -> "Element":
        """With a winding at this ratio, which may lie outside its tap changer's range."""
        before, whole = self.windings[winding - 1], self._closed_steps[0]
        linear, square = self._tap_terms(whole, winding)
        whole = whole + (1 / tap - 1 / before.tap) * linear + (1 / tap**2 - 1 / before.tap**2) * square
        windings = list(self.windings)
        windings[winding - 1] = before._replace(tap=tap)
        return replace(self, windings=tuple(windings))._rebuilt(whole[None])

    def tap_terms(self, winding: int) -> tuple[np.ndarray, np.ndarray]:
        """B and C in  primitive = A + B / tap + C / tap²."""
        return self._tap_terms(self.primitive, winding)

    def status_terms(self) -> np.ndarray:
        """(steps, n, n): what each step of the status adds to the primitive."""
        levels = [
            self.primitive if status == self.status else self.with_status(status).primitive
            for status in range(self.steps + 1)
        ]
        return np.diff(levels, axis=0)

    def by_impedance(self) -> np.ndarray:
        """The primitive's derivative by the `factor` of with_impedance, at 1."""
        if self._is_off:
            return np.zeros_like(self.primitive)
        whole = self._closed_steps[max(self.status, 1) - 1]
        if self.closed.all():
            return -self._series_part(whole)
        follow = _open_voltages(whole, self.closed.ravel())
        return -follow.T @ self._series_part(whole) @ follow

    def by_tap(self, winding: int) -> np.ndarray:
        """The primitive's derivative by a winding's tap."""
        linear, square = self.tap_terms(winding)
        tap = self.windings[winding - 1].tap
        return -linear / tap**2 - 2 * square / tap**3

    @property
    def _closed_steps(self) -> np.ndarray:
        return self.primitive[None] if self.when_closed is None else self.when_closed

    @property
    def _is_off(self) -> bool:
        return not self.enabled or (self.kind == "capacitor" and self.status == 0)

    def _rebuilt(self, closed_steps: np.ndarray) -> "Element":
        primitive, closed = closed_steps[max(self.status, 1) - 1], self.closed.ravel()
        if self._is_off:
            primitive = np.zeros_like(primitive)
        elif not closed.all():  # Kron's reduction
            primitive = closed[:, None] * (primitive @ _open_voltages(primitive, closed))
            primitive += np.diag(_LEAK * ~closed)
        return replace(self, primitive=primitive, when_closed=closed_steps)

    def _series_part(self, primitive: np.ndarray) -> np.ndarray:
        width = self.nodes.shape[1]
        if self.kind == "line":
            series = primitive.copy()
            series[:width, :width] = -primitive[:width, width:]
            series[width:, width:] = -primitive[width:, :width]
            return series
        if not self.windings:
            return primitive
        series = self._coupled_part(primitive)
        for k, winding in enumerate(self.windings):
            if winding.magnetising:
                own = series[k * width : (k + 1) * width, k * width : (k + 1) * width]
                across_a_phase = -own[0, 1 + np.abs(own[0, 1:]).argmax()]
                own *= 1 - winding.magnetising / winding.tap**2 / across_a_phase
        return series

    def _coupled_part(self, primitive: np.ndarray) -> np.ndarray:
        """Without the paths to ground: a voltage common to a winding's conductors drives a current only in those."""
        terminals, width = self.nodes.shape
        to_ground = np.einsum("titj->ti", primitive.reshape(terminals, width, terminals, width))
        return primitive - np.diag(to_ground.ravel())

    def _tap_terms(self, primitive: np.ndarray, winding: int) -> tuple[np.ndarray, np.ndarray]:
        coupled, tap = self._coupled_part(primitive), self.windings[winding - 1].tap
        tapped = np.arange(self.nodes.size) // self.nodes.shape[1] == winding - 1
        return tap * coupled * (tapped[:, None] ^ tapped), tap**2 * coupled * (tapped[:, None] & tapped)


def _open_voltages(primitive: np.ndarray, closed: np.ndarray) -> np.ndarray:
    """Takes the closed conductors' voltages to those of all conductors, with no current in the open ones."""
    follow = np.diag(closed).astype(np.complex128)
    rows = primitive[~closed]
    follow[~closed] = -np.linalg.lstsq(rows[:, ~closed], rows * closed, rcond=None)[0]
    return follow
