"""An estimate with its dead nodes at 0 V, its incidents, and bars that reach the networks still in question."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pandas as pd

from pydsse.estimator import assumptions as assumed
from pydsse.estimator.clocks import Table
from pydsse.estimator.events import incidents_table
from pydsse.estimator.interface import Estimate
from pydsse.estimator.switching.changes import NORMAL, Change, Changes, State
from pydsse.estimator.switching.course import Course
from pydsse.estimator.switching.model import Model
from pydsse.estimator.switching.sections import ALL, SOURCE

IN_QUESTION = 0.025  # a state that is this likely lies inside the 95% intervals
_REACH = 1.96


def without_cut_off(table: Table, model: Model, state: State) -> Table:
    """Meters that lack supply have said all that they can."""
    if not state:
        return table
    meter = model.meters.of_channel[table.columns]
    cut_off = np.append(model.meters.inside(state), False)[meter]
    return replace(table, values=np.where(cut_off, np.nan, table.values))


def concluded(estimate: Estimate, course: Course, first: int) -> Estimate:
    """For an estimate of the course's steps from `first` on, which all have one network. Its arrays are changed."""
    model, state = course.model, course.taken(first)
    feeder, rows = model.changes.feeder, []
    estimate = replace(estimate, feeder=feeder)
    table = feeder.control_table
    reported_open = (table.kind == "switch") & (estimate.state < model.network(state).feeder.state)
    if state or reported_open.any():
        _mark_dead(estimate, model, state)
    steps = set(np.flatnonzero(reported_open.any(axis=1)).tolist())
    steps |= {step for step in range(len(estimate.time)) if first + step in course.chances}
    for step in sorted(steps):
        chances = course.chances.get(first + step, {NORMAL: 1.0})
        _cover(estimate, step, model, state, chances, course.contradicting.get((first + step, state), []))
        found = [_described(model.changes, change, state, chances) for change in sorted(state)]
        reported = [Change("outage", element) for element in table.element[reported_open[step]].tolist()]
        found += [(each, _name(model.changes, each), 1.0) for each in reported]
        for change, names, probability in found:
            customers, kw = (
                _not_supplied(estimate, step, model, change) if change.kind == "outage" else (0, 0.0)
            )
            if change in state or customers:
                rows.append(
                    {
                        "step": step,
                        "hours": np.nan_to_num(course.hours[first + step], posinf=0),
                        "kind": change.kind,
                        "likeliest": _name(model.changes, change._replace(conductor=ALL)),
                        "element": names,
                        "probability": probability,
                        "customers": customers,
                        "kw": kw,
                    }
                )
    if not rows:
        return estimate
    return replace(estimate, incidents=incidents_table(estimate.time[[row["step"] for row in rows]], rows))


def _mark_dead(estimate: Estimate, model: Model, state: State) -> None:
    """What the live phases induce in a dead one, or feed back into it, depends on loads that no script describes well."""
    feeder, volts = estimate.feeder, np.abs(estimate.voltages)
    dead = feeder.phase_nodes & (volts < assumed.INTERRUPTION_VOLTAGE * feeder.base_volts)
    estimate.voltages[dead] = 0
    ends = feeder.branches.ends
    live = np.pad(feeder.phase_nodes & ~dead, ((0, 0), (0, 1)))[:, ends].any(axis=2)
    supplied = np.logical_or.reduceat(
        live, np.flatnonzero(np.diff(feeder.branches.device, prepend=-1)), axis=1
    )
    for array in (estimate.power, estimate.p_sigma, estimate.q_sigma):
        if array is not None:
            array[~supplied] = 0
    if estimate.v_sigma is not None and estimate.vang_sigma is not None:
        cut_off = dead | (model.changes.cut_off(state, model.changes.tree.start) & feeder.phase_nodes)
        estimate.v_sigma[cut_off] = np.hypot(
            np.nan_to_num(estimate.v_sigma[cut_off]), volts[cut_off] / _REACH
        )
        estimate.vang_sigma[dead] = 0


def _cover(
    estimate: Estimate,
    step: int,
    model: Model,
    taken: State,
    chances: dict[State, float],
    contradicting: Sequence[int],
) -> None:
    """The script may have a `contradicting` meter's whole lateral on the wrong phase."""
    if estimate.v_sigma is None:
        return
    feeder = estimate.feeder
    cut_off = np.zeros(len(feeder.nodes))
    distance = np.zeros(len(feeder.nodes))
    for state, probability in chances.items():
        if probability > IN_QUESTION / 10:
            cut_off += probability * _chance_cut_off(model.changes, state)
        if probability > IN_QUESTION and state != taken:
            distance = np.maximum(
                distance, np.abs(model.network(state).magnitudes - model.network(taken).magnitudes)
            )
    is_cut_off = model.changes.cut_off(taken, model.changes.tree.start)
    in_question = feeder.phase_nodes & (np.where(is_cut_off, 1 - cut_off, cut_off) > IN_QUESTION)
    tree = model.changes.tree
    in_question |= np.isin(tree.tap[tree.start], tree.tap[model.meters.places[contradicting] % tree.size])
    distance[in_question] = np.abs(feeder.voltages[in_question])
    estimate.v_sigma[step] = np.hypot(estimate.v_sigma[step], distance / _REACH)


@lru_cache(64)
def _chance_cut_off(changes: Changes, state: State) -> np.ndarray:
    """By node, over the openings that each change stands for."""
    found = np.zeros(len(changes.feeder.nodes))
    for change in state:
        behind = sum(
            share * changes.nodes_behind(member) for member, share in changes.members(change).items()
        )
        if change.kind == "outage":
            found = np.maximum(found, behind)
    moved = changes.cut_off(frozenset(each for each in state if each.kind == "outage"), changes.tree.start)
    return found * ~(moved & ~changes.cut_off(state, changes.tree.start))


def _described(
    changes: Changes, change: Change, taken: State, chances: dict[State, float]
) -> tuple[Change, str, float]:
    """With the names of its group, and the probability that one of its rivals or itself is so."""
    shares: dict[Change, float] = defaultdict(float)
    for state, probability in chances.items():
        rivals = (
            [change]
            if change in state
            else [each for each in sorted(state - taken) if _are_rivals(change, each)]
        )
        for rival in rivals[:1]:
            for member, share in changes.members(rival).items():
                shares[member] += probability * share
    total = sum(shares.values())
    named = [
        rival
        for rival in {change, *shares}
        if sum(shares[each] for each in changes.members(rival)) > IN_QUESTION * total
    ]
    names = " or ".join(
        _name(changes, each)
        for each in sorted({change, *named}, key=lambda each: (each != change, -shares[each], each))
    )
    if change.kind == "transfer":
        names += f" via {changes.feeder.elements.names[change.closed]}"
    return change, names, min(total, 1.0)


def _are_rivals(change: Change, other: Change) -> bool:
    return change.kind == other.kind and change.closed == other.closed


def _name(changes: Changes, change: Change) -> str:
    """One conductor has the name of its terminal, such as line.a.2."""
    feeder = changes.feeder
    if change.opened == SOURCE:
        return feeder.sources.each[0].name
    element = feeder.elements[change.closed if change.kind == "loop" else change.opened]
    if change.conductor == ALL:
        return element.name
    return f"{element.name}.{feeder.phase[element.nodes[0, change.conductor - 1]]}"


def _not_supplied(estimate: Estimate, step: int, model: Model, change: Change) -> tuple[int, float]:
    """The loads that lack a phase, and the kW that they would draw if they followed the others."""
    feeder, devices = estimate.feeder, model.problems.prior.devices
    branches = feeder.branches
    low = np.abs(estimate.voltages[step]) < assumed.SUPPLIED_VOLTAGE * np.abs(feeder.voltages)

    def share_at(nodes: np.ndarray) -> np.ndarray:
        return np.bincount(branches.device, np.append(nodes, False)[branches.ends].any(axis=1)) / np.bincount(
            branches.device
        )

    shift = devices.shift(pd.DatetimeIndex(estimate.time[step : step + 1]))
    usual = (devices.mean + (0 if shift is None else shift[0])).real * feeder.loads
    supplied = feeder.loads & (share_at(low & feeder.phase_nodes) == 0)
    level = 1.0
    if estimate.power is not None and usual[supplied].sum() > 0:
        level = np.nan_to_num(estimate.power[step, supplied].real.sum() / usual[supplied].sum(), nan=1.0)
    lost = share_at(low & model.changes.nodes_behind(change)) * feeder.loads
    return np.count_nonzero(lost), max(float(level * lost @ usual), 0.0)
