"""Every command and public function as users call it, files and start-up included, ranked by its distance from a floor.

A command's floor is a fresh Python that imports the libraries it needs, plus the floor of its work. That is what
pyarrow needs for the same tables, what OpenDSS needs to read the same script, and the time inside the solver.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import opendssdirect
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch

import pydsse
from pydsse.neural.estimator import NeuralEstimator
from pydsse.physics.posterior import Conditioner

DAY, WEEK, YEAR = 96, 672, 35_040
FEEDERS = {  # the script, and the longest input
    "4-bus": ("ieee/4Bus-DY-Bal/4Bus-DY-Bal.DSS", YEAR),
    "smartds-p1u": ("smartds-p1u/Master.dss", YEAR),
    "ieee8500": ("ieee/8500-Node/Master-unbal.dss", WEEK),
}
TABLES, SCRIPTS, NETWORKS = "typer, pandas, pyarrow.parquet", "opendssdirect", "torch"
MOST_NODES_FOR_DT = 1000


@dataclass(frozen=True)
class Timing:
    what: str
    seconds: float
    floor: float


def best_of(work: Callable[[], object], patience: float = 2.0) -> float:
    """The least of up to five runs, as many as fit into `patience` seconds."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < patience:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def process(*arguments: object) -> float:
    return best_of(partial(subprocess.run, list(map(str, arguments)), check=True, capture_output=True))


def command(*arguments: object) -> float:
    return process(Path(sys.executable).with_name("pydsse"), *arguments)


@cache
def start_up(*libraries: str) -> float:
    return process(sys.executable, "-c", f"import {', '.join(libraries)}")


@contextmanager
def solver_clock() -> Iterator[list[float]]:
    """Adds up the time in the native estimator and in a network's forward pass."""
    total = [0.0]

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start, result = time.perf_counter(), method(*arguments)
            total[0] += time.perf_counter() - start
            return result

        return call

    with (
        mock.patch.object(Conditioner, "solve", timed(Conditioner.solve)),
        mock.patch.object(NeuralEstimator, "_predict", timed(NeuralEstimator._predict)),
    ):
        yield total


def with_solver(work: Callable[[], object]) -> tuple[float, float]:
    """The seconds of a call, and those of them in the solver."""
    runs = []

    def run() -> None:
        with solver_clock() as solver:
            start, _ = time.perf_counter(), work()
        runs.append((time.perf_counter() - start, solver[0]))

    best_of(run)
    return min(runs)


def arrow_floor(readings: Path, estimates: Path) -> float:
    """pyarrow reads the one and writes the other, at its defaults or with no encoding, whichever is faster."""
    is_csv = readings.suffix == ".csv"
    read = pyarrow.csv.read_csv if is_csv else pyarrow.parquet.read_table
    table, plain = read(estimates), {"use_dictionary": ["time", "node"], "compression": "none"}
    writers = [pyarrow.parquet.write_table, partial(pyarrow.parquet.write_table, **plain)]
    writing = min(
        best_of(partial(write, table, "floor")) for write in ([pyarrow.csv.write_csv] if is_csv else writers)
    )
    return best_of(partial(read, readings)) + writing


def generating(name: str, script: Path, steps: int, reading: float) -> Timing:
    folder = Path(f"steps-{steps}")
    seconds = command(
        "generate", script, "--steps", steps, "--controls", "frozen", "--out", folder, "--force"
    )
    data = pydsse.load_dataset(folder)
    solving = best_of(partial(pydsse.power_flow, data.feeder, data.truth.power))
    writing = best_of(
        partial(Path("floor").write_bytes, bytes(sum(file.stat().st_size for file in folder.iterdir())))
    )
    pd.read_parquet(folder / "readings.parquet").to_csv(
        folder.with_suffix(".csv"), index=False, float_format="%.6g"
    )
    return Timing(
        f"generate, {name}, {steps:,} steps", seconds, start_up(TABLES, SCRIPTS) + reading + solving + writing
    )


def estimating(
    label: str, subject: str, readings: Path, libraries: tuple[str, ...], reading: float
) -> Iterator[Timing]:
    out = Path(f"out{readings.suffix}")
    seconds = command("estimate", subject, readings, "--out", out, "--force")
    floor = arrow_floor(readings, out)
    work = partial(pydsse.estimate_to_files, subject, readings, tables={"voltages": out}, force=True)
    whole, solver = with_solver(work)
    yield Timing(f"estimate, {label}", seconds, start_up(*libraries) + reading + floor + solver)
    if floor > 0.1:
        yield Timing(f"estimate_to_files outside the solver, {label}", whole - solver, reading + floor)


def timings(name: str, script: Path, longest: int) -> Iterator[Timing]:
    engine, feeder = opendssdirect.NewContext(), pydsse.load_feeder(script)
    reading = best_of(partial(engine.Text.Commands, ["clear", f'redirect "{script}"', "solve"]))
    yield Timing(f"load_feeder, {name}", best_of(partial(pydsse.load_feeder, script)), reading)
    yield Timing(f"inspect, {name}", command("inspect", script), start_up("typer", SCRIPTS) + reading)
    sizes = sorted({1, DAY, WEEK, longest})
    for steps in sizes:
        yield generating(name, script, steps, reading)

    subjects: dict[str, tuple[str, ...]] = {"wls": (TABLES,), "bayes": (TABLES,)}
    for kind in subjects:
        _, solver = with_solver(partial(pydsse.train, f"steps-{WEEK}", kind, out=kind, force=True))
        seconds = command("train", f"steps-{WEEK}", "--model", kind, "--out", kind, "--force")
        yield Timing(f"train {kind}, {name}, {WEEK} steps", seconds, start_up(TABLES) + solver)
    _, solver = with_solver(partial(pydsse.evaluate, ["wls", "bayes"]))
    yield Timing(f"evaluate both, {name}", command("evaluate", "wls", "bayes"), start_up(TABLES) + solver)
    if len(feeder.nodes) <= MOST_NODES_FOR_DT:
        pydsse.train(f"steps-{WEEK}", "dt", epochs=2, out="dt")  # training_step.py times its training
        subjects["dt"] = (TABLES, NETWORKS)
    subjects[str(script)] = (TABLES, SCRIPTS)

    for steps in (1, DAY, longest):
        parquet = Path(f"steps-{steps}/readings.parquet")
        for subject, libraries in subjects.items():
            is_feeder = SCRIPTS in libraries
            for readings in (parquet, Path(f"steps-{steps}.csv"))[: 1 + (subject == "wls")]:
                label = (
                    f"{'feeder' if is_feeder else subject}, {name}, {steps:,} steps, {readings.suffix[1:]}"
                )
                yield from estimating(label, subject, readings, libraries, reading * is_feeder)
        model, frame = pydsse.load_model("wls"), pd.read_parquet(parquet).set_index("time")
        yield Timing(
            f"estimate(DataFrame), wls, {name}, {steps:,} steps",
            *with_solver(partial(pydsse.estimate, model, frame)),
        )
    result = pydsse.estimate(model, frame)
    polar = best_of(lambda: (np.abs(result.voltages), np.angle(result.voltages)))
    yield Timing(f"to_frame, {name}, {longest:,} steps", best_of(partial(pydsse.to_frame, result)), polar)


def main() -> None:
    arguments, public = argparse.ArgumentParser(description=__doc__), os.environ.get("PYDSSE_PUBLIC_DATA")
    arguments.add_argument("--feeders", nargs="+", choices=FEEDERS, default=list(FEEDERS))
    arguments.add_argument(
        "--public-data", type=Path, default=public, required=not public, help="holds feeders/"
    )
    arguments.add_argument("--threads", type=int, default=os.cpu_count())
    given = arguments.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(given.threads)
    opendssdirect.Basic.AllowChangeDir(False)
    torch.set_num_threads(given.threads)
    pa.set_cpu_count(given.threads)

    rows = [Timing("--help", command("--help"), start_up("typer"))]
    for name in given.feeders:
        script = (given.public_data / "feeders" / FEEDERS[name][0]).resolve()
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            for row in timings(name, script, FEEDERS[name][1]):
                print(row, file=sys.stderr, flush=True)
                rows.append(row)
    print(f"| On {given.threads} threads | Seconds | Floor | Ratio |\n| --- | --- | --- | --- |")
    for row in sorted(rows, key=lambda row: -row.seconds / row.floor):
        print(f"| {row.what} | {row.seconds:.3g} | {row.floor:.3g} | {row.seconds / row.floor:.1f}× |")


if __name__ == "__main__":
    main()
