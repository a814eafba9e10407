"""The report of `pydsse evaluate`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from pydsse.estimator.interface import Estimate, Estimator
from pydsse.metering.measure import Snapshots
from pydsse.models.evaluate import Row, evaluate
from pydsse.outputs import summary_text
from pydsse.outputs.files import check_outputs
from pydsse.outputs.reports.page import COLOURS, GREY, Chart, Section, figure, literal, render
from pydsse.outputs.voltage_limits import Points
from pydsse.simulation.dataset import Dataset
from pydsse.storage import staging

_SAMPLED = 20_000  # voltages of a model
_PLOTTED = 1_500
_Model = tuple[str, str | None]


def evaluate_with_report(
    models: Sequence[Estimator],
    dataset: Dataset,
    report: staging.PathLike,
    force: bool = False,
    **options: Any,
) -> list[Row]:
    """`options` are those of `evaluate`."""
    check_outputs([report], [dataset.path, *(model.path for model in models)], force)
    with staging.staged_file(report, force) as path:
        samples = _Samples(dataset)
        rows = evaluate(list(models), dataset, observer=samples.add, **options)
        path.write_text(_page(rows, samples, models, dataset), encoding="utf-8")
    return rows


class _Samples:
    """True and estimated voltages in the hardest case, at the same steps and nodes for every model."""

    def __init__(self, dataset: Dataset) -> None:
        self._points = Points(dataset.feeder)
        values = (dataset.test.stop - dataset.test.start) * len(self._points.names)
        self._share = min(1.0, _SAMPLED / max(values, 1))
        self.case = (-1.0, -1.0)
        self.pairs: dict[_Model, list[np.ndarray]] = defaultdict(list)

    def add(self, row: Row, estimate: Estimate, truth: Snapshots) -> None:
        if (case := _case(row)) > self.case:
            self.case = case
            self.pairs.clear()
        if case == self.case:
            parts = self.pairs[_model(row)]
            both = np.stack([self._points.per_unit(each.voltages).ravel() for each in (truth, estimate)])
            count = both.shape[1]
            chosen = np.random.default_rng(len(parts)).choice(
                count, int(np.ceil(self._share * count)), replace=False
            )
            parts.append(both[:, chosen])


def _case(row: Row) -> tuple[float, float]:
    return row["missing"], row["noise"] or 0.0


def _model(row: Row) -> _Model:
    return row["model"], row["path"]


def _page(rows: list[Row], samples: _Samples, models: Sequence[Estimator], dataset: Dataset) -> str:
    names = summary_text.model_names(rows)
    styles = {
        model: {
            "name": literal(name),
            "marker_color": GREY if model[0] == "no-readings" else COLOURS[k % len(COLOURS)],
        }
        for k, (model, name) in enumerate(names.items())
    }
    hardest = f"{samples.case[0]:.0%} missing"
    if rows[0]["noise"] is not None:
        hardest += f" and {samples.case[1]:.1%} noise"
    facts = [
        summary_text.Fact(
            names[_model(row)], f"{row['vmag_mae_pu']:.2e} pu", f"mean error of |V| with {hardest}"
        )
        for row in sorted(rows, key=lambda row: row["vmag_mae_pu"])
        if _case(row) == samples.case
    ]
    sweeps = [_sweep(rows, styles, "missing", "noise")]
    if rows[0]["noise"] is not None:
        sweeps.append(_sweep(rows, styles, "noise", "missing"))
    sections = [
        Section(
            "Errors",
            "no-readings is the training mean, which shows what a model adds.",
            sweeps,
            [summary_text.scores(rows)],
        ),
        Section(
            "Single voltages", f"A sample of the nodes and steps, with {hardest}.", _errors(samples, styles)
        ),
    ]
    curves = [
        _training(model, names[_model(row)])
        for model, row in zip(models, rows, strict=False)  # the first rows are the models in order
        if "history" in model.manifest
    ]
    if curves:
        sections.append(Section("Training", "The model is kept as it was at the dotted line.", curves))
    subtitle = f"The last {dataset.test.stop - dataset.test.start:,} steps of {dataset.path.resolve().name}"
    return render(f"Models of {dataset.feeder.name}", subtitle, facts, sections)


def _sweep(rows: list[Row], styles: dict[_Model, dict], varied: str, held: str) -> Chart:
    least = min(row[held] or 0 for row in rows)
    traces = []
    for model, style in styles.items():
        own = sorted(
            (row[varied], row["vmag_mae_pu"])
            for row in rows
            if _model(row) == model and (row[held] or 0) == least
        )
        x, y = zip(*own, strict=True)
        traces.append(go.Scatter(x=x, y=y, mode="lines+markers", **style))
    labels = {"missing": "readings missing", "noise": "noise on P and Q"}
    made = figure(
        traces,
        labels[varied],
        "mean error of |V| [pu]",
        330,
        xaxis_tickformat=".3~%",
        yaxis={"type": "log", "tickformat": ".1~e", "dtick": "D2"},
    )
    also = "" if rows[0][held] is None else f", with {100 * least:g}% {labels[held]}"
    return Chart(f"Error against {labels[varied]}{also}", made)


def _errors(samples: _Samples, styles: dict[_Model, dict]) -> list[Chart]:
    scatter = []
    spread = []
    shares = np.linspace(0.01, 1, 199)
    for rank, (model, style) in enumerate(styles.items()):
        pairs = np.hstack(samples.pairs[model])
        true, estimated = pairs[:, np.isfinite(pairs[1])]
        if len(true):
            some = slice(None, None, -(-len(true) // _PLOTTED))
            behind = -1 if model[0] == "no-readings" else 0
            scatter.append(
                go.Scatter(
                    x=true[some],
                    y=estimated[some],
                    mode="markers",
                    marker_size=3,
                    opacity=0.6,
                    zorder=behind,
                    legendrank=rank,
                    **style,
                )
            )
            spread.append(
                go.Scatter(x=np.quantile(np.abs(estimated - true), shares), y=shares, mode="lines", **style)
            )
    versus = figure(scatter, "true |V| [pu]", "estimated |V| [pu]", 380, legend_itemsizing="constant")
    if scatter:
        low = min(scatter[-1].x)
        high = max(scatter[-1].x)
        versus.add_shape(type="line", x0=low, y0=low, x1=high, y1=high, line={"width": 1, "dash": "dot"})
    below = figure(
        spread,
        "error of |V| [pu]",
        "share of errors below",
        380,
        xaxis={"type": "log", "dtick": 1},
        yaxis_tickformat=".0%",
    )
    return [Chart("Estimated against true voltages", versus), Chart("The spread of errors", below)]


def _training(model: Estimator, name: str) -> Chart:
    traces = [
        go.Scatter(
            y=losses,
            name=key.replace("_", " "),
            mode="lines",
            line={
                "color": COLOURS["current" in key],
                "dash": "solid" if "validation" in key else "dash",
                "width": 1.5,
            },
        )
        for key, losses in model.manifest["history"].items()
        if any(losses)
    ]
    made = figure(traces, "epoch", "loss", yaxis_type="log")
    return Chart(
        name, made.add_vline(model.manifest["best_epoch"], line={"color": GREY, "dash": "dot", "width": 1})
    )
