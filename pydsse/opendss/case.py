"""One state of a feeder as a script that stands alone, checked by OpenDSS itself."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pydsse.errors import FeederError
from pydsse.grid.element import Element
from pydsse.grid.feeder import Feeder
from pydsse.grid.matrices import GROUND
from pydsse.opendss.case_devices import Devices, remainder_commands, source_commands
from pydsse.opendss.case_elements import Writer, figures, quoted
from pydsse.opendss.engine import ITERATIONS, Engine, empty_engine
from pydsse.physics.native import Product

AGREEMENT_PU = 1e-4
_SAME = 1e-10  # the share of its largest entry by which an admittance may differ, and siemens beyond that
_TOLERANCE = (
    1e-7  # OpenDSS's own leaves errors of 1e-4 pu, and round-off keeps some feeders from a tighter one
)


class Case(NamedTuple):
    script: str
    error_pu: float  # the farthest that OpenDSS's solution is from the given voltages


def case_of(feeder: Feeder, state: np.ndarray, voltages: np.ndarray, power: np.ndarray, title: str) -> Case:
    """From one step's controls, complex volts and kVA drawn. Raises FeederError if OpenDSS finds no solution."""
    writer, devices = Writer(feeder), Devices(feeder, voltages, power)
    into_network = Product(feeder.network, feeder.state)(voltages[None], state[None])[0]
    injected = into_network + devices.currents + feeder.sources.admittance.at_base() @ voltages
    head = [
        f"! {' '.join(title.split())}",
        "! Taps, capacitors and switches stand as estimated, and nothing moves them.",
        "clear",
        f"set defaultbasefrequency={feeder.frequency:g}",
        *source_commands(feeder, writer, injected),
    ]
    settings = [f"set controlmode=off tolerance={_TOLERANCE:g} maxiterations={ITERATIONS}", "solve"]
    with empty_engine("the case") as engine:
        network = list(_network(engine, head, writer, _elements_at(feeder, state)))
        circuit = [head, network, list(devices.commands(writer)), list(_earths(feeder, writer, voltages))]
        case = _solved(engine, feeder, voltages, [*circuit, list(_buses(feeder)), settings])
        if case.error_pu > AGREEMENT_PU / 10:
            rest = list(remainder_commands(feeder, writer, injected, voltages))
            closer = _solved(engine, feeder, voltages, [*circuit, rest, list(_buses(feeder)), settings])
            case = min(case, closer, key=lambda each: each.error_pu)
    if np.isinf(case.error_pu):
        raise FeederError(f"OpenDSS finds no solution of {title}")
    return case


def _solved(engine: Engine, feeder: Feeder, voltages: np.ndarray, parts: list[list[str]]) -> Case:
    script = "\n\n".join("\n".join(part) for part in parts if part) + "\n"
    for command in script.splitlines():
        engine.run(command, "the case")
    nodes = [feeder.node_index[name] for name in engine.nodes()]
    error = float((np.abs(engine.voltages() - voltages[nodes]) / feeder.base_volts[nodes]).max())
    return Case(script, error if engine.dss.Solution.Converged() and np.isfinite(error) else np.inf)


def _elements_at(feeder: Feeder, state: np.ndarray) -> list[Element]:
    elements = list(feeder.elements)
    for k in np.flatnonzero(state != feeder.state).tolist():
        control, now = feeder.controlled[k], float(state[k])
        element = elements[control.element]
        moved = element.with_tap(control.winding, now) if control.winding else element.with_status(round(now))
        elements[control.element] = moved
    return elements


def _network(engine: Engine, head: list[str], writer: Writer, elements: list[Element]) -> Iterator[str]:
    """Each element in its own form if OpenDSS makes the same admittance of that, or else as plain branches."""
    commands = [writer.commands(element) for element in elements]
    for command in (*head, *(command for own in commands for command in own)):
        engine.run(command, "the case")
    engine.run("makebuslist")
    engine.rebuild_primitives()
    index = {name: k for k, name in enumerate(writer.nodes)}
    renumbered = np.array([*(index[name] for name in engine.nodes()), GROUND])
    for element, own in zip(elements, commands, strict=True):
        nodes = np.setdiff1d(element.nodes, [GROUND])
        wanted = _among(nodes, element.nodes.ravel(), element.primitive)
        if own and element.enabled:
            engine.activate(element.name)
            found = _among(nodes, renumbered[engine.conductors()], engine.primitive())
            own = (
                own
                if np.abs(found - wanted).max(initial=0) <= _SAME * (1 + np.abs(wanted).max(initial=0))
                else []
            )
        yield from own or writer.as_branches(element.name, nodes, wanted)


def _among(nodes: np.ndarray, conductors: np.ndarray, primitive: np.ndarray) -> np.ndarray:
    incidence = 1.0 * (conductors[:, None] == nodes)
    return incidence.T @ primitive @ incidence


def _earths(feeder: Feeder, writer: Writer, voltages: np.ndarray) -> Iterator[str]:
    """OpenDSS cannot solve a dead section that has no ground."""
    if not voltages.all():
        yield "! These earth the dead nodes. Remove them before you restore the supply."
    for node in np.flatnonzero(voltages == 0).tolist():
        name = quoted(f"reactor.dead_{feeder.nodes[node].replace('.', '_')}")
        yield f"new {name} phases=1 bus1={writer.bus([node])} r=1 x=0"


def _buses(feeder: Feeder) -> Iterator[str]:
    buses = feeder.buses
    base_kv = np.zeros(len(buses.names))
    base_kv[buses.of_node] = feeder.base_volts / 1000
    yield f"set voltagebases=[{figures(np.unique((3**0.5 * base_kv).round(9))[::-1])}]"
    yield "makebuslist"
    for name, kv, place in zip(buses.names, base_kv.tolist(), buses.coordinates.tolist(), strict=True):
        yield f"setkvbase bus={quoted(name)} kvln={kv:.13g}"
        if not np.isnan(place).any():
            yield f"setbusxy bus={quoted(name)} x={place[0]!r} y={place[1]!r}"
