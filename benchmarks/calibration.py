"""What calibrate mends in the field cases' wrong models and on real meters, beside clustering by voltage correlation."""

import itertools
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.cluster.vq
import scipy.linalg
from field_accuracy import FEEDERS, from_all_meters, from_scada_alone, public_parser, scores
from study import Study

import pydsse
from pydsse.calibration.result import Calibration
from pydsse.grid.feeder import Feeder

VARIANTS = {"plain": [], "kvarh": ["--kvarh"], "none": ["--errors", "none"]}
DAYS, CLUSTERS, MAJORITIES = (1, 2, 4, 14), (3, 6, 12, 24, 48), (0.5, 0.7, 0.9)
RECORDS = {"generation": "pv", "under-recording": "theft"}


def simulated(study: Study, public: Path, name: str, variant: str) -> Path:
    case = study.folder / (name if variant == "plain" else f"{name}-{variant}")
    if not (case / "truth/v_pu.parquet").exists():
        arguments: list[str | Path] = [
            public / "tools/fieldcase.py",
            public / "feeders" / FEEDERS[name],
            case,
            *VARIANTS[variant],
        ]
        subprocess.run([sys.executable, *arguments, "--seed", str(study.seed)], check=True)
    return case


def phases(feeder: Feeder) -> pd.Series:
    """Each load's primary phase, by its voltage's angle. The two legs of a split-phase service are alike."""
    angle = np.angle(feeder.voltages[feeder.service_points.ends[:, 0]])
    return pd.Series(
        np.round((angle - np.angle(np.exp(6j * angle).sum()) / 6) / (np.pi / 3)) % 3, feeder.devices
    )


def votes(changes: np.ndarray, scripted: np.ndarray, rows: int) -> dict[int, np.ndarray]:
    """By the number of clusters, (meters, 3): the script's phases of those that each is clustered with, over all windows."""
    found = {count: np.zeros((len(scripted), 3)) for count in CLUSTERS if count < len(scripted) / 2}
    for window in np.array_split(changes, max(len(changes) // rows, 1)):
        window = window / (np.linalg.norm(window, axis=0) + 1e-12)
        embedding = scipy.linalg.svd(window, full_matrices=False)[2].T
        for count, total in found.items():
            places = embedding[:, :count] / (
                np.linalg.norm(embedding[:, :count], axis=1, keepdims=True) + 1e-12
            )
            cluster = scipy.cluster.vq.kmeans2(places, count, minit="++", seed=0)[1]
            members = np.eye(count)[cluster]
            total += members @ (members.T @ np.eye(3)[scripted]) - np.eye(3)[scripted]
    return found


def best_clustering(case: Path, script: Path) -> list[str]:
    """Spectral clustering of the voltages' changes, with a vote over windows. The truth chooses its settings."""
    scripted, real = (
        phases(pydsse.load_feeder(each)).astype(int) for each in (script, case / "truth/Real.dss")
    )
    volts = pd.read_parquet(case / "ami.parquet").pivot(index="time", columns="meter", values="v")
    changes, trials = np.log(volts).diff(), []
    for is_centred, days in itertools.product((False, True), DAYS):
        table = changes.sub(changes.mean(axis=1) * is_centred, axis=0).fillna(0).to_numpy()
        for (count, total), majority in itertools.product(
            votes(table, scripted[volts.columns].to_numpy(), 96 * days).items(), MAJORITIES
        ):
            found, is_clear = scripted.copy(), total.max(axis=1) > majority * total.sum(axis=1)
            found[volts.columns[is_clear]] = total.argmax(axis=1)[is_clear]
            was_wrong, is_wrong = scripted != real, found != real
            counts = (
                (was_wrong & ~is_wrong).sum(),
                (was_wrong & is_wrong).sum(),
                (~was_wrong & is_wrong).sum(),
            )
            settings = f"{days} d, {count} clusters, {majority:.0%}{', centred' if is_centred else ''}"
            trials.append((is_wrong.sum(), [*map(str, counts), settings]))
    return min(trials)[1]


def sure_and_true(result: Calibration, case: Path) -> str:
    """Of the findings with a probability of 90% or more. An impedance's is true if it errs on the real side."""
    errors, real = (
        json.loads((case / "truth/errors.json").read_text()),
        pydsse.load_feeder(case / "truth/Real.dss"),
    )
    true = {(kind, each["load"]) for kind, record in RECORDS.items() for each in errors.get(record, [])}
    true |= {("capacitor", each["element"]) for each in errors.get("capacitor", [])}
    sure = result.findings.query("probability >= 0.9")
    marks = []
    for row in sure.itertuples():
        if row.kind == "impedance":
            sizes = [np.abs(each.elements[row.element].primitive).sum() for each in (result.feeder, real)]
            ours, theirs = np.divide(sizes, np.abs(result.original.elements[row.element].primitive).sum()) - 1
            marks.append(ours * theirs > 0)
        elif row.kind in ("phase", "transformer"):
            right = [
                (each.get("element", each.get("load")), str(each["real"]))
                for each in errors.get(row.kind, [])
            ]
            marks.append((row.element, row.found) in right)
        else:
            marks.append((row.kind, row.element) in true)
    others = np.array(marks, bool)[(sure["kind"] != "impedance").to_numpy()]
    return f"{sum(marks)} of {len(marks)}; {others.sum()} of {len(others)} besides impedances"


def rows_of(study: Study, public: Path, name: str, variant: str) -> Iterator[tuple[str, list[str]]]:
    case, script = simulated(study, public, name, variant), public / "feeders" / FEEDERS[name]
    files, start = [case / "scada.parquet", case / "ami.parquet"], time.process_time()
    result = pydsse.calibrate(script, files, case / "sensors.csv", out=case / "calibrated", force=True)
    seconds, master = time.process_time() - start, result.path / "Master.dss"
    arguments: list[str | Path] = [
        public / "tools/score.py",
        case,
        "--model",
        master,
        "--findings",
        result.path / "findings.csv",
    ]
    marks = json.loads(subprocess.run([sys.executable, *arguments], check=True, capture_output=True).stdout)
    banks = result.findings.query("kind == 'capacitor'")
    yield (
        "Corrections",
        [
            *(name, variant),
            *(" / ".join(map(str, marks[kind].values())) for kind in ("phase", "transformer", "pv", "theft")),
            " to ".join(f"{each:.1%}" for each in marks["drop_error"].values()),
            ", ".join(banks["element"] + " " + banks["found"]),
            sure_and_true(result, case),
            f"{seconds:.0f}",
        ],
    )
    # The corrections come from the first four fifths of the history, so they have not seen the scored days.
    runs = {"all meters": (from_all_meters, result.path), "live": (from_scada_alone, master)}
    if variant == "none":
        runs = {"all meters": runs["all meters"], "all meters, uncalibrated": (from_all_meters, script)}
    for label, (run, subject) in runs.items() if variant != "kvarh" else ():
        yield "Estimates", [name, variant, label, *scores(run(subject, case), case)[:2]]
    if variant == "plain":
        yield "Clustering", [name, *best_clustering(case, script)]


def laboratory_row(study: Study, folder: Path) -> list[str]:
    """The far end's voltages are hidden in the second half, after calibrating on the first."""
    readings = pd.read_csv(folder / "readings.csv", index_col=0, parse_dates=True)
    half, hidden = len(readings) // 2, [f"v:end.{phase}" for phase in (1, 2, 3)]
    result = pydsse.calibrate(
        folder / "Master.dss", readings[:half], out=study.folder / "laboratory", force=True
    )
    row = []
    for subject in (folder / "Master.dss", result.path / "Master.dss", result.path):
        found = pydsse.estimate(subject, readings[half:].drop(columns=hidden), uncertainty=False)
        volts = np.abs(found.voltages[:, [found.nodes.index(name.removeprefix("v:")) for name in hidden]])
        row.append(f"{np.sqrt(np.mean((volts - readings[half:][hidden].to_numpy()) ** 2)):.2f}")
    return row


HEADERS = {
    "Corrections": [
        *(
            "Feeder",
            "Case",
            "Phases mended / left / spoilt",
            "Transformers, likewise",
            "PV found / missed / false",
        ),
        *(
            "Under-recording, likewise",
            "Error of the drop for a kW",
            "Banks",
            "Sure findings that are true",
            "CPU (s)",
        ),
    ],
    "Estimates": ["Feeder", "Case", "Readings", "MAE (1e-4 pu)", "Inside the 95% / 50% intervals"],
    "Clustering": ["Feeder", "Phases mended", "Left", "Spoilt", "Its best settings"],
}


def main() -> None:
    arguments = public_parser(__doc__, "field")
    arguments.add_argument("--cases", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    given = arguments.parse_args()
    study = Study(given.out, given.seed, "cpu")
    study.folder.mkdir(parents=True, exist_ok=True)
    study.table(
        "Real meters: RMS volts at the hidden far end",
        ["The script", "The corrected script", "The calibrated model"],
        [laboratory_row(study, given.public_data / "readings/syslab")],
    )
    cases = itertools.product(given.feeders, given.cases)
    rows = [row for name, variant in cases for row in rows_of(study, given.public_data, name, variant)]
    for title, header in HEADERS.items():
        study.table(title, header, [row for table, row in rows if table == title])


if __name__ == "__main__":
    main()
