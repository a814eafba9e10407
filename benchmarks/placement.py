"""New voltage meters where `place` puts them, beside random ones: the live error that each set really leaves."""

import time
from pathlib import Path

import numpy as np
import pandas as pd
from field_accuracy import ENERGISED_PU, FEEDERS, SCORED_STEPS, from_all_meters, public_parser, simulated
from study import Study

import pydsse

GAIN, NOISE = 0.001, 0.0003  # of a new meter of class 0.2
HEADER = [
    "Feeder",
    "Today",
    "Placed",
    "Random, median",
    "Random, best",
    "Promised gain",
    "Real gain",
    "`place` CPU (s)",
    "`estimate` CPU (s)",
]


class Trial:
    """Each set of new meters joins the history and the live readings, and a model is trained again."""

    def __init__(self, script: Path, case: Path, out: Path, seed: int) -> None:
        self.feeder, self._sensors, self._out = pydsse.load_feeder(script), case / "sensors.csv", out
        self._scada, self._meters = (pd.read_parquet(case / f"{name}.parquet") for name in ("scada", "ami"))
        truth = pd.read_parquet(case / "truth/v_pu.parquet")
        self.truth = truth.loc[:, truth.max() > ENERGISED_PU]
        self._cut = self._scada["time"].iloc[-SCORED_STEPS - 1]
        self._base = pd.Series(self.feeder.base_volts, self.feeder.nodes)[self.truth.columns]
        random = np.random.default_rng(seed)
        read = self.truth * self._base * random.normal(1, GAIN, len(self._base))
        self.unmetered = (read * random.normal(1, NOISE, read.shape)).add_prefix("v:").reset_index(drop=True)
        self.unmetered = self.unmetered.drop(columns=self._scada.columns, errors="ignore")

    def _history(self, scada: pd.DataFrame) -> list[pd.DataFrame]:
        return [table[table["time"] <= self._cut] for table in (scada, self._meters)]

    def placed(self, count: int) -> list[dict]:
        return pydsse.place(
            self.feeder, self._history(self._scada), self._sensors, count=count, kinds="voltage"
        )

    def error_with(self, channels: list[str]) -> float:
        scada = self._scada.join(self.unmetered[channels])
        model = pydsse.train(
            model="bayes",
            feeder=self.feeder,
            readings=self._history(scada),
            sensors=self._sensors,
            out=self._out,
            force=True,
        )
        found = pydsse.estimate(model, scada[scada["time"] > self._cut], uncertainty=False)
        volts = pd.DataFrame(np.abs(found.voltages), found.time, found.nodes)[self.truth.columns]
        return float(np.abs(volts / self._base - self.truth[-SCORED_STEPS:]).to_numpy().mean())


def row_of(study: Study, public: Path, name: str, count: int, sets: int) -> list[str]:
    case, script = simulated(study, public, name), public / "feeders" / FEEDERS[name]
    trial = Trial(script, case, study.folder / "model", study.seed)
    start = time.process_time()
    rows = trial.placed(count)
    placed = time.process_time()
    from_all_meters(script, case)
    seconds = [placed - start, time.process_time() - placed]

    today = trial.error_with([])
    ours = trial.error_with([channel for row in rows for channel in row["channels"]])
    random = np.random.default_rng(study.seed)
    others = [
        trial.error_with(random.choice(trial.unmetered.columns, count, replace=False).tolist())
        for _ in range(sets)
    ] or [np.nan]
    errors = [today, ours, np.median(others), min(others), sum(row["gain_pu"] for row in rows), today - ours]
    return [name, *(f"{1e4 * each:.1f}" for each in errors), *(f"{each:.0f}" for each in seconds)]


def main() -> None:
    arguments = public_parser(__doc__, "placement")
    arguments.add_argument("--count", type=int, default=10)
    arguments.add_argument("--random-sets", type=int, default=30)
    given = arguments.parse_args()
    study = Study(given.out, given.seed, "cpu")
    study.folder.mkdir(parents=True, exist_ok=True)
    rows = (row_of(study, given.public_data, name, given.count, given.random_sets) for name in given.feeders)
    study.table("The live MAE in 1e-4 pu, with the script as given", HEADER, rows)


if __name__ == "__main__":
    main()
