"""A feeder's power flow through the history, and its meters' sensitivities at the mean of that."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from pydsse.calibration import bands
from pydsse.errors import InputError
from pydsse.grid.feeder import Feeder
from pydsse.grid.laws import CONSTANT_POWER
from pydsse.grid.matrices import SwitchedMatrix
from pydsse.metering.channels import Channels
from pydsse.metering.measure import Snapshots, measure
from pydsse.physics.solver import Solver

_TOLERANCE = 1e-6
_NUDGE = 1e-2
_ORDERING: dict[str, Any] = {
    "permc_spec": "MMD_AT_PLUS_A",
    "diag_pivot_thresh": 0.01,
    "relax": 1,
    "panel_size": 1,
}


def at_constant_power(feeder: Feeder) -> Feeder:
    """A meter reads what its device draws, whatever the voltage."""
    branches = feeder.branches
    return replace(feeder, branches=replace(branches, law=0 * branches.law, laws=np.array([CONSTANT_POWER])))


def solved(channels: Channels, power: np.ndarray, source: np.ndarray, state: np.ndarray) -> Snapshots:
    """From (steps, devices), (steps,) and (steps, controls). A step with no solution has NaN voltages."""
    with_currents = bool((channels.of("p", "q") & (channels.place == "node")).any())
    found = Solver.of(channels.feeder).solve(power, source, state, _TOLERANCE, with_currents)
    currents = found.currents if with_currents else np.zeros((len(power), 0))
    return Snapshots(found.voltages, currents, power, power, state, source)


def scaled(channels: Channels, values: np.ndarray, size: np.ndarray) -> np.ndarray:
    """(channels, intervals): a voltage as its logarithm, and a flow or a current as a share of its usual size."""
    shares, is_voltage = values / size[:, None], channels.of("v")
    shares[is_voltage] = np.log(np.where(shares[is_voltage] > 1e-3, shares[is_voltage], np.nan))
    return shares


class Linearisation:
    """Readings are `scaled`. Node arrays end with a row for the ground.

    The shared unknowns are the source's magnitude, two patterns of its unbalance, the `controls`, and the devices'
    common factors.
    """

    def __init__(
        self,
        channels: Channels,
        size: np.ndarray,
        steps: Snapshots,
        controls: np.ndarray,
        factors: np.ndarray,
    ) -> None:
        self.channels, self.feeder, self.size, self.steps = channels, channels.feeder, size, steps
        feeder, good = channels.feeder, ~np.isnan(steps.voltages[:, 0])
        if 2 * good.sum() < len(good):
            raise InputError(
                f"{feeder.name} has no power flow solution at most intervals' metered loads; check their units, "
                "and the script's impedances"
            )
        self.modelled = scaled(channels, measure(channels, steps).T, size)
        self.voltages = np.zeros((len(feeder.nodes) + 1, len(good)), complex)
        self.voltages[:-1] = steps.voltages.T
        self.voltages[:-1, ~good] = steps.voltages[good][:1].T

        state = np.quantile(steps.state, 0.5, axis=0, method="nearest")
        power = steps.power[good].mean(axis=0)
        moved, amounts = self._nudged(power, steps.source.mean(), state, controls, factors)
        self.mean = np.append(moved.voltages[0], 0)
        # Into each terminal, and then out of the network at each node
        into, out = (_at(each, state, feeder.state) for each in (feeder.terminals.current, feeder.network))
        self._currents = scipy.sparse.vstack([into, -out], format="csr")
        self._readings = self._by_voltage()
        self._factorise(power, state)

        readings = scaled(channels, measure(channels, moved).T, size)
        by_shared = np.nan_to_num(readings[:, 1:] - readings[:, :1]).T / amounts[:, None]
        volts = np.nan_to_num(moved.voltages[1:] - moved.voltages[0]) / amounts[:, None]
        unbalance = self._responses(np.outer(feeder.sources.scaled.conj(), [1, 1j])).T
        self.by_shared = np.insert(by_shared, 1, (self._readings @ unbalance.T).real.T, axis=0)
        self._volts_by_shared = np.pad(np.insert(volts, 1, unbalance, axis=0), ((0, 0), (0, 1)))
        self.further = np.zeros((len(self.by_shared), len(good)))  # of the shared unknowns, for `levels`
        self._fast: dict[tuple[int, ...], np.ndarray] = {}

    def _nudged(
        self, power: np.ndarray, source: float, state: np.ndarray, controls: np.ndarray, factors: np.ndarray
    ) -> tuple[Snapshots, np.ndarray]:
        """The mean, and then that with the source, each control and each factor moved by some amount."""
        table, rows = self.feeder.control_table, 2 + len(controls) + len(factors)
        amounts = np.full(rows - 1, _NUDGE)
        is_bank = table.kind[controls] == "capacitor"
        amounts[1 : 1 + len(controls)][is_bank] = np.where(state[controls[is_bank]] > 0, -1, 1)
        powers, sources, states = np.tile(power, (rows, 1)), np.full(rows, source), np.tile(state, (rows, 1))
        sources[1] += amounts[0]
        states[2 + np.arange(len(controls)), controls] += amounts[1 : 1 + len(controls)]
        powers[2 + len(controls) :] += factors * amounts[1 + len(controls) :, None]
        return solved(self.channels, powers, sources, states), amounts

    def _by_voltage(self) -> scipy.sparse.csr_matrix:
        """C, in  δreading = Re(C · δV)."""
        channels, volts, count = self.channels, self.mean, len(self.mean)
        meters = np.flatnonzero(channels.of("v"))
        inverse = _reciprocal(volts[channels.index[meters]] - volts[channels.other[meters]])
        rows, columns = [meters, meters], [channels.index[meters], channels.other[meters]]
        values = [inverse, -inverse]
        by_current = scipy.sparse.lil_matrix((len(channels), self._currents.shape[0]), dtype=complex)
        amps = self._currents @ volts[:-1]
        for k in np.flatnonzero(~channels.of("v")).tolist():
            at = channels.terminal_rows(k)
            node = self.feeder.terminals.node[at]
            if channels.place[k] == "node":
                node = channels.index[k : k + 1]
                at = len(self.feeder.terminals.node) + node
            if channels.quantity[k] == "i":
                by_current[k, at] = np.exp(-1j * np.angle(amps[at])) / self.size[k]
                continue
            part = (1 if channels.quantity[k] == "p" else -1j) / 1000 / self.size[k]
            by_current[k, at] = np.conj(part * volts[node])
            rows.append(np.full(len(at), k))
            columns.append(node)
            values.append(part * amps[at].conj())
        places = np.concatenate(rows), np.concatenate(columns)
        direct = scipy.sparse.csr_matrix((np.concatenate(values), places), (len(channels), count))
        return direct[:, :-1] + by_current.tocsr() @ self._currents

    def _factorise(self, power: np.ndarray, state: np.ndarray) -> None:
        """Y·δV + D·conj(δV) = δI, in real form. D is how devices at constant power follow the voltage."""
        feeder, branches = self.feeder, self.feeder.branches
        admittance = _at(feeder.network, state, feeder.state) + feeder.sources.admittance.at_base()
        admittance += scipy.sparse.diags(1e-14 * np.abs(admittance.diagonal()) + 1e-12)  # for dead nodes
        ends = self.incidence(branches.ends)
        amps = (
            1000
            / np.bincount(branches.device)[branches.device]
            * _reciprocal(self.across(branches.ends)).conj()
        )
        following = -power[branches.device].conj() * amps * _reciprocal(self.across(branches.ends)).conj()
        devices = ends.T @ scipy.sparse.diags(following) @ ends
        plus, minus = admittance + devices, admittance - devices
        self._real = scipy.sparse.linalg.splu(
            scipy.sparse.bmat([[plus.real, -minus.imag], [plus.imag, minus.real]], format="csc"), **_ORDERING
        )
        self._complex = scipy.sparse.linalg.splu(admittance.tocsc(), **_ORDERING)
        shape = len(amps), len(feeder.devices)
        self._drawing = -ends.T @ scipy.sparse.csr_matrix(
            (amps, (np.arange(len(amps)), branches.device)), shape
        )

    def incidence(self, ports: np.ndarray) -> scipy.sparse.csr_matrix:
        """(ports, nodes), from each port's two nodes."""
        rows, count = np.repeat(np.arange(len(ports)), 2), len(self.mean)
        signs = np.tile([1.0, -1.0], len(ports))
        return scipy.sparse.csr_matrix((signs, (rows, ports.ravel())), (len(ports), count))[:, :-1]

    def across(self, ports: np.ndarray) -> np.ndarray:
        """The mean volts across (..., 2) nodes."""
        return self.mean[ports[..., 0]] - self.mean[ports[..., 1]]

    def levels(self, ports: np.ndarray) -> np.ndarray:
        """(ports, intervals): the logarithm of the volts across each."""
        volts = self.voltages[ports[:, 0]] - self.voltages[ports[:, 1]]
        return (
            0.5 * np.log(volts.real**2 + volts.imag**2 + 1e-12)
            + self.levels_by_shared(ports).T @ self.further
        )

    def levels_by_shared(self, ports: np.ndarray) -> np.ndarray:
        """(unknowns, ports)."""
        return (self._volts_by_shared[:, ports] @ [1, -1] * _reciprocal(self.across(ports))).real

    def fast_levels(self, ports: np.ndarray) -> np.ndarray:
        """The fastest band of their levels."""
        pairs = list(map(tuple, ports.tolist()))
        if new := [pair for pair in pairs if pair not in self._fast]:
            parts = bands.split(self.levels(np.array(new)))
            self._fast |= zip(new, parts[:, bands.slices(parts.shape[1] - 1)[-1]], strict=True)
        return np.array([self._fast[pair] for pair in pairs])

    def _responses(self, amps: np.ndarray) -> np.ndarray:
        real, imaginary = np.split(self._real.solve(np.vstack([amps.real, amps.imag])), 2)
        return real + 1j * imaginary

    def by_injection(self, channels: np.ndarray) -> np.ndarray:
        """Λᵀ (nodes, channels), in  δreading = Re(Λ · δI)."""
        rows = self._readings[channels]
        found = self._real.solve(scipy.sparse.hstack([rows.real, -rows.imag]).toarray().T, trans="T")
        by_amps = np.zeros((len(self.mean), len(channels)), complex)
        by_amps.real[:-1], by_amps.imag[:-1] = found[: len(self.mean) - 1], -found[len(self.mean) - 1 :]
        return by_amps

    def by_power(self, by_injection: np.ndarray) -> np.ndarray:
        """(devices, channels): the real part is by a device's kW, and the imaginary by its kvar."""
        return self._drawing.T @ by_injection[:-1]

    def by_port_power(self, by_injection: np.ndarray, ports: np.ndarray) -> np.ndarray:
        """Likewise for power drawn across some ports."""
        amps = 1000 * _reciprocal(self.across(ports)).conj()
        return (by_injection[ports[:, 1]] - by_injection[ports[:, 0]]) * amps[:, None]

    def stiffness(self, ports: np.ndarray) -> np.ndarray:
        """(ports, ports): as by_port_power, for the level of each row's port."""
        ends, inverse = self.incidence(ports), _reciprocal(self.across(ports))
        ohms = ends @ self._complex.solve(ends.T.toarray().astype(complex))
        return -1000 * ohms * np.outer(inverse, inverse.conj())


def _reciprocal(volts: np.ndarray) -> np.ndarray:
    return np.divide(1, volts, out=np.zeros(volts.shape, complex), where=np.abs(volts) > 1e-3)


def _at(matrix: SwitchedMatrix, state: np.ndarray, base: np.ndarray) -> scipy.sparse.csr_matrix:
    def weights(values: np.ndarray) -> np.ndarray:
        value, order = values[matrix.term_control], matrix.term_order
        return np.where(order < 0, np.maximum(value, 1e-3) ** np.minimum(order, 0), value >= order)

    change = (weights(state) - weights(base)) * matrix.term_value
    return matrix.at_base() + scipy.sparse.csr_matrix(
        (change, (matrix.term_row, matrix.term_column)), matrix.shape
    )
