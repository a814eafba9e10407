"""The physics-informed paper's study: Tables 2 to 5 and the convergence curves, beside pydsse's defaults."""

import numpy as np
from matplotlib.figure import Figure
from study import Scores, Study, cpu_seconds, estimates, parser, scores

from pydsse.estimator.interface import Estimator
from pydsse.simulation.dataset import Dataset

FEEDERS = ("ieee13", "ieee34", "ieee37", "ieee123")
BASELINE, PINN = "mlp, paper", "pinn, paper"
# Each case is a share of noise and a share of dropped nodes.
TABLES = {
    "Table 2": {"clean": (0.0, 0.0)},
    "Table 4": {"1% noise": (0.01, 0.0), "5% noise": (0.05, 0.0)},
    "Table 5": {"10% dropped": (0.0, 0.1), "20% dropped": (0.0, 0.2)},
}
CURVE_EPOCHS = 100


def networks(study: Study, dataset: Dataset, epochs: int) -> dict[str, Estimator]:
    return {
        BASELINE: study.model(dataset, "mlp", "paper", epochs=epochs),
        PINN: study.model(dataset, "pinn", "paper", epochs=epochs),
        "mlp": study.model(dataset, "mlp"),
        "pinn": study.model(dataset, "pinn"),
    }


def error_rows(case: str, by_feeder: list[Scores], metric: str) -> list[list[str]]:
    pairs = {
        label: np.array([[each[label][f"{part}_{metric}"] for part in "vi"] for each in by_feeder])
        for label in by_feeder[0]
    }
    gains = 100 * (1 - pairs[PINN] / pairs[BASELINE])
    return [
        *([case, label, *(f"{v:.3g} / {i:.3g}" for v, i in errors)] for label, errors in pairs.items()),
        [case, "paper's pinn over its mlp", *(f"{v:.0f}% / {i:.0f}%" for v, i in gains)],
    ]


def list_nodes(study: Study, dataset: Dataset, models: dict[str, Estimator]) -> None:
    """Table 3: every node's phasors in one test scenario."""
    feeder = dataset.feeder
    step = int(np.random.default_rng(study.seed).integers(dataset.steps - dataset.test.start))
    voltages = {label: each[step] for label, each in estimates(models, dataset, study.seed, 0).items()}
    truth = dataset.truth[dataset.test][step : step + 1]
    for unit, columns in (
        ("volts", [truth.voltages[0], *voltages.values()]),
        ("amperes", [truth.injections(feeder)[0], *(feeder.admittance @ each for each in voltages.values())]),
    ):
        cells = [[f"{abs(z):.2f} ∠{np.angle(z, deg=True):.2f}°" for z in column] for column in columns]
        title = f"Table 3: {feeder.name}, test scenario {step}, {unit}"
        study.table(title, ["Node", "actual", *voltages], zip(feeder.nodes, *cells, strict=True))


def draw_convergence(study: Study, models: dict[str, dict[str, Estimator]]) -> None:
    figure = Figure((2.6 * len(models), 4.4), layout="constrained")
    grid = figure.subplots(2, len(models), sharex=True, squeeze=False)
    for column, (feeder, trained) in zip(grid.T, models.items(), strict=True):
        for label in (BASELINE, PINN, "pinn"):
            history, settings = trained[label].manifest["history"], trained[label].manifest["settings"]
            loss, current = (
                np.array(history[f"validation_{name}"][: CURVE_EPOCHS + 1])
                for name in ("loss", "current_error")
            )
            column[0].semilogy(loss - settings["physics_weight"] * (label != BASELINE) * current, label=label)
            column[1].semilogy(current)
        column[0].set_title(feeder)
        column[1].set_xlabel("Epoch")
    grid[0, 0].set_ylabel("Standardised voltage MSE")
    grid[1, 0].set_ylabel("Current MAE (A)")
    study.figure(figure, "convergence")


def main() -> None:
    arguments = parser(__doc__, "pinn")
    arguments.add_argument("--feeders", nargs="+", choices=FEEDERS, default=FEEDERS)
    arguments.add_argument(
        "--epochs", nargs="+", type=int, default=[2000], help="of the paper's models: one, or one a feeder"
    )
    arguments.add_argument("--scenarios", type=int, default=10_000)
    given = arguments.parse_args()
    if len(given.epochs) not in (1, len(given.feeders)):
        arguments.error("give one --epochs, or one for each feeder")
    study = Study(given.out, given.seed, given.device)

    datasets, models = {}, {}
    for feeder, epochs in zip(given.feeders, given.epochs * len(given.feeders), strict=False):
        protocol = {"scenario": "uniform", "sensors": "injections", "steps": given.scenarios}
        data = datasets[feeder] = study.dataset(f"{feeder}-{given.scenarios}", feeder, **protocol)
        models[feeder] = networks(study, data, epochs)
        models[feeder] |= {kind: study.fitted(data, kind, dataset=data) for kind in ("wls", "bayes")}

    for title, cases in TABLES.items():
        results = {
            case: [
                scores(models[feeder], data, study.seed, noise=[noise], missing=[dropped], gaps="meter")
                for feeder, data in datasets.items()
            ]
            for case, (noise, dropped) in cases.items()
        }
        for metric in ("mae", "rmse"):
            rows = [row for case, each in results.items() for row in error_rows(case, each, metric)]
            study.table(f"{title}: {metric.upper()}, volts / amperes", ["Case", "Model", *datasets], rows)
    first = given.feeders[0]
    list_nodes(study, datasets[first], models[first])
    costs = [
        [
            label,
            *(f"{each[label].manifest['epochs']} / {cpu_seconds(each[label])}" for each in models.values()),
        ]
        for label in (BASELINE, PINN, "mlp", "pinn")
    ]
    study.table("Training: epochs / CPU seconds", ["Model", *datasets], costs)
    draw_convergence(study, models)


if __name__ == "__main__":
    main()
