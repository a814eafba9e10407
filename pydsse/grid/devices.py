"""What draws or gives power: loads, generators, PV, storage and sources."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pydsse.grid import laws
from pydsse.grid.matrices import GROUND, Block, Entries, ReadOnly, SwitchedMatrix, assemble


@dataclass(frozen=True)
class Device:
    """Something with a set point of P and Q."""

    name: str
    kind: str  # load, generator, pvsystem, storage, or another class of OpenDSS
    power: complex  # the kVA set point, consumption positive
    fixed_q: bool  # its kvar ignores multipliers and shapes
    ends: list[tuple[int, int]]  # the nodes of each branch
    base_volts: float
    law: laws.Law
    modelled: bool  # the law is all there is to it
    rated_kva: float = np.nan  # a load has none


@dataclass(frozen=True, eq=False, repr=False)
class Branches(ReadOnly):
    """The two-terminal branches that share each device's power equally."""

    device: np.ndarray
    ends: np.ndarray  # (branches, 2) nodes; len(nodes) is the ground
    base_volts: np.ndarray
    law: np.ndarray  # a row of `laws`
    laws: np.ndarray  # see grid.laws


@dataclass(frozen=True, eq=False, repr=False)
class Source(ReadOnly):
    """A Norton equivalent, which injects  current − primitive · V  amperes at its conductors' nodes."""

    name: str
    kind: str  # vsource or isource
    nodes: np.ndarray
    primitive: np.ndarray
    current: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Sources(ReadOnly):
    """All sources together inject  scaled · source + fixed − admittance · V  amperes."""

    admittance: SwitchedMatrix
    scaled: np.ndarray  # (nodes,) from Vsources
    fixed: np.ndarray  # (nodes,) from Isources
    each: tuple[Source, ...] = ()


def compile_branches(devices: Sequence[Device], node_count: int) -> Branches:
    """Devices with the same law share a row of the table of laws."""
    known = {law: k for k, law in enumerate(dict.fromkeys(device.law for device in devices))}
    owner = np.repeat(np.arange(len(devices)), [len(device.ends) for device in devices])
    ends = np.array([pair for device in devices for pair in device.ends], dtype=np.int64).reshape(-1, 2)
    return Branches(
        device=owner,
        ends=np.where(ends == GROUND, node_count, ends),
        base_volts=np.array([device.base_volts for device in devices])[owner],
        law=np.array([known[device.law] for device in devices], dtype=np.int64)[owner],
        laws=np.array(list(known), dtype=np.float64).reshape(-1, laws.LAW_SIZE),
    )


def compile_sources(sources: Sequence[Source], node_count: int) -> Sources:
    """Sums the Norton equivalents at the nodes."""
    scaled, fixed = np.zeros((2, node_count + 1), np.complex128)
    for source in sources:
        np.add.at(scaled if source.kind == "vsource" else fixed, source.nodes, source.current)
    blocks = [Block(source.nodes, source.nodes, source.primitive) for source in sources]
    admittance = assemble((node_count, node_count), Entries.of(blocks))
    return Sources(admittance, scaled[:GROUND], fixed[:GROUND], tuple(sources))
