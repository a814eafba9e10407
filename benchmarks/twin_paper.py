"""The digital-twin paper's study: Table II and Figures 3 to 5, on smartds-p1u and iowa240."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from public_series import add_arguments, meter_history, series
from study import NO_READINGS, Scores, Study, cpu_seconds, estimates, parser, scores

from pydsse.estimator.interface import Estimator
from pydsse.neural.estimator import NeuralEstimator
from pydsse.neural.settings import PAPER, SEQUENCE_MODELS
from pydsse.simulation.dataset import Dataset

TRAINING_RATIO, RATIOS = 0.05, (0.0, 0.05, 0.1, 0.2, 0.3, 0.4)
SIZES = ("width", "feedforward", "blocks", "epochs", "learning_rate")
DRAWN = ("lstm, paper", "transformer, paper", "dt, paper", "dt", "wls", "bayes", NO_READINGS)
TRACED_BUS, TRACED_STEPS = "p1udt938lv", 96


def networks(study: Study, dataset: Dataset, sizes: dict[str, Any]) -> dict[str, Estimator]:
    """From the paper's way, through our scaling and masks alone, to the defaults with their linear path."""
    models = {f"{kind}, paper": study.model(dataset, kind, "paper", **sizes) for kind in SEQUENCE_MODELS}
    models["dt, paper, next step"] = study.model(dataset, "dt", "paper", **sizes, horizon=1)
    models |= {f"{kind}, no linear path": study.model(dataset, kind, rank=0) for kind in SEQUENCE_MODELS}
    models |= {kind: study.model(dataset, kind) for kind in SEQUENCE_MODELS}
    models["dt, trained at 5%"] = study.model(dataset, "dt", missing=TRAINING_RATIO)
    models["dt, next step"] = study.model(dataset, "dt", horizon=1)
    return models


def linear_path_alone(study: Study, dataset: Dataset) -> Estimator:
    model = study.model(dataset, "dt")
    assert isinstance(model, NeuralEstimator) and model.network.path is not None
    model.network.path.reach.zero_()
    return model


def write_tables(
    study: Study, name: str, dataset: Dataset, models: dict[str, Estimator], sweep: dict[float, Scores]
) -> None:
    rows = [
        [
            label,
            f"{row['vmag_rmse_pct']:.3g}",
            f"{row['vmag_mae_pu']:.2e}",
            f"{row['vang_mae_rad']:.2e}",
            cpu_seconds(models[label]) if label in models else "",
        ]
        for label, row in sweep[TRAINING_RATIO].items()
    ]
    header = ["Model", "Magnitude RMSE (%)", "Magnitude MAE (pu)", "Angle MAE (rad)", "Training CPU (s)"]
    study.table(f"Table II: {name}, {TRAINING_RATIO:.0%} missing", header, rows)
    columns = {f"{ratio:.0%}": each for ratio, each in sweep.items()}
    for gaps in ("meter", "outage"):
        columns[f"{RATIOS[-1]:.0%}, {gaps}"] = scores(
            models, dataset, study.seed, missing=RATIOS[-1:], gaps=gaps
        )
    rows = [
        [label, *(f"{1e4 * each[label]['vmag_mae_pu']:.3g}" for each in columns.values())]
        for label in sweep[0]
    ]
    study.table(f"{name}: magnitude MAE in 1e-4 pu, by the share missing", ["Model", *columns], rows)


def draw_trace(study: Study, name: str, dataset: Dataset, voltages: dict[str, np.ndarray]) -> None:
    """Figure 3, at the paper's bus, or else at the three-phase bus that moves most."""
    feeder, truth = dataset.feeder, dataset.truth.voltages[dataset.test]
    bus_of, names = feeder.buses.of_node, feeder.buses.names
    movement = np.abs(truth).std(axis=0) / feeder.base_volts * (np.bincount(bus_of)[bus_of] == 3)
    nodes = np.flatnonzero(
        bus_of == (names.index(TRACED_BUS) if TRACED_BUS in names else bus_of[movement.argmax()])
    )
    figure = Figure((9, 1 + 1.7 * len(nodes)), layout="constrained")
    for axes, node in zip(figure.subplots(len(nodes), sharex=True, squeeze=False)[:, 0], nodes, strict=True):
        for label, each in voltages.items():
            axes.plot(np.abs(each[:TRACED_STEPS, node]) / feeder.base_volts[node], label=label, linewidth=1)
        axes.plot(np.abs(truth[:TRACED_STEPS, node]) / feeder.base_volts[node], "k:", label="actual")
        axes.set_ylabel(f"{feeder.nodes[node]} (pu)")
    axes.set_xlabel("Test step")
    study.figure(figure, f"{name}-figure-3")


def draw_spread(study: Study, name: str, dataset: Dataset, voltages: dict[str, np.ndarray]) -> None:
    """Figure 4: the least, mean and greatest of the test steps' mean errors."""
    feeder, truth = dataset.feeder, dataset.truth.voltages[dataset.test]
    figure = Figure((9, 3), layout="constrained")
    magnitude, angle = figure.subplots(1, 2, sharey=True)
    for label, each in voltages.items():
        for axes, errors in (
            (magnitude, (np.abs(each) - np.abs(truth)) / feeder.base_volts),
            (angle, np.angle(each * truth.conj())),
        ):
            by_step = np.abs(errors[:, feeder.phase_nodes]).mean(axis=1)
            axes.plot([by_step.min(), by_step.mean(), by_step.max()], [label] * 3, "o-", markevery=[1])
    magnitude.set(xscale="log", xlabel="Magnitude MAE of a step (pu)")
    angle.set(xscale="log", xlabel="Angle MAE of a step (rad)")
    study.figure(figure, f"{name}-figure-4")


def draw_sweep(study: Study, name: str, sweep: dict[float, Scores]) -> None:
    """Figure 5."""
    titles = {
        "vmag_rmse_pct": "Magnitude RMSE (%)",
        "vmag_mae_pu": "Magnitude MAE (pu)",
        "vang_mae_rad": "Angle MAE (rad)",
    }
    figure = Figure((9, 3.2), layout="constrained")
    for axes, (metric, title) in zip(figure.subplots(1, len(titles)), titles.items(), strict=True):
        for label in DRAWN:
            axes.semilogy(
                100 * np.array(RATIOS), [each[label][metric] for each in sweep.values()], ".-", label=label
            )
        axes.set(xlabel="Readings missing (%)", title=title)
    study.figure(figure, f"{name}-figure-5")


def main() -> None:
    arguments = parser(__doc__, "twin")
    add_arguments(arguments)
    for size in SIZES:
        paper = getattr(PAPER["dt"], size)
        flag = f"--{size.replace('_', '-')}"
        arguments.add_argument(flag, type=type(paper), default=paper, help=f"of the paper's models ({paper})")
    given = arguments.parse_args()
    study = Study(given.out, given.seed, given.device)

    for name in given.feeders:
        dataset = series(study, given.public_data, name, given.steps)
        models = networks(study, dataset, {size: getattr(given, size) for size in SIZES})
        models["linear path alone"] = linear_path_alone(study, dataset)
        history = meter_history(dataset, study.seed)
        models |= {kind: study.fitted(dataset, kind, **history) for kind in ("wls", "bayes")}
        sweep = {ratio: scores(models, dataset, study.seed, missing=[ratio]) for ratio in RATIOS}
        write_tables(study, name, dataset, models, sweep)
        drawn = {label: models[label] for label in DRAWN if label in models}
        voltages = estimates(drawn, dataset, study.seed, TRAINING_RATIO)
        draw_trace(study, name, dataset, voltages)
        draw_spread(study, name, dataset, voltages)
        draw_sweep(study, name, sweep)


if __name__ == "__main__":
    main()
