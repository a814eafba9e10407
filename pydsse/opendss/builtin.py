"""The IEEE test feeders that ship in the package.

Each has a table of its figures, ieee/NAME.toml, and the Feeder that OpenDSS makes of it,
ieee/NAME.safetensors, which loads at once and needs no OpenDSS. After changing a table or the
Feeder class, run `python -m pydsse.opendss.store_builtins`.
"""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydsse.grid.feeder import Feeder
from pydsse.storage.records import read_record

NAMES = ("ieee13", "ieee34", "ieee37", "ieee123")
_FOLDER = Path(__file__).with_name("ieee")
_MODELS = {"PQ": 1, "Z": 2, "CVR": 4, "I": 5}
_RADIANS_PER_SECOND = 377.0  # the rounding that the reference OpenDSS models use for 60 Hz


def stored_path(name: str) -> Path:
    return _FOLDER / f"{name}.safetensors"


def stored(name: str) -> Feeder:
    return read_record(Feeder, stored_path(name))


def commands(name: str) -> Iterator[str]:
    """The feeder as an OpenDSS script."""
    data = tomllib.loads((_FOLDER / f"{name}.toml").read_text(encoding="utf-8"))
    yield "set defaultbasefrequency=60"
    yield f"new circuit.{name} {_properties(data['source'])}"
    for code, figures in data["configurations"].items():
        if "b" in figures:
            figures["c"] = [[1000 * b / _RADIANS_PER_SECOND for b in row] for row in figures.pop("b")]
        matrices = (
            f"{key}matrix=[{' | '.join(' '.join(map(repr, row)) for row in m)}]" for key, m in figures.items()
        )
        yield f"new linecode.{code} nphases={len(figures['r'])} units=mi {' '.join(matrices)}"
    for unit, start, end, phases, conns, kv1, kv2, kva, r, x in _rows(data["transformers"]):
        count, nodes = (3, "") if phases == "abc" else (1, _nodes(phases))
        connections = " ".join({"Y": "wye", "D": "delta"}[letter] for letter in conns)
        extra = " ppm=0" if unit in data.get("without_antifloat", ()) else ""
        yield (
            f"new transformer.{unit} phases={count} buses=[{start}{nodes} {end}{nodes}] conns=[{connections}] "
            f"kvs=[{kv1} {kv2}] kvas=[{kva} {kva}] %loadloss={r} xhl={x}{extra}"
        )
    for unit, volts, band, pt, ct, r, x in _rows(data["regulators"]):
        yield f"new regcontrol.{unit} transformer={unit} winding=2 vreg={volts} band={band} ptratio={pt} ctprim={ct} r={r} x={x}"
    for line, start, end, phases, code, feet in _rows(data["segments"]):
        yield f"new {_line(line, start, end, phases)} linecode={code} length={feet} units=ft"
    for line, start, end, phases, ohms, switch in _rows(data.get("ties", "")):
        yield f"new {_line(line, start, end, phases)} switch={switch} r1={ohms} r0={ohms} x1=0 x0=0 c1=0 c0=0 length=1"
    for bank, bus, phases, kv, kvar in _rows(data.get("capacitors", "")):
        yield f"new capacitor.{bank} bus1={bus}{_nodes(phases)} phases={len(phases)} kv={kv} kvar={kvar}"
    for load, bus, phases, kind, kv, kw, kvar in _rows(data["loads"]):
        connection, model = kind.split("-")
        yield (
            f"new load.{load} bus1={bus}{_nodes(phases)} phases={3 if phases == 'abc' else 1} "
            f"conn={'delta' if connection == 'D' else 'wye'} model={_MODELS[model]} kv={kv} kw={kw} kvar={kvar} "
            f"vminpu={data.get('load_vminpu', 0.95)}"
        )
    yield f"set voltagebases={data['levels_kv']}"
    yield "calcvoltagebases"
    for entry in data["coordinates"].split():
        bus, x, y = entry.replace("=", ",").split(",")
        yield f"setbusxy bus={bus} x={x} y={y}"


def _rows(table: str) -> list[list[str]]:
    """The first line is a heading. A line may hold several rows, between bars."""
    return [row.split() for line in table.splitlines()[1:] for row in line.split("|")]


def _nodes(phases: str) -> str:
    return "".join(f".{'abc'.index(phase) + 1}" for phase in phases)


def _line(name: str, start: str, end: str, phases: str) -> str:
    return f"line.{name} phases={len(phases)} bus1={start}{_nodes(phases)} bus2={end}{_nodes(phases)}"


def _properties(values: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())
