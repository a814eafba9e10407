"""Checks the sizes and indices of a feeder that came from a file. Each check raises ValueError."""

import numpy as np
from numpy.typing import ArrayLike

from pydsse.grid.feeder import Feeder
from pydsse.grid.matrices import GROUND, SwitchedMatrix


def validate(feeder: Feeder) -> None:
    validate_arrays(feeder)
    _validate_elements(feeder)
    _validate_controls(feeder)


def validate_arrays(feeder: Feeder) -> None:
    """All but the elements and what refers to them."""
    nodes, devices, controls = len(feeder.nodes), len(feeder.devices), len(feeder.controls)
    buses, terminals, branches, sources = feeder.buses, feeder.terminals, feeder.branches, feeder.sources
    _shaped([nodes], feeder.phase, feeder.base_volts, feeder.voltages, feeder.energised, feeder.floating)
    _shaped([nodes], buses.of_node, sources.scaled, sources.fixed)
    _shaped([devices], feeder.device_kind, feeder.device_kva, feeder.nominal_power, feeder.drawn_power)
    _shaped([controls], feeder.state)
    _shaped([len(terminals.names)], terminals.element, terminals.node, terminals.rated_amps)
    _shaped([len(buses.names), 2], buses.coordinates)
    _shaped([len(buses.link_km), 2], buses.links)
    _shaped([len(branches.device)], branches.device, branches.law, branches.base_volts)
    _shaped([len(branches.device), 2], branches.ends)

    within(feeder.phase, 1 << 16, lowest=1)
    within(feeder.ports, nodes)
    within(terminals.node, nodes)
    within(buses.of_node, len(buses.names))
    within(buses.links, len(buses.names))
    within(branches.ends, nodes + 1)
    within(branches.device, devices)
    within(branches.law, len(branches.laws))
    _validate_matrix(feeder.network, nodes, nodes, controls)
    _validate_matrix(sources.admittance, nodes, nodes, controls)
    _validate_matrix(terminals.current, len(terminals.names), nodes, controls)


def within(indices: ArrayLike, limit: int, lowest: int = 0) -> None:
    array = np.asarray(indices)
    if array.size and (array.dtype.kind != "i" or array.min() < lowest or array.max() >= limit):
        raise ValueError("an index of the feeder is out of range")


def _shaped(shape: list[int], *arrays: np.ndarray) -> None:
    if any(array.shape != tuple(shape) for array in arrays):
        raise ValueError("the feeder's arrays differ in size")


def _validate_matrix(matrix: SwitchedMatrix, rows: int, columns: int, controls: int) -> None:
    if matrix.shape != (rows, columns):
        raise ValueError("the feeder's arrays differ in size")
    _shaped([len(matrix.value)], matrix.row, matrix.column)
    _shaped(
        [len(matrix.term_value)], matrix.term_row, matrix.term_column, matrix.term_control, matrix.term_order
    )
    within(matrix.row, rows)
    within(matrix.term_row, rows)
    within(matrix.column, columns)
    within(matrix.term_column, columns)
    within(matrix.term_control, controls)


def _validate_elements(feeder: Feeder) -> None:
    elements, count = feeder.elements, len(feeder.elements)
    _shaped([count], elements.kind, elements.phases, elements.status, elements.enabled, elements.is_switch)
    _shaped([count], elements.rated_amps, elements.rated_kva, elements.km, elements.terminals, elements.width)
    for counts in (elements.phases, elements.status, elements.terminals, elements.width):
        within(counts, 1 << 16)
    _shaped([elements.size.sum()], elements.node, elements.closed)
    _shaped([(elements.size**2).sum()], elements.primitive)
    _shaped([len(elements.windings.element)], *vars(elements.windings).values())
    within(elements.node, len(feeder.nodes) + len(feeder.absent_nodes), GROUND)
    within(elements.windings.element, count)
    within(feeder.terminals.element, count)
    within([each.element for each in elements.when_closed], count)
    for each in elements.when_closed:
        size = elements.size[each.element]
        _shaped([max(len(each.steps), elements.status[each.element], 1), size, size], each.steps)
    for source in feeder.sources.each:
        _shaped([len(source.nodes)], source.current)
        _shaped([len(source.nodes)] * 2, source.primitive)
        within(source.nodes, len(feeder.nodes), GROUND)


def _validate_controls(feeder: Feeder) -> None:
    relays = feeder.relays
    _shaped([len(feeder.controlled)], feeder.state)
    for listed in (feeder.controlled, relays, feeder.switchgear):
        within([each.element for each in listed], len(feeder.elements))
    within([each.control for each in relays], len(feeder.controls), -1)
    pairs = [pair for each in relays for pair in each.ends]
    pairs += [pair for each in feeder.regulators for pair in each.remote_ends]
    within(pairs, len(feeder.nodes), GROUND)
