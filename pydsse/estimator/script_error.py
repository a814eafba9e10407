"""How far a wrong script puts the voltages off: a random walk from the source along the feeder.

Each line and transformer adds a share of its own drop, and each one-phase tap may hang on another phase. The voltage
meters' lasting residuals say how large those errors are, and where.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import scipy.special

from pydsse.estimator import assumptions as assumed
from pydsse.estimator.equations import bus_tree, node_parents
from pydsse.grid.feeder import Feeder
from pydsse.physics.chains import Walk, walk_tree
from pydsse.physics.solver import Solver

ROUNDS = 6  # of expectation-maximisation, for the heavy tails


@dataclass(frozen=True)
class Discrepancy:
    """By node: the true voltage less the script's, per unit."""

    mean: np.ndarray
    variance: np.ndarray
    angle_variance: np.ndarray
    current_variance: np.ndarray  # by gauge, in amperes squared
    steady_share: float = assumed.STEADY_SHARE  # of the voltage meters' declared variance

    @property
    def mean_square(self) -> np.ndarray:
        return self.mean**2 + self.variance


@dataclass(frozen=True)
class ScriptError:
    """The arrays are in the order of the walk, and per unit."""

    position: np.ndarray  # of each node in the walk
    parent: np.ndarray
    magnitude: np.ndarray  # the variance that each node adds
    angle: np.ndarray
    is_service: np.ndarray
    drop: np.ndarray  # complex, from no load, in the feeder's order
    current: np.ndarray  # by gauge: the variance, in amperes squared, that wrong phases give

    @classmethod
    def of(cls, feeder: Feeder, power: np.ndarray) -> "ScriptError":
        """`power` is the devices' typical kVA."""
        order, parent_bus = bus_tree(feeder)
        bus, parent = feeder.buses.of_node, node_parents(feeder)

        # Half the power always has a solution, and the drops are nearly in proportion.
        loaded, idle = Solver(feeder).solve(np.outer([0.5, 1e-6], power), tolerance=1e-6).voltages
        usable = feeder.phase_nodes & np.isfinite(loaded + idle)
        drop = np.zeros(len(bus) + 1, complex)
        drop[:-1][usable] = 2 * (loaded[usable] / idle[usable] - 1)
        own = (drop[:-1] - drop[parent]) * usable * (parent >= 0)
        spread = np.where(
            feeder.base_volts < 1000, assumed.SERVICE_IMPEDANCE_SPREAD, assumed.PRIMARY_IMPEDANCE_SPREAD
        )

        phases = np.bincount(bus, usable)
        level = np.abs(feeder.voltages) / feeder.base_volts * usable
        mean = np.bincount(bus, level) / np.maximum(phases, 1)
        unbalance = 3 * np.bincount(bus, (level - mean[bus]) ** 2 * usable) / np.maximum(phases, 1)
        is_tap = (parent >= 0) & (phases[bus[parent]] >= 3) & (phases[bus] < 3)
        wrong_phase = assumed.WRONG_PHASE_PROBABILITY * is_tap * unbalance[bus[parent]]

        steps_down = (parent >= 0) & (feeder.base_volts[parent] > 1.5 * feeder.base_volts)
        wrong_tap = assumed.WRONG_TAP[1] * assumed.WRONG_TAP[0] ** 2 * steps_down * usable

        depth = np.full(len(feeder.buses.names), len(order))
        depth[order] = np.arange(len(order))
        walk = np.argsort(depth[bus], kind="stable")
        position = np.argsort(walk)
        magnitude = (spread * np.abs(own)) ** 2 / 2 + (spread * own.real) ** 2 / 2 + wrong_phase + wrong_tap
        parent = np.where(parent < 0, -1, position[parent])
        return cls(
            position,
            parent[walk],
            magnitude[walk] + 1e-14,
            (spread * np.abs(own))[walk] ** 2,
            (feeder.base_volts < 1000)[walk],
            drop[:-1],
            _current_variance(feeder, power, order, parent_bus, np.unique(bus[is_tap])),
        )

    def _accumulated(self, increments: np.ndarray) -> np.ndarray:
        nothing = np.zeros(len(increments))
        return walk_tree(self.parent, increments, nothing, nothing).variance[self.position]

    def assumed(self) -> Discrepancy:
        """With no meter to check it."""
        magnitude = self._accumulated(self.magnitude)
        return Discrepancy(
            0 * magnitude,
            magnitude + (assumed.COMMON_IMPEDANCE_SPREAD * self.drop.real) ** 2,
            self._accumulated(self.angle),
            self.current,
        )

    def given(
        self,
        nodes: np.ndarray,
        mean: np.ndarray,
        varying: np.ndarray,
        declared: np.ndarray,
        scatter: np.ndarray,
    ) -> Discrepancy:
        """From the `mean` residuals of the meters at `nodes`, and the variance of what `varying` error they show.

        A mean is off by its `scatter`, and by the meter's steady error, which has a share of its `declared` variance.
        """

        def evidence(weight: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            at, count = self.position[nodes], len(self.parent)
            return np.bincount(at, weight, count), np.bincount(at, weight * values, count)

        shares, probabilities = np.array(assumed.STEADY_SHARES).T
        scales = assumed.SCRIPT_ERROR_SCALES**2
        log_posterior = np.zeros((len(shares), len(scales)))
        for row, share, probability in zip(log_posterior, shares, probabilities, strict=True):
            weight = 1 / (share * declared + scatter)
            seen = evidence(weight, mean)
            row += [walk_tree(self.parent, scale * self.magnitude, *seen).log_likelihood for scale in scales]
            row += np.log(probability) + 0.5 * (np.log(weight) - weight * mean**2).sum()
        posterior = scipy.special.softmax(log_posterior)
        steady_share = float(posterior.sum(axis=1) @ shares)
        steady = steady_share * declared
        seen, pairs = (
            evidence(1 / (steady + scatter), mean),
            np.array(list(itertools.product(scales, scales))),
        )
        log_likelihood = [
            walk_tree(self.parent, pair[1 * self.is_service] * self.magnitude, *seen).log_likelihood
            for pair in pairs
        ]
        both = scipy.special.softmax(log_likelihood) @ pairs
        scale = both[1 * self.is_service]

        def with_heavy_tails(values: np.ndarray) -> Walk:
            variance = usual = scale * self.magnitude
            seen = evidence(1 / (steady + scatter), values)
            for _ in range(ROUNDS):
                walk = walk_tree(self.parent, variance, *seen)
                variance = (assumed.TAIL_DEGREES * usual + walk.increment_square) / (assumed.TAIL_DEGREES + 1)
            return walk

        lasting, whole = (
            with_heavy_tails(mean),
            with_heavy_tails(np.copysign(np.sqrt(mean**2 + varying), mean)),
        )
        variance = np.maximum(whole.mean**2 - lasting.mean**2, 0) + whole.variance
        # An error that all impedances share looks like another source voltage, unless the meters' drops differ.
        lever = self.drop.real - self.drop.real[nodes].mean()
        doubt = steady + scatter + self._accumulated(scale * self.magnitude)[nodes]
        seen_by_meters = (lever[nodes] ** 2 / doubt).mean()  # their errors are shared, so they count as one
        common = lever**2 / (1 / (both.max() * assumed.COMMON_IMPEDANCE_SPREAD**2) + seen_by_meters)
        return Discrepancy(
            lasting.mean[self.position],
            variance[self.position] + common,
            self._accumulated(scale * self.angle),
            min(both[0], 1) * self.current,
            steady_share,
        )


def _current_variance(
    feeder: Feeder, power: np.ndarray, order: np.ndarray, parent: np.ndarray, taps: np.ndarray
) -> np.ndarray:
    """A tap or a one-phase device on a wrong phase moves its current in every three-phase element before it."""
    bus, branches, gauges = feeder.buses.of_node, feeder.branches, feeder.gauges
    at = bus[branches.ends[np.searchsorted(branches.device, np.arange(len(power)))].min(axis=1)]
    on_one_of_three = (np.bincount(branches.device, minlength=len(power)) == 1) & (
        feeder.bus_phases[at] >= 0
    ).all(axis=1)
    kva = np.bincount(at, np.abs(power), len(parent))
    squares = np.bincount(at, np.abs(power) ** 2 * on_one_of_three, len(parent))
    is_tap = np.isin(np.arange(len(parent)), taps)
    for each, before in zip(order[:0:-1].tolist(), parent[order[:0:-1]].tolist(), strict=True):
        kva[before] += kva[each]
        squares[before] += kva[each] ** 2 if is_tap[each] else squares[each]
    elements, element = feeder.elements, gauges.element
    far = elements.first_conductor[element] + elements.width[element] * (elements.terminals[element] > 1)
    near, beyond = bus[gauges.ends[:, 0]], bus[elements.node[far].clip(max=len(bus) - 1)]
    fed = np.where(parent[near] == beyond, near, beyond)
    # Of the three phases, one loses it and one gains it.
    return (
        assumed.WRONG_PHASE_PROBABILITY
        * 2
        / 3
        * squares[fed]
        * (1000 / feeder.base_volts[gauges.ends[:, 0]]) ** 2
    )
