"""Reads an OpenDSS model into a Feeder."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from pydsse.errors import FeederError
from pydsse.grid import topology
from pydsse.grid.controls import state_of
from pydsse.grid.devices import compile_branches, compile_sources
from pydsse.grid.elements import Elements
from pydsse.grid.feeder import Feeder
from pydsse.grid.matrices import GROUND
from pydsse.grid.network import compile_links, compile_network
from pydsse.opendss import builtin, diagnosis
from pydsse.opendss.buses import describe_absent, fitting_bases, read_buses
from pydsse.opendss.circuit import open_engine
from pydsse.opendss.controls import ControlSettings
from pydsse.opendss.devices import DEVICE_KINDS, read_devices, read_drawn_power
from pydsse.opendss.engine import Engine
from pydsse.opendss.network import SOURCE_KINDS, read_elements, read_sources


def read_feeder(script: str) -> Feeder:
    """`script` is a built-in feeder's name, or a path. Raises FeederError if it cannot be read or solved."""
    with open_engine(script, check=True) as engine:
        name = script if script in builtin.NAMES else engine.dss.Circuit.Name() or Path(script).stem
        nodes, voltages = engine.nodes(), engine.voltages()
        frequency = engine.dss.Solution.Frequency()
        devices = read_devices(engine)
        device_names = tuple(device.name for device in devices)
        if twice := [each for each, count in Counter(device_names).items() if count > 1]:
            raise FeederError(f"{twice[0]} is defined twice")
        drawn, device_nodes = read_drawn_power(engine, device_names, voltages)
        strangers, their_nodes = _read_strangers(engine)
        sources = compile_sources(read_sources(engine, voltages), len(nodes))
        if not sources.scaled.any():
            raise FeederError(f"{script} has no voltage source in service{diagnosis.why_no_source(engine)}")
        buses, phase, given_bases = read_buses(engine, nodes)
        settings = ControlSettings(engine, nodes)

        listed, absent = read_elements(engine)
        elements = Elements.of(listed)
        base_volts = fitting_bases(engine, elements, buses, phase, given_bases, voltages)

    controlled, regulators, capacitor_controls, switchgear = settings.joined_to(elements)
    network, terminals = compile_network(elements, controlled, phase)
    links, link_km = compile_links(elements, buses.of_node)
    branches = compile_branches(devices, len(nodes))
    energised = topology.find_energised(network, sources, branches) | (np.abs(voltages) > 1e-3 * base_volts)
    connected = np.concatenate([*device_nodes, *their_nodes, *(source.nodes for source in sources.each)])
    return Feeder(
        name=name,
        script=script,
        nodes=nodes,
        phase=phase,
        base_volts=base_volts,
        voltages=np.where(energised, voltages, 0),
        energised=energised,
        floating=topology.find_floating(network, sources, voltages, base_volts, buses.of_node),
        absent_nodes=describe_absent(absent, elements, base_volts),
        elements=elements,
        network=network,
        buses=replace(buses, links=links, link_km=link_km),
        terminals=terminals,
        sources=sources,
        ports=np.setdiff1d(connected, [GROUND]),
        devices=device_names,
        device_kind=np.array([device.kind for device in devices], str),
        device_kva=np.array([device.rated_kva for device in devices], np.float64),
        nominal_power=np.array([device.power for device in devices], np.complex128),
        drawn_power=drawn,
        branches=branches,
        controls=tuple(
            f"{'tap' if each.winding else 'status'}:{elements.names[each.element]}" for each in controlled
        ),
        controlled=controlled,
        state=state_of(elements, controlled),
        regulators=regulators,
        capacitor_controls=capacitor_controls,
        switchgear=switchgear,
        unmodelled=(*(device.name for device in devices if not device.modelled), *strangers),
        frequency=frequency,
    )


def _read_strangers(engine: Engine) -> tuple[list[str], list[np.ndarray]]:
    """The names and nodes of what injects current but has no P and Q of its own, such as a UPFC."""
    kinds = [kind for kind in engine.kinds("TPCClass") if kind not in (*DEVICE_KINDS, *SOURCE_KINDS)]
    found = {name: engine.conductors() for _, name in engine.members(*kinds)}
    return list(found), list(found.values())
