"""Elements as OpenDSS commands. Their data are worked back from their admittances, so no script is needed."""

import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np

from pydsse.grid.element import Element
from pydsse.grid.feeder import Feeder
from pydsse.grid.matrices import GROUND


def quoted(name: str) -> str:
    """So that OpenDSS reads a user's name as one word."""
    if re.fullmatch(r"[\w.+-]+", name):
        return name
    first, last = next(pair for pair in ('""', "''", "()", "[]", "{}") if pair[1] not in name)
    return f"{first}{name}{last}"


def figures(values: Iterable[float], digits: int = 13) -> str:
    return " ".join(f"{value + 0.0:.{digits}g}" for value in values)


def sequences(matrix: np.ndarray) -> tuple[complex, complex]:
    """The positive- and zero-sequence values from which OpenDSS makes a balanced matrix of any size."""
    own, mutual = matrix[0, 0], matrix[0, 1:2].sum()
    return own - mutual, own + 2 * mutual


class Writer:
    """Of one feeder's elements."""

    def __init__(self, feeder: Feeder) -> None:
        self._radians_a_second = 2 * np.pi * feeder.frequency
        self.nodes = [*feeder.nodes, *(f"{node.bus}.{node.phase}" for node in feeder.absent_nodes)]
        self._base_volts = [*feeder.base_volts, *(node.base_volts for node in feeder.absent_nodes)]

    def bus(self, nodes: Iterable[int], beside: int = 0) -> str:
        """A terminal, as in 671.1.2.0. One that is all grounded lies at the bus of the node `beside`."""
        wired = [self.nodes[node].rpartition(".") if node != GROUND else ("", ".", "0") for node in nodes]
        name = max(bus for bus, _, _ in wired) or self.nodes[beside].rpartition(".")[0]
        return quoted(".".join([name, *(number for _, _, number in wired)]))

    def commands(self, element: Element) -> list[str]:
        """As an element of its own class. None if it has no such form; some that it gives do not match either."""
        of_kind = {
            "line": self._line,
            "reactor": self._reactor,
            "transformer": self._transformer,
            "capacitor": self._capacitor,
        }
        if not element.name.startswith(f"{element.kind}.") or element.kind not in of_kind:
            return []
        steps = element.primitive[None] if element.when_closed is None else element.when_closed
        try:
            properties = of_kind[element.kind](element, steps)
        except np.linalg.LinAlgError:
            return []
        name = quoted(element.name)
        opened = [
            f"open {name} {terminal} {conductor}" for terminal, conductor in np.argwhere(~element.closed) + 1
        ]
        if not element.primitive.any() and not element.enabled:
            return [f"new {name} {properties} enabled=no"]
        return [f"new {name} {properties}", *opened]

    def as_branches(self, name: str, nodes: np.ndarray, admittance: np.ndarray) -> Iterator[str]:
        """Any symmetric admittance among distinct nodes, as one-phase reactors between them and to the ground."""
        yield f"! {name}, as the branches that have its admittance"
        pairs = itertools.combinations(range(len(nodes)), 2)
        branches = [(nodes[i], nodes[j], -admittance[i, j]) for i, j in pairs]
        branches += [(node, GROUND, row.sum()) for node, row in zip(nodes, admittance, strict=True)]
        for k, (first, second, siemens) in enumerate((each for each in branches if each[2]), 1):
            ends = f"bus1={self.bus([first])} bus2={self.bus([second], first)}"
            ohms = complex(1 / siemens)
            own = quoted(f"reactor.{name.replace('.', '_')}_{k}")
            yield f"new {own} phases=1 {ends} r={ohms.real!r} x={ohms.imag!r}"

    def _ends(self, element: Element) -> str:
        beside = element.nodes.max()
        return " ".join(f"bus{k}={self.bus(nodes, beside)}" for k, nodes in enumerate(element.nodes, 1))

    def _line(self, element: Element, steps: np.ndarray) -> str:
        width, km = element.nodes.shape[1], element.km or 1e-3
        series = -steps[0, :width, width:]
        ohms = np.linalg.inv(series) / km
        nanofarads = 2e9 * (steps[0, :width, :width] - series).imag / self._radians_a_second / km
        data = f"rmatrix={_triangle(ohms.real)} xmatrix={_triangle(ohms.imag)} cmatrix={_triangle(nanofarads, 9)}"
        switch = ""
        if element.is_switch and np.allclose(
            ohms, np.roll(ohms, 1, (0, 1))
        ):  # OpenDSS gives a switch no matrices
            (z1, z0), (c1, c0) = sequences(ohms), sequences(nanofarads)
            values = {
                "r1": z1.real,
                "x1": z1.imag,
                "r0": z0.real,
                "x0": z0.imag,
                "c1": c1.real,
                "c0": c0.real,
            }
            switch, data = " switch=yes", " ".join(f"{name}={value:.13g}" for name, value in values.items())
        length = f"units=km length={km:.13g}"
        return (
            f"phases={width} {self._ends(element)}{switch} {length} {data} normamps={element.rated_amps:.13g}"
        )

    def _reactor(self, element: Element, steps: np.ndarray) -> str:
        width = element.nodes.shape[1]
        ohms = np.linalg.inv(steps[0, :width, :width])
        return f"phases={width} {self._ends(element)} rmatrix={_triangle(ohms.real)} xmatrix={_triangle(ohms.imag)}"

    def _capacitor(self, element: Element, steps: np.ndarray) -> str:
        phases = element.phases
        is_delta = steps.shape[1] > 1 and len(element.nodes) == 1 and bool(steps[-1, 0, 1])
        kv = self._base_volts[element.nodes.max()] / 1000 * (3**0.5 if phases > 1 or is_delta else 1)
        siemens = np.diff((-steps[:, 0, 1] if is_delta else steps[:, 0, 0]).imag, prepend=0)
        kvar = 1000 * siemens * kv**2 * (phases if is_delta or phases == 1 else phases / 3)
        # A bank that is opened at its terminal keeps its steps.
        closed = element.status or int(not element.closed.all())
        states = " ".join("01"[step < closed] for step in range(len(steps)))
        return (
            f"phases={phases} {self._ends(element)}{' conn=delta' * is_delta} kv={kv:.13g} "
            f"numsteps={len(steps)} kvar=[{figures(kvar)}] states=[{states}]"
        )

    def _transformer(self, element: Element, steps: np.ndarray) -> str:
        windings, phases, (count, width) = element.windings, element.phases, element.nodes.shape
        blocks = steps[0].reshape(count, width, count, width)
        is_delta = np.array([each.delta and phases > 1 for each in windings])
        rated = (
            1000 * np.array([each.kv for each in windings]) / np.where(is_delta | (phases == 1), 1, 3**0.5)
        )
        volts, va = rated * [each.tap for each in windings], 1000 * windings[0].kva / phases

        # Per unit, between the windings of one phase. Two deltas meet at the first conductor with two phases each.
        is_ring = is_delta & (phases > 2)
        mutual = blocks[:, 0, :, 0] * np.outer(volts, volts) / va / (1 + np.outer(is_ring, is_ring))
        mutual -= np.diag(mutual.sum(axis=1))
        against_first = np.pad(np.linalg.inv(mutual[1:, 1:]), (1, 0))
        own = against_first.diagonal()
        percent = 100 * (own[:, None] + own - 2 * against_first)  # of each pair's short circuit
        pairs = np.triu_indices(count, 1)
        in_pair = np.eye(count)[pairs[0]] + np.eye(count)[pairs[1]]
        resistance = np.linalg.lstsq(in_pair, percent[pairs].real)[0]
        core = 100 * windings[1].magnetising * rated[1] ** 2 / va

        # OpenDSS ties each winding to the ground by millionths of its rating, and may earth a neutral.
        to_ground = np.einsum("titj->ti", blocks)
        weakest = np.argmax(va / rated**2 / np.abs(np.einsum("titi->ti", blocks)[:, 0]))
        ppm = -2e6 * to_ground[weakest, 0].imag * rated[weakest] ** 2 / va / (1 + is_ring[weakest])
        parts = [f"phases={phases} windings={count} ppm_antifloat={round(ppm, 4) + 0.0:g}"]
        for k, winding in enumerate(windings):
            parts.append(
                f"wdg={k + 1} bus={self.bus(element.nodes[k], element.nodes.max())} conn={'delta' if winding.delta else 'wye'} "
                f"kv={winding.kv:.13g} kva={winding.kva:.13g} %r={resistance[k]:.13g} tap={winding.tap:.13g}"
            )
            if (
                not winding.delta
                and abs(earth := to_ground[k, -1] - phases * to_ground[k, 0]) > 1e-4 * va / rated[k] ** 2
            ):
                parts.append(f"rneut={(1 / earth).real:.13g} xneut={(1 / earth).imag:.13g}")
        parts.append(f"xscarray=[{figures(percent[pairs].imag)}]")
        parts.append(f"%noloadloss={core.real + 0.0:.13g} %imag={-core.imag + 0.0:.13g}")
        if phases == 3 and is_delta[0] != is_delta[1]:
            delta = int(is_delta[1])
            backwards = bool(blocks[1 - delta, 0, delta, 2])
            delta_is_high = delta == int(windings[0].kv < windings[1].kv)
            parts.append(f"leadlag={'lag' if backwards == delta_is_high else 'lead'}")
        return " ".join(parts)


def _triangle(matrix: np.ndarray, digits: int = 13) -> str:
    return f"[{' | '.join(figures(row[: k + 1], digits) for k, row in enumerate(matrix.tolist()))}]"
