"""Reads an OpenDSS model into a Feeder."""

from pathlib import Path

import numpy as np

from pydsse.errors import FeederError
from pydsse.grid.feeder import Feeder
from pydsse.opendss import builtin, controls, devices, network, topology
from pydsse.opendss.circuit import open_engine
from pydsse.opendss.engine import Engine


def read_feeder(script: str) -> Feeder:
    """`script` is a built-in feeder's name, or a path."""
    with open_engine(script) as engine:
        nodes, voltages = engine.nodes(), engine.voltages()
        found = devices.read_devices(engine)
        names = tuple(device.name for device in found)
        if len(set(names)) < len(names):
            raise FeederError(f"{next(name for name in names if names.count(name) > 1)} is defined twice")
        ports, others = _ports_and_other_devices(engine)
        drawn = read_drawn_power(engine, names, voltages)
        branches = devices.branches_of(found, len(nodes))
        sources = network.read_sources(engine, voltages)
        if not sources.scaled.any():
            raise FeederError(f"{script} has no voltage source in service")
        elements = network.read_elements(engine)
        buses = topology.read_buses(engine, nodes, elements.values())
        base_volts = topology.read_base_volts(engine, buses, voltages)
        name = script if script in builtin.NAMES else engine.dss.Circuit.Name() or Path(script).stem

        movable = controls.find_controls(engine)
        state = np.array([control.read(engine) for control in movable], dtype=np.float64)
        regulators = controls.read_regulators(engine, movable, len(nodes))
        terms = [
            (movable[k].element, k, order, term)
            for k, order, term in controls.sample_terms(engine, movable, state)
        ]

    admittance, terminals = network.admittance_and_terminals(nodes, elements, terms)
    energised = topology.find_energised(admittance, sources, branches) | (
        np.abs(voltages) > 1e-3 * base_volts
    )
    return Feeder(
        name=name,
        script=script,
        nodes=nodes,
        base_volts=base_volts,
        voltages=np.where(energised, voltages, 0),
        energised=energised,
        floating=topology.find_floating(admittance, sources, voltages, base_volts),
        network=admittance,
        buses=buses,
        terminals=terminals,
        sources=sources,
        ports=ports,
        devices=names,
        nominal_power=np.array([device.power for device in found], dtype=np.complex128),
        drawn_power=drawn,
        branches=branches,
        controls=tuple(control.name for control in movable),
        state=state,
        regulators=regulators,
        unmodelled=(*(device.name for device in found if not device.modelled), *others),
    )


def _ports_and_other_devices(engine: Engine) -> tuple[np.ndarray, list[str]]:
    ports, others = set(), []
    for name in engine.elements("TPCClass"):
        ports.update(engine.conductors().tolist())
        if name.split(".")[0] not in (*devices.KINDS, "vsource", "isource"):
            others.append(name)
    return np.array(sorted(ports - {-1}), dtype=np.int64), others


def read_drawn_power(engine: Engine, names: tuple[str, ...], voltages: np.ndarray) -> np.ndarray:
    with_ground, drawn = np.append(voltages, 0), np.zeros(len(names), np.complex128)
    for k, name in enumerate(names):
        engine.activate(name)
        drawn[k] = np.vdot(engine.currents(), with_ground[engine.conductors()]) / 1000
    return drawn
