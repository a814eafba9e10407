"""wls, bayes and a bare feeder: errors and error bars in other seasons, with a wrong model, and with broken meters."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import opendssdirect
import pandas as pd
from public_series import add_arguments, meter_history, series
from study import Study, parser

import pydsse
from pydsse.estimator.interface import Estimate
from pydsse.grid.feeder import Feeder
from pydsse.models.estimate import Subject
from pydsse.models.evaluate import degraded
from pydsse.models.metrics import Scorer
from pydsse.physics.native import Product
from pydsse.simulation.dataset import Dataset

OTHER_STARTS = {"smartds-p1u": (5000, 12_000, 19_500, 28_000), "iowa240": (400, 1500, 4000)}
RATIOS = (0.0, 0.4)
FAULTS, FAULTY_SHARE = ("20 sigma", "×1000", "flipped sign"), 0.02
HEADER = [f"{kind}, {ratio:.0%}" for kind in ("wls", "bayes", "feeder") for ratio in RATIOS]
LEGEND = "MAE in 1e-4 pu / coverage / sigma over error, by the share missing"


def with_wrong_lines(script: Path, out: Path, seed: int) -> Path:
    """Each line is up to 10% longer or shorter than the script says."""
    opendssdirect.Basic.AllowChangeDir(False)
    engine, random = opendssdirect.NewContext(), np.random.default_rng(seed)
    engine.Text.Command(f'redirect "{script.resolve()}"')
    edits = [
        f"edit line.{line.Name()} length={line.Length() * random.uniform(0.9, 1.1)}" for line in engine.Lines
    ]
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text("\n".join([f'redirect "{script.resolve()}"', *edits]), encoding="utf-8")
    return out


def cases(study: Study, public: Path, name: str, steps: int) -> Iterator[tuple[str, Dataset]]:
    yield "reference", series(study, public, name, steps)
    for start in OTHER_STARTS[name]:
        yield f"from step {start:,}", series(study, public, name, steps, f"-from-{start}", start=start)
    yield "source wanders by 1%", series(study, public, name, steps, "-wandering", source_drift=0.01)
    script = with_wrong_lines(
        public / "feeders" / name / "Master.dss", study.folder / f"{name}.dss", study.seed
    )
    yield "impedances off by ±10%", series(study, public, name, steps, "-wrong-lines", script)


def subjects(study: Study, dataset: Dataset, feeder: Feeder) -> dict[str, Subject]:
    history = meter_history(dataset, study.seed) | {"feeder": feeder}
    return {kind: study.fitted(dataset, kind, **history) for kind in ("wls", "bayes")} | {"feeder": feeder}


def run(subject: Subject, dataset: Dataset, frame: pd.DataFrame) -> tuple[Estimate, np.ndarray]:
    """Also returns the MAE in 1e-4 pu, the coverage, and the RMS sigma over the RMS error."""
    feeder, found = dataset.feeder, pydsse.estimate(subject, frame, dataset.path / "sensors.csv")
    scorer = Scorer(feeder, Product(feeder.network, feeder.state))
    scorer.add(found, dataset.truth[dataset.test], feeder.voltages)
    names = ("vmag_mae_pu", "coverage", "v_sigma_rms_pct", "vmag_rmse_pct")
    error, coverage, sigma, rms = np.array([scorer.figures()[name] for name in names], float)
    return found, np.array([1e4 * error, coverage, sigma / rms])


def cell(subject: Subject, dataset: Dataset, frame: pd.DataFrame) -> str:
    return "{:.3g} / {:.1%} / {:.1f}".format(*run(subject, dataset, frame)[1])


def with_faults(subject: Subject, dataset: Dataset, seed: int) -> list[str]:
    readings, random = degraded(dataset, 0, "reading", None, seed), np.random.default_rng([seed, 4])
    clean, shape = readings.to_frame(), readings.values.shape
    fault = np.where(random.random(shape) < FAULTY_SHARE, random.integers(len(FAULTS), size=shape), -1)
    sigma = readings.sensors.sigma(readings.values)
    wrong = [clean + 20 * sigma * random.choice([-1, 1], shape), 1000 * clean, -clean]
    broken = pd.DataFrame(np.choose(fault + 1, [clean, *wrong]), clean.index, clean.columns)
    (found, after), before = run(subject, dataset, broken), run(subject, dataset, clean)[1]
    assert found.suspects is not None
    flagged = np.zeros(shape, bool)
    flagged[
        clean.index.get_indexer(found.suspects["time"]), clean.columns.get_indexer(found.suspects["channel"])
    ] = True
    changed = np.abs(broken - clean).to_numpy() > 10 * sigma
    caught = [f"{flagged[(fault == k) & changed].mean():.0%}" for k in range(len(FAULTS))]
    return [f"{after[0] / before[0]:.2f}×", *caught, f"{flagged[fault < 0].mean():.2%}"]


def control_rows(study: Study, name: str) -> Iterator[list[str]]:
    """The default series, in which the regulators and capacitors move."""
    dataset = study.dataset(name, name)
    frames = [degraded(dataset, ratio, "reading", None, study.seed).to_frame() for ratio in RATIOS]
    history = dataset.readings[dataset.history].to_frame()
    for label, columns in (
        ("reported", history.columns),
        ("not reported", history.columns.difference(dataset.feeder.controls)),
    ):
        given = {
            "feeder": dataset.feeder,
            "readings": history[columns],
            "sensors": dataset.path / "sensors.csv",
        }
        models: list[Subject] = [
            study.fitted(dataset, kind, f"-{len(columns)}", **given) for kind in ("wls", "bayes")
        ]
        models.append(dataset.feeder)
        yield [
            f"{name}, {label}",
            *(cell(each, dataset, frame[columns]) for each in models for frame in frames),
        ]


def main() -> None:
    arguments = parser(__doc__, "estimator")
    add_arguments(arguments)
    given = arguments.parse_args()
    study, faults = Study(given.out, given.seed, "cpu"), []
    for name in given.feeders:
        feeder, rows = pydsse.load_feeder(given.public_data / "feeders" / name / "Master.dss"), []
        for label, dataset in cases(study, given.public_data, name, given.steps):
            frames = [degraded(dataset, ratio, "reading", None, study.seed).to_frame() for ratio in RATIOS]
            models = subjects(study, dataset, feeder)
            rows.append(
                [label, *(cell(each, dataset, frame) for each in models.values() for frame in frames)]
            )
            if label == "reference":
                faults += [
                    [f"{name}, {kind}", *with_faults(each, dataset, study.seed)]
                    for kind, each in models.items()
                ]
        study.table(f"{name}: {LEGEND}", ["Case", *HEADER], rows)
    title = f"{FAULTY_SHARE:.0%} of readings grossly wrong: the error's growth, and the shares flagged"
    study.table(title, ["Model", "Error", *FAULTS, "Good readings"], faults)
    rows = [row for name in ("ieee13", "ieee34", "ieee37", "ieee123") for row in control_rows(study, name)]
    study.table(f"Moving taps: {LEGEND}", ["Taps", *HEADER], rows)


if __name__ == "__main__":
    main()
