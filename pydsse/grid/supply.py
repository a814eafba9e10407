"""The voltages that customers get: between which conductors, and what they should be."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from pydsse.grid.matrices import GROUND, ReadOnly

if TYPE_CHECKING:
    from pydsse.grid.feeder import Feeder

# OpenDSS takes a bus's base for that of a three-phase wye. Other services have these multiples of it to ground:
# a leg of a split phase whose base was given to ground or across both legs, a high leg, and a lone winding.
_MULTIPLES = np.array([1, 1 / 2, 3**0.5 / 2, 3 / 2, 3**0.5])


@dataclass(frozen=True, eq=False, repr=False)
class Spans(ReadOnly):
    """Voltages between two conductors."""

    ends: np.ndarray  # (spans, 2) a phase, and its neutral, another phase or GROUND
    nominal: np.ndarray  # volts


@dataclass(frozen=True, eq=False, repr=False)
class Supply(ReadOnly):
    nominal_volts: np.ndarray  # by node, to ground: its bus's base, unless it is a leg with another rating
    nodes: Spans  # each phase to its neutral or the ground, or line to line where there is no ground
    customers: Spans  # at the terminals of the loads
    device: np.ndarray  # of each of `customers`, rising

    @cached_property
    def pairs(self) -> Spans:
        """Those of the nodes and the customers that do not end at the ground, each once and in order."""
        ends = np.vstack([self.nodes.ends, self.customers.ends])
        nominal = np.append(self.nodes.nominal, self.customers.nominal)
        between = np.flatnonzero(ends[:, 1] != GROUND)
        distinct, first = np.unique(ends[between], axis=0, return_index=True)
        return Spans(distinct, nominal[between[first]])


def find_supply(feeder: "Feeder") -> Supply:
    """As the base case has it: what is dead there has no span."""
    from pydsse.grid.topology import sections  # SciPy is slow to import

    section, neutral = sections(feeder.elements, feeder.phase), _neutrals(feeder)
    # However weakly a neutral is earthed, the phases are judged against it if customers return their current by it.
    first, second = _branch_ends(feeder).T
    has_returns = np.isin(section, section[first[(second != GROUND) & (second == neutral[first])]])
    bus = feeder.buses.of_node
    is_adrift = feeder.floating & ~(np.isin(bus, bus[has_returns]) & (neutral != GROUND))
    nominal = _nominal_volts(feeder, section, is_adrift)
    grounded = np.flatnonzero(feeder.phase_nodes & ~is_adrift)
    usable = np.append(is_adrift & feeder.phase_nodes, False)
    floating = feeder.bus_phases[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2)
    floating = floating[usable[floating].all(axis=1)]
    nodes = Spans(
        np.vstack([np.column_stack([grounded, neutral[grounded]]), floating]),
        np.append(nominal[grounded], 3**0.5 * feeder.base_volts[floating[:, 0]]),
    )
    return Supply(nominal, nodes, *_customers(feeder, nominal, neutral, is_adrift))


def _branch_ends(feeder: "Feeder") -> np.ndarray:
    """(branches, 2), with a phase first where there is one."""
    ends = np.where(feeder.branches.ends == len(feeder.nodes), GROUND, feeder.branches.ends)
    return np.where(np.append(feeder.phase_nodes, False)[ends[:, :1]], ends, ends[:, ::-1])


def _neutrals(feeder: "Feeder") -> np.ndarray:
    """By node: where a device on it returns its current, or else its bus's first neutral, or else GROUND."""
    is_neutral, bus = feeder.energised & ~feeder.phase_nodes, feeder.buses.of_node
    of_bus = np.full(len(feeder.buses.names), GROUND)
    neutrals = np.flatnonzero(is_neutral)
    neutrals = neutrals[np.argsort(-feeder.phase[neutrals])]
    of_bus[bus[neutrals]] = neutrals
    neutral, (first, second) = of_bus[bus], _branch_ends(feeder).T
    returns = np.append(is_neutral, False)[second]
    neutral[first[returns]] = second[returns]
    return neutral


def _nominal_volts(feeder: "Feeder", section: np.ndarray, is_adrift: np.ndarray) -> np.ndarray:
    """The base, unless the winding that feeds a node is nearer to one of the other _MULTIPLES of it."""
    from pydsse.grid.topology import step_down_windings

    is_phase = np.append(feeder.phase_nodes & ~is_adrift, False)
    ends, volts = step_down_windings(feeder.elements)
    ends, volts = np.vstack([ends, ends[:, ::-1]]), np.tile(volts, 2)
    node, other = ends.T
    rating = np.full(len(section), np.nan)
    legs = is_phase[node] & ~is_phase[other]
    rating[section[node[legs]]] = volts[legs]
    # A high leg stands at right angles to the two halves of the winding that is grounded at its centre.
    high = is_phase[node] & is_phase[other] & np.isnan(rating[section[node]])
    high &= volts > 3**0.5 * rating[section[other]]
    rating[section[node[high]]] = np.sqrt(volts[high] ** 2 - rating[section[other[high]]] ** 2)

    ratio = np.nan_to_num(rating[section] / feeder.base_volts, nan=1)
    nearest = np.abs(np.log(ratio[:, None] / _MULTIPLES)).argmin(axis=1)
    return np.where(nearest > 0, rating[section], feeder.base_volts)


def _customers(
    feeder: "Feeder", nominal: np.ndarray, neutral: np.ndarray, is_adrift: np.ndarray
) -> tuple[Spans, np.ndarray]:
    """A load gets the voltage across each of its branches. On a centre-tapped service, it gets each leg."""
    is_phase = np.append(feeder.phase_nodes, False)
    rows = np.column_stack([feeder.branches.device, _branch_ends(feeder)])
    rows = rows[feeder.loads[rows[:, 0]] & is_phase[rows[:, 1]]]
    to_neutral = feeder.voltages - np.append(feeder.voltages, 0)[neutral]

    def degrees_apart(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.abs(np.angle(to_neutral[first] * to_neutral[second].conj(), deg=True))

    # Phases are 120° apart, the legs of a split phase 180°, and the two beside a grounded corner 60°.
    device, first, second = rows.T
    has_high_leg = np.abs(np.log(nominal[first] / nominal[second])) > np.log(3) / 4
    on_legs = is_phase[second] & ~is_adrift[first] & (has_high_leg | (degrees_apart(first, second) > 150))
    legs = [np.column_stack([device, node, neutral[node]])[on_legs] for node in (first, second)]
    rows = np.unique(np.vstack([rows[~on_legs], *legs]), axis=0)
    device, first, second = rows.T
    between_phases = is_phase[second] & (is_adrift[first] | (degrees_apart(first, second) > 90))
    return Spans(rows[:, 1:], nominal[first] * np.where(between_phases, 3**0.5, 1)), device
