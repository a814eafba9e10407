"""An estimate with its dead nodes at 0 V, its incidents, and bars that reach the networks still in question."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from pydsse.estimator import assumptions as assumed
from pydsse.estimator.clocks import Table
from pydsse.estimator.events import incidents_table
from pydsse.estimator.interface import Estimate
from pydsse.estimator.results import estimate_of
from pydsse.estimator.smoother import Result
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
    cut_off = model.meters.cut_off(state)[table.columns]
    return replace(table, values=np.where(cut_off, np.nan, table.values))


def concluded(result: Result, uncertainty: bool, course: Course, first: int) -> Estimate:
    """Of the course's steps from `first` on, which all have one network."""
    model, state = course.model, course.taken(first)
    estimate = replace(estimate_of(result, uncertainty), feeder=model.changes.feeder)
    table = estimate.feeder.control_table
    reported_open = (table.kind == "switch") & (estimate.state < model.network(state).feeder.state)
    if state or reported_open.any():
        _mark_dead(estimate, model, state)

    rows = list(_malfunctioning(estimate, result.malfunctions))
    for step in range(len(estimate.time)) if course.chances else ():
        if chances := course.chances.get(first + step):
            _cover(
                estimate,
                step,
                model,
                state,
                chances,
                course.contradicting.get((first + step, state), np.zeros(0, int)),
            )
            rows += [
                _incident(estimate, step, model, each, *_described(model.changes, each, state, chances))
                for each in sorted(state)
            ]
    for step, control in np.argwhere(reported_open).tolist():
        change = Change("outage", int(table.element[control]))
        row = _incident(estimate, step, model, change, _name(model.changes, change), 1.0)
        rows += [row] if row["customers"] else []
    if not rows:
        return estimate
    rows.sort(key=lambda row: row["step"])
    steps = np.array([row["step"] for row in rows])
    hours = np.nan_to_num(course.hours[first + steps], posinf=0)
    rows = [row | {"hours": each} for row, each in zip(rows, hours, strict=True)]
    return replace(estimate, incidents=incidents_table(estimate.time[steps], rows))


def _incident(
    estimate: Estimate, step: int, model: Model, change: Change, names: str, probability: float
) -> dict[str, Any]:
    customers, kw = _not_supplied(estimate, step, model, change) if change.kind == "outage" else (0, 0.0)
    likeliest = _name(model.changes, change._replace(conductor=ALL))
    return {
        "step": step,
        "kind": change.kind,
        "likeliest": likeliest,
        "element": names,
        "probability": probability,
        "customers": customers,
        "kw": kw,
    }


def _malfunctioning(estimate: Estimate, malfunctions: dict[int, np.ndarray]) -> Iterator[dict[str, Any]]:
    """Of the controls that have supply."""
    feeder, table = estimate.feeder, estimate.feeder.control_table
    for control, probability in malfunctions.items():
        if len(steps := np.flatnonzero(probability > 0.5)):
            element, kind = (
                feeder.elements[table.element[control]],
                table.kind[control].replace("tap", "regulator"),
            )
            nodes = element.nodes[0, : element.phases]
            volts = np.abs(estimate.voltages[np.ix_(steps, nodes)])
            supplied = (volts >= assumed.SUPPLIED_VOLTAGE * np.abs(feeder.voltages[nodes])).all(axis=1)
            row = {
                "kind": kind,
                "likeliest": element.name,
                "element": element.name,
                "customers": 0,
                "kw": 0.0,
            }
            yield from (
                row | {"step": step, "probability": probability[step]} for step in steps[supplied].tolist()
            )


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
    if estimate.vang_sigma is not None:
        estimate.vang_sigma[dead] = 0
        cut_off = dead | (model.changes.cut_off(state, model.changes.tree.start) & feeder.phase_nodes)
        _widen(estimate, slice(None), volts * cut_off)


def _widen(estimate: Estimate, steps: slice, distance: np.ndarray) -> None:
    """So that the 95% intervals reach these (steps, nodes) volts further."""
    assert estimate.v_sigma is not None and estimate.pair_sigma is not None
    across = np.pad(distance, ((0, 0), (0, 1)))[:, estimate.feeder.supply.pairs.ends].sum(axis=2)
    for sigma, volts in ((estimate.v_sigma[steps], distance), (estimate.pair_sigma[steps], across)):
        sigma[volts > 0] = np.hypot(np.nan_to_num(sigma[volts > 0]), volts[volts > 0] / _REACH)


def _cover(
    estimate: Estimate,
    step: int,
    model: Model,
    taken: State,
    chances: dict[State, float],
    contradicting: np.ndarray,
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
    for change in (
        each for each in taken if each.kind == "transfer"
    ):  # a node within its group has either side's voltage
        moved = _chance_behind(model.changes, change)
        gap = np.abs(model.network(taken).magnitudes - model.network(NORMAL).magnitudes) / feeder.base_volts
        distance = np.where(
            (moved > IN_QUESTION) & (moved < 1 - IN_QUESTION), gap.max() * feeder.base_volts, distance
        )
    is_cut_off = model.changes.cut_off(taken, model.changes.tree.start)
    in_question = feeder.phase_nodes & (np.where(is_cut_off, 1 - cut_off, cut_off) > IN_QUESTION)
    tree = model.changes.tree
    in_question |= np.isin(tree.tap[tree.start], tree.tap[model.meters.places[contradicting] % tree.size])
    distance[in_question] = np.abs(feeder.voltages[in_question])
    if distance.any():
        _widen(estimate, slice(step, step + 1), distance[None])


@lru_cache(16)
def _chance_behind(changes: Changes, change: Change) -> np.ndarray:
    """By node, over the openings that it stands for."""
    return np.sum(
        [share * changes.nodes_behind(each) for each, share in changes.members(change).items()], axis=0
    )


def _chance_cut_off(changes: Changes, state: State) -> np.ndarray:
    found = np.zeros(len(changes.feeder.nodes))
    for change in state:
        if change.kind == "outage":
            found = np.maximum(found, _chance_behind(changes, change))
    moved = changes.cut_off(frozenset(each for each in state if each.kind == "outage"), changes.tree.start)
    return found * ~(moved & ~changes.cut_off(state, changes.tree.start))


def _described(
    changes: Changes, change: Change, taken: State, chances: dict[State, float]
) -> tuple[str, float]:
    """The names of its group, and the probability of it or a rival: a change of its kind in a state that lacks it."""
    rivals: dict[Change, float] = defaultdict(float)
    for state, probability in chances.items():
        others = [each for each in sorted(state - taken) if each.kind == change.kind]
        for rival in [change] if change in state else others[:1]:
            rivals[rival] += probability
    total = sum(rivals.values())
    named = [
        (member != change, -probability * share, member)
        for rival, probability in rivals.items()
        if rival == change or probability > IN_QUESTION * total
        for member, share in changes.members(rival).items()
    ]
    group = [member for *_, member in sorted(named)]
    names = " or ".join(dict.fromkeys(_name(changes, each) for each in group))
    if change.kind == "transfer":
        names += " via " + " or ".join(
            dict.fromkeys(changes.feeder.elements.names[each.closed] for each in group)
        )
    return names, min(total, 1.0)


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
    return int(np.count_nonzero(lost)), max(float(level * lost @ usual), 0.0)
