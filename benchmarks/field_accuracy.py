"""SCADA at the head and smart meters at the customers, on simulated field cases; and a laboratory's real meters."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from study import Study, parser

import pydsse
from pydsse.estimator.interface import Estimate

FEEDERS = {
    "smartds-p1u": "smartds-p1u/Master.dss",
    "IEEE123Switches": "ieee/123Bus/IEEE123Switches.dss",
    "iowa240": "iowa240/Master.dss",
    "ckt5": "epri-ckt5/Master_ckt5.dss",
}
SCORED_STEPS = 576  # the last two days of fourteen
ENERGISED_PU = 0.6
SIGMAS = {"95%": 1.96, "50%": 0.674}
HEADER = [
    "Feeder",
    "Readings",
    "Script",
    "MAE",
    "Volts inside",
    "kW inside",
    "Channels ever suspected",
    "CPU (s)",
]


def simulated(study: Study, public: Path, name: str) -> Path:
    case = study.folder / name
    if not (case / "truth/v_pu.parquet").exists():
        arguments = [public / "tools/fieldcase.py", public / "feeders" / FEEDERS[name], case]
        subprocess.run([sys.executable, *arguments, "--seed", str(study.seed)], check=True)
    return case


def from_all_meters(script: Path, case: Path) -> Estimate:
    return pydsse.estimate(script, [case / "scada.parquet", case / "ami.parquet"], case / "sensors.csv")


def from_scada_alone(script: Path, case: Path) -> Estimate:
    """The scored steps, after training on every meter before them."""
    scada, meters = (pd.read_parquet(case / f"{name}.parquet") for name in ("scada", "ami"))
    cut = scada["time"].iloc[-SCORED_STEPS - 1]
    history = [table[table["time"] <= cut] for table in (scada, meters)]
    model = pydsse.train(
        model="bayes",
        feeder=script,
        readings=history,
        sensors=case / "sensors.csv",
        out=case / "model",
        force=True,
    )
    return pydsse.estimate(model, scada[scada["time"] > cut])


def inside(error: np.ndarray, sigma: np.ndarray) -> str:
    return " / ".join(f"{(np.abs(error) <= each * sigma).mean():.1%}" for each in SIGMAS.values())


def scores(found: Estimate, case: Path) -> list[str]:
    assert found.v_sigma is not None and found.power is not None and found.p_sigma is not None
    assert found.suspects is not None
    volts, kw = (pd.read_parquet(case / f"truth/{name}.parquet")[-SCORED_STEPS:] for name in ("v_pu", "kw"))
    volts = volts.loc[:, volts.max() > ENERGISED_PU]
    rows = found.time.get_indexer(volts.index)
    nodes = np.ix_(rows, pd.Index(found.nodes).get_indexer(volts.columns))
    devices = np.ix_(rows, pd.Index(found.devices).get_indexer(kw.columns))
    error = (np.abs(found.voltages) / found.feeder.base_volts)[nodes] - volts.to_numpy()
    return [
        f"{1e4 * np.abs(error).mean():.1f}",
        inside(error, (found.v_sigma / found.feeder.base_volts)[nodes]),
        inside(found.power.real[devices] - kw.to_numpy(), found.p_sigma[devices]),
        str(found.suspects["channel"].nunique()),
    ]


def field_rows(study: Study, public: Path, name: str) -> Iterator[list[str]]:
    case = simulated(study, public, name)
    for readings, run in (("all meters", from_all_meters), ("live", from_scada_alone)):
        for label, script in (
            ("wrong", public / "feeders" / FEEDERS[name]),
            ("right", case / "truth/Real.dss"),
        ):
            start = time.process_time()
            found = run(script, case)
            seconds = time.process_time() - start
            yield [name, readings, label, *scores(found, case), f"{seconds:.0f}"]


def laboratory_rows(folder: Path) -> Iterator[list[str]]:
    """Each bus's three voltages are hidden in turn, and compared with what its meters read."""
    readings = pd.read_csv(folder / "readings.csv", index_col=0, parse_dates=True)
    for bus in ("mid", "end"):
        hidden = [f"v:{bus}.{phase}" for phase in (1, 2, 3)]
        found = pydsse.estimate(folder / "Master.dss", readings.drop(columns=hidden))
        assert found.v_sigma is not None and found.suspects is not None
        nodes = [found.nodes.index(name.removeprefix("v:")) for name in hidden]
        error = np.abs(found.voltages[:, nodes]) - readings[hidden].to_numpy()
        suspected = len(found.suspects) / readings.drop(columns=hidden).size
        yield [
            bus,
            f"{np.sqrt(np.mean(error**2)):.2f}",
            inside(error, found.v_sigma[:, nodes]),
            f"{suspected:.2%}",
        ]


def public_parser(description: str | None, folder: str) -> argparse.ArgumentParser:
    arguments, public = parser(description, folder), os.environ.get("PYDSSE_PUBLIC_DATA")
    arguments.add_argument("--feeders", nargs="+", choices=FEEDERS, default=list(FEEDERS))
    arguments.add_argument("--public-data", type=Path, default=public, required=not public)
    return arguments


def main() -> None:
    given = public_parser(__doc__, "field").parse_args()
    study = Study(given.out, given.seed, "cpu")
    study.folder.mkdir(parents=True, exist_ok=True)
    study.table(
        "Real meters",
        ["Hidden bus", "RMS error (V)", "Inside", "Readings suspected"],
        laboratory_rows(given.public_data / "readings/syslab"),
    )
    rows = [row for name in given.feeders for row in field_rows(study, given.public_data, name)]
    study.table("Field cases: MAE in 1e-4 pu, and the shares inside the 95% / 50% intervals", HEADER, rows)


if __name__ == "__main__":
    main()
