"""The time that `pydsse fleet` takes to train and estimate many feeders, by the number of workers."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

import pydsse
from pydsse.opendss import builtin

HISTORY_STEPS, STEPS = 7 * 96, 96  # a week and a day, at 15 minutes


def write_fleet(folder: Path, count: int) -> Path:
    """The four IEEE feeders in turn, as OpenDSS scripts, each with readings of its own."""
    rows = []
    for k in range(count):
        model = builtin.NAMES[k % len(builtin.NAMES)]
        (home := folder / f"{model}-{k}").mkdir()
        (home / "Master.dss").write_text("\n".join(builtin.commands(model)), encoding="utf-8")
        data = pydsse.generate(
            model,
            steps=HISTORY_STEPS + STEPS,
            controls="frozen",
            missing=0.1,
            seed=k,
            out=folder / "data",
            force=True,
        )
        readings = pd.read_parquet(data.path / "readings.parquet")
        readings[:HISTORY_STEPS].to_parquet(home / "history.parquet")
        readings[HISTORY_STEPS:].to_parquet(home / "readings.parquet")
        shutil.copy(data.path / "sensors.csv", home)
        files = {"feeder": "Master.dss", "readings": "readings.parquet", "history": "history.parquet"}
        rows.append({key: home / name for key, name in (files | {"sensors": "sensors.csv"}).items()})
    pd.DataFrame(rows).to_csv(folder / "fleet.csv", index=False)
    return folder / "fleet.csv"


def seconds(manifest: Path, workers: int, expected: str, *options: str) -> float:
    """Of the whole command, from Python's start to the cluster's end."""
    command = [
        sys.executable,
        "-P",
        "-c",
        "from pydsse.cli.main import main; main()",
        "fleet",
        str(manifest),
        "--json",
    ]
    command += ["--workers", str(workers), "--out", str(manifest.parent / f"out-{workers}"), *options]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    elapsed = time.perf_counter() - start
    if done.returncode or {row["status"] for row in json.loads(done.stdout)} != {expected}:
        sys.exit(f"not every feeder was {expected}: {done.stderr}")
    return elapsed


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--feeders", type=int, default=200)
    arguments.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    given = arguments.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        manifest = write_fleet(Path(folder), given.feeders)
        print(
            "| Workers | Train and estimate (s) | Feeders a minute | Estimate again (s) | Nothing changed (s) |"
        )
        print("| --- | --- | --- | --- | --- |")
        for workers in given.workers:
            first = seconds(manifest, workers, "estimated")
            unchanged = seconds(manifest, workers, "unchanged")
            again = seconds(manifest, workers, "estimated", "--limits", "0.94,1.06")  # keeps the models
            rate = 60 * given.feeders / first
            print(f"| {workers} | {first:.1f} | {rate:.0f} | {again:.1f} | {unchanged:.1f} |", flush=True)


if __name__ == "__main__":
    main()
