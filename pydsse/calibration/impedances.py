"""The series impedances of lines and transformers, as functions of a few parameters each.

An element's series admittance is  U·z⁻¹·Uᵀ,  where the real U takes its conductors' volts to those across its branches.
With parameters θ, ξ and a:  z = e^θ · (R + j·e^ξ·X + Σ aₖ·patternₖ).  Arrays hold all elements' branches end to end.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from pydsse.calibration.patches import Tree
from pydsse.grid.elements import Elements
from pydsse.grid.feeder import Feeder
from pydsse.grid.matrices import starts

ASYMMETRIC_LINES = 12  # those with the largest drops. On the rest no meter could show it
_NEGLIGIBLE_DROP = 1e-6  # per unit


@dataclass(frozen=True)
class _Alike:
    """Elements of one shape, which are worked on together."""

    wire: np.ndarray
    incidence: np.ndarray  # (wires, conductors, branches)
    z: np.ndarray  # (wires, branches, branches) ohms
    conductor: np.ndarray  # (wires, conductors), of Elements.node
    entry: np.ndarray  # (wires, conductors, conductors), of Elements.primitive
    branch: np.ndarray  # (wires, branches)
    cell: np.ndarray  # (wires, branches, branches), of the flat z


class Impedances:
    """The parameters are each wire's θ, then each wire's ξ, and then the a of the asymmetric lines.

    A wire is a closed line or transformer, other than a switch or a regulator.
    """

    def __init__(self, feeder: Feeder, tree: Tree) -> None:
        elements = feeder.elements
        wanted = tree.is_link & np.isin(elements.kind, ("line", "transformer")) & ~elements.is_switch
        wanted[[*feeder.control_table.element, *(each.element for each in elements.when_closed)]] = False
        self.element = np.flatnonzero(wanted)
        parts = [_series(elements, k) for k in self.element.tolist()]
        ranks = np.array([len(y) for _, y in parts], int)
        first_branch, first_cell, first_entry = starts(ranks), starts(ranks**2), starts(elements.size**2)
        shapes = defaultdict(list)
        for wire, (incidence, _) in enumerate(parts):
            shapes[incidence.shape].append(wire)
        self._groups = []
        for (size, rank), listed in shapes.items():
            wires = np.array(listed)
            element = self.element[wires, None]
            self._groups.append(
                _Alike(
                    wire=wires,
                    incidence=np.array([parts[k][0] for k in listed]),
                    z=np.linalg.inv([parts[k][1] for k in listed]),
                    conductor=elements.first_conductor[element] + np.arange(size),
                    entry=(first_entry[element] + np.arange(size**2)).reshape(-1, size, size),
                    branch=first_branch[wires, None] + np.arange(rank),
                    cell=(first_cell[wires, None] + np.arange(rank**2)).reshape(-1, rank, rank),
                )
            )
        self._wire = np.repeat(np.arange(len(ranks)), ranks**2)  # of each cell
        within = np.arange(len(self._wire)) - first_cell[self._wire]
        self._row, self._column = first_branch[self._wire] + np.divmod(within, ranks[self._wire])
        self._z = np.zeros(len(self._wire), complex)
        for group in self._groups:
            self._z[group.cell] = group.z
        self._first_cell, self._ranks, self._elements = first_cell, ranks, elements

        self.drop = self._drops(feeder)
        self.matters = self.drop > _NEGLIGIBLE_DROP
        cables = np.flatnonzero((elements.kind[self.element] == "line") & (ranks >= 3) & self.matters)
        self.asymmetric = cables[np.argsort(-self.drop[cables])[:ASYMMETRIC_LINES]]
        self._patterns, pattern_wire = self._asymmetries()
        self.wire = np.concatenate([np.arange(len(ranks)), np.arange(len(ranks)), pattern_wire])
        self.part = np.repeat(
            ["scale", "reactance", "asymmetry"], [len(ranks), len(ranks), len(pattern_wire)]
        )

    def _drops(self, feeder: Feeder) -> np.ndarray:
        """Across each wire in the base case, per unit."""
        drop = np.zeros(len(self.element))
        volts, bases = np.append(feeder.voltages, 0), np.append(feeder.base_volts, 0)
        for group in self._groups:
            nodes = feeder.elements.node[group.conductor]
            across = np.einsum("wcb,wc->wb", group.incidence, volts[nodes])
            size = np.abs(group.incidence * bases[nodes][..., None]).max(axis=1)
            drop[group.wire] = (np.abs(across) / np.maximum(size, 1e-9)).max(axis=1)
        return drop

    def _asymmetries(self) -> tuple[scipy.sparse.csc_matrix, np.ndarray]:
        """(cells, patterns), and each one's wire: each conductor's resistance, each pair's reactance, and the return path."""
        columns, wires = [scipy.sparse.csc_matrix((len(self._z), 0), dtype=complex)], []
        for wire in self.asymmetric.tolist():
            rank, cells = self._ranks[wire], np.flatnonzero(self._wire == wire)
            unit = np.eye(rank)
            patterns = [np.diag(row) for row in unit] + [np.ones((rank, rank)), np.full((rank, rank), 1j)]
            for first, second in zip(*np.triu_indices(rank, 1), strict=True):
                pair = np.outer(unit[first], unit[second])
                patterns.append(1j * (pair + pair.T))
            own = np.diag(self._z[cells].reshape(rank, rank)).mean()
            column = np.zeros((len(self._z), len(patterns)), complex)
            flat = np.reshape(patterns, (len(patterns), -1)).T
            column[cells] = own.real * flat.real + 1j * own.imag * flat.imag
            columns.append(scipy.sparse.csc_matrix(column))
            wires += [wire] * len(patterns)
        return scipy.sparse.hstack(columns, format="csc"), np.array(wires, int)

    def _cells(self, values: np.ndarray) -> np.ndarray:
        scale, reactance, asymmetry = np.split(values, [len(self.element), 2 * len(self.element)])
        plain = self._z.real + 1j * self._z.imag * np.exp(reactance[self._wire])
        return np.exp(scale[self._wire]) * (plain + self._patterns @ asymmetry)

    def matrices(self, values: np.ndarray, wires: np.ndarray) -> list[np.ndarray]:
        """The z of some wires. A line's is its impedance matrix."""
        cells, first = self._cells(values), self._first_cell
        return [cells[first[k] : first[k + 1]].reshape(self._ranks[k], -1) for k in wires]

    def _tapped(self, group: _Alike, taps: np.ndarray) -> np.ndarray:
        first_winding = self._elements.conductors[1][group.conductor] == 0
        return group.incidence / np.where(first_winding, taps[self.element[group.wire], None], 1)[..., None]

    def primitives(self, values: np.ndarray, taps: np.ndarray) -> np.ndarray:
        """Elements.primitive. `taps` multiplies the tap of each element's first winding."""
        primitive, cells = self._elements.primitive.copy(), self._cells(values)
        for group in self._groups:
            after, before = self._tapped(group, taps), group.incidence
            primitive[group.entry] += after @ np.linalg.solve(cells[group.cell], after.transpose(0, 2, 1))
            primitive[group.entry] -= before @ np.linalg.solve(group.z, before.transpose(0, 2, 1))
        return primitive

    def linearised(
        self, values: np.ndarray, taps: np.ndarray, feeder: Feeder
    ) -> tuple[np.ndarray, scipy.sparse.csr_matrix, scipy.sparse.csr_matrix]:
        """A parameter puts a voltage in series with each of its wire's branches.

        For each such term: its parameter, the amperes that one volt of it injects at the nodes, and the row that takes
        the nodes' volts to its volts for a unit of the parameter.
        """
        cells, nodes = self._cells(values), len(feeder.nodes)
        currents = scipy.sparse.csr_matrix((int(self._ranks.sum()), nodes + 1), dtype=complex)
        for group in self._groups:
            block = np.linalg.solve(cells[group.cell], self._tapped(group, taps).transpose(0, 2, 1))
            node = feeder.elements.node[group.conductor] % (nodes + 1)
            rows, columns = np.broadcast_arrays(group.branch[:, :, None], node[:, None, :])
            currents += scipy.sparse.csr_matrix(
                (block.ravel(), (rows.ravel(), columns.ravel())), currents.shape
            )

        count, each = len(self.element), np.arange(len(cells))
        scale, reactance = np.exp(values[self._wire]), np.exp(values[count + self._wire])
        patterns = self._patterns.tocoo()
        cell = np.concatenate([each, each, patterns.row])
        parameter = np.concatenate([self._wire, count + self._wire, 2 * count + patterns.col])
        change = np.concatenate(
            [cells, 1j * self._z.imag * scale * reactance, patterns.data * scale[patterns.row]]
        )
        pairs, term = np.unique(parameter * currents.shape[0] + self._row[cell], return_inverse=True)
        owner, branch = np.divmod(pairs, max(currents.shape[0], 1))
        by_current = scipy.sparse.csr_matrix(
            (change, (term, self._column[cell])), (len(pairs), currents.shape[0])
        )
        return owner, currents[branch], by_current @ currents


def _series(elements: Elements, index: int) -> tuple[np.ndarray, np.ndarray]:
    """U and z⁻¹."""
    element = elements[index]
    series, width = -element.by_impedance(), element.nodes.shape[1]
    if element.kind == "line":
        return np.vstack([np.eye(width), -np.eye(width)]), series[:width, :width]
    rank = element.phases * (len(element.windings) - 1)
    incidence = np.linalg.svd(np.hstack([series.real, series.imag]), full_matrices=False)[0][:, :rank]
    return incidence, incidence.T @ series @ incidence
