"""A random radial wye feeder that OpenDSS and power-grid-model can both express."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pydsse.errors import PydsseError
from pydsse.grid.feeder import Feeder
from pydsse.opendss.loading import load_feeder

KV = 12.47
SOURCE_PU = 1.03
SOURCE_MVA = 2000.0
SOURCE_R_OVER_X = 0.1
OHMS_A_KM = {"r1": 0.19, "x1": 0.39, "r0": 0.48, "x0": 1.2}
NANOFARADS_A_KM = {"c1": 10.0, "c0": 5.0}


@dataclass(frozen=True)
class Radial:
    """Bus 0 is the source, and line k feeds bus k + 1. Each loaded bus has a load on each phase."""

    feeder: Feeder
    parent: np.ndarray
    km: np.ndarray
    loaded: np.ndarray

    @property
    def load_ids(self) -> np.ndarray:
        return 2 * len(self.parent) + 2 + np.arange(len(self.loaded))

    def grid_model_input(self) -> dict[str, Any]:
        """The ids count the buses, then the lines, the source and the loads."""
        buses = len(self.parent) + 1
        power = 1000 * self.feeder.nominal_power.reshape(-1, 3)
        by_length = {name: ohms * self.km for name, ohms in OHMS_A_KM.items()}
        by_length |= {name: 1e-9 * nanofarads * self.km for name, nanofarads in NANOFARADS_A_KM.items()}
        lines = {
            "from_node": self.parent,
            "to_node": np.arange(1, buses),
            "from_status": 1,
            "to_status": 1,
            "tan1": 0,
            "tan0": 0,
        }
        source = {"u_ref": SOURCE_PU, "sk": 1e6 * SOURCE_MVA, "rx_ratio": SOURCE_R_OVER_X, "z01_ratio": 1}
        return {
            "node": records("node", np.arange(buses), u_rated=1000 * KV),
            "line": records("line", buses + np.arange(buses - 1), **lines, **by_length),
            "source": records("source", np.array([2 * buses - 1]), node=0, status=1, **source),
            "asym_load": records(
                "asym_load",
                self.load_ids,
                node=self.loaded,
                status=1,
                type=0,
                p_specified=power.real,
                q_specified=power.imag,
            ),
        }


def grid_model() -> Any:
    try:
        import power_grid_model.errors
    except ImportError:
        raise PydsseError("this benchmark needs its peer: pip install power-grid-model") from None
    return power_grid_model


def records(component: str, ids: np.ndarray, **columns: Any) -> np.ndarray:
    array = grid_model().initialize_array("input", component, len(ids))
    for name, values in {"id": ids, **columns}.items():
        array[name] = values
    return array


@contextmanager
def radial_feeder(nodes: int, seed: int = 0) -> Iterator[Radial]:
    """Two buses in three are loaded, with 5 MW in all, and the far end drops by about 5%."""
    random = np.random.default_rng(seed)
    buses = round(nodes / 3)
    fed = np.arange(1, buses)
    parent = np.where(random.random(buses - 1) < 0.7, fed - 1, random.integers(fed // 2, fed))
    loaded = np.sort(random.choice(fed, 2 * buses // 3, replace=False))
    kw = random.uniform(0.3, 1.7, (len(loaded), 3)) * 5000 / (3 * len(loaded))
    km = random.uniform(0.5, 1.5, buses - 1)
    carried = np.bincount(loaded, kw.sum(axis=1), buses)
    drop = np.zeros(buses)
    for bus in fed[::-1]:
        carried[parent[bus - 1]] += carried[bus]
    for bus in fed:
        drop[bus] = drop[parent[bus - 1]] + km[bus - 1] * carried[bus] * (
            OHMS_A_KM["r1"] + 0.4 * OHMS_A_KM["x1"]
        ) / (1000 * KV**2)
    km *= 0.05 / drop.max()

    x = KV**2 / SOURCE_MVA / (1 + SOURCE_R_OVER_X**2) ** 0.5
    per_km = " ".join(f"{name}={value}" for name, value in (OHMS_A_KM | NANOFARADS_A_KM).items())
    script = [
        f"new circuit.radial bus1=b0 basekv={KV} pu={SOURCE_PU} r1={x * SOURCE_R_OVER_X} x1={x} r0={x * SOURCE_R_OVER_X} x0={x}",
        *(
            f"new line.l{bus} bus1=b{parent[bus - 1]} bus2=b{bus} {per_km} length={km[bus - 1]}"
            for bus in fed
        ),
        *(
            f"new load.b{bus}{'abc'[phase]} bus1=b{bus}.{phase + 1} phases=1 kv={KV / 3**0.5} kw={p} kvar={0.4 * p} vminpu=0.6 vmaxpu=1.4"
            for bus, row in zip(loaded, kw, strict=True)
            for phase, p in enumerate(row)
        ),
        f"set voltagebases=[{KV}]",
        "calcvoltagebases",
    ]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "radial.dss")).write_text("\n".join(script), encoding="utf-8")
        yield Radial(load_feeder(path), parent, km, loaded)
