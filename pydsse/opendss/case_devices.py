"""Devices and sources as OpenDSS commands, set so that they draw and give what they do at given voltages."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pydsse.grid import laws
from pydsse.grid.devices import Source
from pydsse.grid.feeder import Feeder
from pydsse.grid.matrices import GROUND
from pydsse.opendss.case_elements import Writer, figures, quoted, sequences

_A = np.exp(2j * np.pi / 3)
_SEQUENCES = {"positive": -1, "negative": 1, "zero": 0}
_NEGLIGIBLE = 1e-8  # a share of a source's voltage
_SMALL_REMAINDER = 1e-3  # a share of the largest


class _Model(NamedTuple):
    """The properties that give a device a law."""

    law: laws.Law
    properties: str
    is_delta: bool = False  # a one-phase generator's law depends on it


def _load_models(law: np.ndarray) -> Iterator[_Model]:
    low, minimum, maximum = law[:3].tolist()
    in_band = law[3:-3].reshape(4, 2, 3)[2]
    cvr, zipv = (in_band.argmax(axis=1) + law[-3:-1]).tolist(), [*in_band[:, ::-1].ravel().tolist(), law[-1]]
    own = {4: f" cvrwatts={cvr[0]:.13g} cvrvars={cvr[1]:.13g}", 8: f" zipv=[{figures(zipv)}]"}
    for model in (1, 2, 3, 5, 6, 7, 4, 8):
        properties = (
            f"model={model}{own.get(model, '')} vlowpu={low:.13g} vminpu={minimum:.13g} vmaxpu={maximum:.13g}"
        )
        yield _Model(laws.load_law(model, low, minimum, maximum, cvr, zipv), properties)


def _generator_models(law: np.ndarray) -> Iterator[_Model]:
    minimum, maximum = law[1:3].tolist()
    for is_delta, model in itertools.product((False, True), (1, 2, 4, 5, 7)):
        properties = f"model={model} vminpu={minimum:.13g} vmaxpu={maximum:.13g}"
        yield _Model(laws.source_law(model, minimum, maximum, False, is_delta), properties, is_delta)


def _model(law: np.ndarray, is_load: bool) -> _Model:
    """Constant power, for a law that a Generator cannot have."""
    models = _load_models(law) if is_load else _generator_models(law)
    usual = next(_generator_models(np.array(laws.CONSTANT_POWER)))
    return next((each for each in models if np.allclose(each.law, law, rtol=1e-12, atol=1e-12)), usual)


class Devices:
    """`power` is the kVA that each draws. Loads stay loads, and all others become generators."""

    def __init__(self, feeder: Feeder, voltages: np.ndarray, power: np.ndarray) -> None:
        branches, self._feeder = feeder.branches, feeder
        keys = list(zip(branches.law.tolist(), feeder.loads[branches.device].tolist(), strict=True))
        known = {key: _model(branches.laws[key[0]], key[1]) for key in set(keys)}
        self._models = [known[key] for key in keys]
        across = np.append(voltages, 0)[branches.ends] @ [1, -1]
        table = np.array([each.law for each in self._models]).reshape(-1, laws.LAW_SIZE)
        shares = laws.response(table, np.abs(across) / branches.base_volts)
        shares /= np.bincount(branches.device)[branches.device]
        p, q = (np.bincount(branches.device, each, len(power)) for each in shares)
        self._is_dead = (p == 0) & (q == 0)
        set_points = power.real / np.where(p, p, 1) + 1j * power.imag / np.where(q, q, 1)
        self._set_points = np.where(self._is_dead, feeder.nominal_power, set_points)

        own = set_points[branches.device]
        drawn = 1000 * (own.real * shares[0] + 1j * own.imag * shares[1])
        amperes = np.divide(drawn, across, out=np.zeros_like(drawn), where=across != 0).conj()
        currents = np.zeros(len(voltages) + 1, complex)
        np.add.at(currents, branches.ends, amperes[:, None] * [1, -1])
        self.currents = currents[:-1]  # that they draw at each node

    def commands(self, writer: Writer) -> Iterator[str]:
        feeder, branches = self._feeder, self._feeder.branches
        first = np.searchsorted(branches.device, np.arange(len(feeder.devices) + 1)).tolist()
        wiring = np.where(branches.ends == len(feeder.nodes), GROUND, branches.ends)
        for k, name in enumerate(feeder.devices):
            ends, model = wiring[first[k] : first[k + 1]], self._models[first[k]]
            phases = len(ends)
            is_delta = bool(ends[0, 1] != ends[-1, 1]) or (phases == 1 and model.is_delta)
            nodes = ends[:, 0] if is_delta and phases > 2 else [*ends[:, 0], ends[-1, 1]]
            kv = branches.base_volts[first[k]] / 1000 * (3**0.5 if phases in (2, 3) and not is_delta else 1)
            kind, power, remark = feeder.device_kind[k], self._set_points[k], ""
            if kind != "load":
                name, power = (
                    name if kind == "generator" else f"generator.{name.replace('.', '_', 1)}",
                    -power,
                )
            if self._is_dead[k]:
                remark = (
                    f"{'' if kind == 'load' else ' enabled=no'} ! without supply, and at the script's power"
                )
            yield (
                f"new {quoted(name)} phases={phases} bus1={writer.bus(nodes)} conn={'delta' if is_delta else 'wye'} "
                f"kv={kv:.13g} {model.properties} kw={power.real:.10g} kvar={power.imag:.10g}{remark}"
            )


def source_commands(feeder: Feeder, writer: Writer, injected: np.ndarray) -> Iterator[str]:
    """The circuit and its sources, whose Norton currents add up to `injected`.

    A Vsource is balanced, so an Isource beside it gives each phase the rest.
    """
    scaled, fixed = feeder.sources.scaled, feeder.sources.fixed
    level = np.vdot(scaled, injected - fixed) / np.vdot(scaled, scaled)
    for k, source in enumerate(each for each in feeder.sources.each if each.kind == "vsource"):
        name = source.name if k else f"circuit.{feeder.name}"
        yield f"new {quoted(name)} {_vsource(feeder, writer, source, level)}"
    rest = injected - level * scaled
    for node in np.flatnonzero(_is_driven(feeder) & (np.abs(rest) > _NEGLIGIBLE * np.abs(scaled))):
        yield _isource(writer, "at" if fixed[node] else "unbalance", int(node), rest[node])


def remainder_commands(
    feeder: Feeder, writer: Writer, injected: np.ndarray, voltages: np.ndarray
) -> Iterator[str]:
    """For the buses whose currents balance least."""
    rest, bus = injected * ~_is_driven(feeder), feeder.buses.of_node
    va = np.abs(rest * voltages)
    yield "! The estimate divides some power among the phases a little otherwise than the loads' models do."
    for node in np.flatnonzero(np.isin(bus, bus[va > _SMALL_REMAINDER * va.max()]) & (rest != 0)):
        yield _isource(writer, "remainder", int(node), rest[node])


def _is_driven(feeder: Feeder) -> np.ndarray:
    return (feeder.sources.scaled != 0) | (feeder.sources.fixed != 0)


def _isource(writer: Writer, purpose: str, node: int, amperes: complex) -> str:
    name = quoted(f"isource.{purpose}_{writer.nodes[node].replace('.', '_')}")
    phasor = f"amps={abs(amperes):.13g} angle={np.angle(amperes, deg=True):.13g}"
    return f"new {name} phases=1 bus1={writer.bus([node])} {phasor}"


def _vsource(feeder: Feeder, writer: Writer, source: Source, level: complex) -> str:
    phases = len(source.nodes)
    if phases % 2 == 0 and np.allclose(source.primitive[0, 0], -source.primitive[0, phases // 2]):
        phases //= 2  # the others are its second terminal
    nodes, ohms = source.nodes[:phases], np.linalg.inv(source.primitive[:phases, :phases])
    volts, turns = ohms @ source.current[:phases], np.arange(phases) / phases
    sequence = max(
        _SEQUENCES, key=lambda name: abs(np.vdot(np.exp(2j * np.pi * _SEQUENCES[name] * turns), volts))
    )
    if phases == 3:
        zero, positive, negative = (ohms[0] @ _A ** (-order * np.arange(3)) for order in range(3))
    else:
        positive, zero = sequences(ohms)
        negative = positive
    impedances = {"z1": positive, "z0": zero, "z2": negative}
    base_volts, first = feeder.base_volts[nodes.max()], level * volts[0]
    kv = base_volts / 1000 * (2 * np.sin(np.pi / phases) if phases > 1 else 1)
    back = source.nodes[phases:] if phases < len(source.nodes) else [GROUND] * phases
    return (
        f"phases={phases} bus1={writer.bus(nodes)} bus2={writer.bus(back, nodes.max())} basekv={kv:.13g} "
        f"pu={abs(first) / base_volts:.13g} angle={np.angle(first, deg=True):.13g} sequence={sequence} "
        + " ".join(f"{name}=[{figures([value.real, value.imag])}]" for name, value in impedances.items())
    )
