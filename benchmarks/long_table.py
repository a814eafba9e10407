"""Reading a smart-meter export in long form, against pyarrow's own time for the same file, and the memory it takes.

Each reading runs in a fresh process. The meters are on a made-up feeder, and miss 2% of their readings in
stretches of four hours.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import pydsse
from pydsse.tables.plausibility import read_plausible

PER_DAY = 96
STRETCH = 16
METERS_A_BUS = 10


def write_case(folder: Path, meters: int, days: int, suffix: str) -> None:
    lines = ["new circuit.c basekv=12.47 bus1=b0"]
    for bus in range(1, meters // METERS_A_BUS + 2):
        lines.append(f"new line.l{bus} bus1=b{bus // 2} bus2=b{bus} length=0.05 units=km")
    for k in range(meters):
        lines.append(f"new load.h{k} bus1=b{k // METERS_A_BUS + 1}.{k % 3 + 1} phases=1 kv=7.2 kw=2")
    (folder / "Master.dss").write_text("\n".join([*lines, "set voltagebases=[12.47]", "calcvoltagebases"]))
    names = pa.array([f"M{k:08}" for k in range(meters)])
    pd.DataFrame({"meter": names, "load": [f"h{k}" for k in range(meters)]}).to_csv(
        folder / "map.csv", index=False
    )

    kinds = {"meter": pa.string(), "time": pa.timestamp("s"), "kwh": pa.float64(), "v": pa.float64()}
    writer = pyarrow.parquet.ParquetWriter if suffix == "parquet" else pyarrow.csv.CSVWriter
    random = np.random.default_rng(0)
    with writer(folder / f"ami.{suffix}", pa.schema(kinds)) as file:
        for first in range(0, days, 4):
            steps = PER_DAY * min(4, days - first)
            heard = np.repeat(random.random((steps // STRETCH, meters)) > 0.02, STRETCH, axis=0)
            step, meter = np.nonzero(heard)
            stamps = np.datetime64("2025-01-01", "s") + 900 * (first * PER_DAY + step + 1)
            energy = random.lognormal(-1, 0.5, len(step)).round(3)
            volts = random.normal(7150, 20, len(step)).round(1)
            file.write_table(pa.table([names.take(meter), stamps, energy, volts], names=list(kinds)))


def measure(reader: str, path: Path) -> dict[str, float]:
    feeder = pydsse.load_feeder(path.with_name("Master.dss"))
    wall, processor = time.perf_counter(), time.process_time()
    if reader == "pyarrow":
        rows = len((pyarrow.parquet.read_table if path.suffix == ".parquet" else pyarrow.csv.read_csv)(path))
    else:
        with warnings.catch_warnings(action="ignore", category=pydsse.PydsseWarning):
            readings = read_plausible(path, feeder, path.with_name("map.csv"), None)
    wall, processor = time.perf_counter() - wall, time.process_time() - processor
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    if reader == "pydsse":
        rows = int(readings.counts[readings.sensors.channels.of("v")].sum())
    return {"rows": rows, "seconds": wall, "processor seconds": processor, "peak GB": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--meters", type=int, default=3000)
    parser.add_argument("--days", type=int, default=365)
    parser.add_argument("--format", choices=["parquet", "csv"], default="parquet")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(measure(options.child[0], Path(options.child[1]))))
        return
    with tempfile.TemporaryDirectory() as folder:
        write_case(Path(folder), options.meters, options.days, options.format)
        results = {}
        for reader in ("pyarrow", "pydsse"):
            command = [sys.executable, __file__, "--child", reader, f"{folder}/ami.{options.format}"]
            results[reader] = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    table = pd.DataFrame(results)
    if table.loc["rows"].nunique() != 1:
        raise SystemExit(f"the readers disagree:\n{table}")
    print(table.assign(ratio=table["pydsse"] / table["pyarrow"]).to_string(float_format="{:,.2f}".format))


if __name__ == "__main__":
    main()
