"""What `validate` says of the field cases, beside the true errors that it cannot see; and of a laboratory's real meters."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from field_accuracy import FEEDERS, SIGMAS, public_parser, simulated
from study import Study

import pydsse
from pydsse.calibration.validation import Validation

SAID = ["Test", "MAE", "Power flow's MAE", "RMS", "Meters' own RMS", "Inside 95%"]
TRUE = ["True RMS", "True meters' RMS", "Truth inside 95%", "CPU (s)"]


def said(validation: Validation, test: str) -> list[str]:
    scores = validation.scores.set_index(["test", "method"])
    ours, plain = scores.loc[test, "estimate"], scores.loc[test, "power flow"]
    errors = (ours["mae_pu"], plain["mae_pu"], ours["rmse_pu"], ours["meters_own_pu"])
    return [test, *(f"{1e4 * each:.1f}" for each in errors), f"{ours['inside_95']:.1%}"]


def true(validation: Validation, test: str, case: Path) -> list[str]:
    """At the meters that read to ground, since the case holds no angles."""
    found, feeder = validation.predictions[test], validation.feeder
    assert found.sigma is not None and found.meter_sigma is not None
    nodes = [feeder.nodes[k] for k in found.channels.node]
    truth = pd.read_parquet(case / "truth/v_pu.parquet")[nodes].rolling("15min").mean().loc[validation.time]
    volts = truth.to_numpy() * feeder.base_volts[found.channels.node]
    cells = found.scored & (found.channels.other == len(feeder.nodes))
    error, own = (((each - volts) / found.base_volts)[cells] for each in (found.estimate, found.reading))
    sigma = (np.sqrt(found.sigma**2 - found.meter_sigma**2) / found.base_volts)[cells]
    inside = (np.abs(error) <= SIGMAS["95%"] * sigma).mean()
    return [*(f"{1e4 * np.sqrt(np.mean(each**2)):.1f}" for each in (error, own)), f"{inside:.1%}"]


def field_rows(study: Study, public: Path, name: str) -> Iterator[list[str]]:
    case = simulated(study, public, name)
    for label, script in (("wrong", public / "feeders" / FEEDERS[name]), ("right", case / "truth/Real.dss")):
        start = time.process_time()
        found = pydsse.validate(script, [case / "scada.parquet", case / "ami.parquet"], case / "sensors.csv")
        seconds = f"{time.process_time() - start:.0f}"
        for test in found.predictions:
            yield [name, label, *said(found, test), *true(found, test, case), seconds]


def warnings_of(study: Study, public: Path, name: str) -> list[str]:
    case = simulated(study, public, name)
    readings, sensors = [case / "scada.parquet", case / "ami.parquet"], case / "sensors.csv"
    scripts = (public / "feeders" / FEEDERS[name], case / "truth/Real.dss")
    return [
        name,
        *(pydsse.estimate_to_files(each, readings, sensors)["model_warning"] or "" for each in scripts),
    ]


def main() -> None:
    given = public_parser(__doc__, "validation").parse_args()
    study, public = Study(given.out, given.seed, "cpu"), given.public_data
    study.folder.mkdir(parents=True, exist_ok=True)
    laboratory = public / "readings/syslab"
    rows = [
        [name, *said(pydsse.validate(laboratory / "Master.dss", laboratory / name), "meters")]
        for name in ("readings.csv", "earlier.csv")
    ]
    study.table("Real meters, in 1e-4 pu", ["Readings", *SAID], rows)
    rows = [row for name in given.feeders for row in field_rows(study, public, name)]
    study.table("Field cases, in 1e-4 pu", ["Feeder", "Script", *SAID, *TRUE], rows)
    rows = [warnings_of(study, public, name) for name in given.feeders]
    study.table("What `estimate` says of each script", ["Feeder", "Wrong", "Right"], rows)


if __name__ == "__main__":
    main()
