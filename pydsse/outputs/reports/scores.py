"""The report of `pydsse evaluate`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from pydsse.estimator.interface import Estimate, Estimator
from pydsse.metering.measure import Snapshots
from pydsse.models.evaluate import Row, evaluate
from pydsse.outputs import summary_text
from pydsse.outputs.files import check_outputs
from pydsse.outputs.reports.contents import (
    COLOURS,
    COUNT,
    GREY,
    PER_UNIT,
    Column,
    Figure,
    Format,
    Section,
    Table,
    plain,
)
from pydsse.outputs.reports.figures import SIGNIFICANT, axis, dotted, spread_of_errors, trace
from pydsse.outputs.reports.page import Page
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
    colours = {
        model: GREY if model[0] == "no-readings" else COLOURS[k % len(COLOURS)]
        for k, model in enumerate(names)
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
    sweeps = [_sweep(rows, names, colours, "missing", "noise")]
    if rows[0]["noise"] is not None:
        sweeps.append(_sweep(rows, names, colours, "noise", "missing"))
    sections = [
        Section(
            "Errors",
            [*sweeps, _scores(rows, names)],
            "no-readings is the training mean, which shows what a model adds.",
        ),
        Section(
            "Single voltages",
            _errors(samples, names, colours),
            f"A sample of the nodes and steps, with {hardest}.",
        ),
    ]
    curves = [
        _training(model, names[_model(row)])
        for model, row in zip(models, rows, strict=False)  # the first rows are the models in order
        if "history" in model.manifest
    ]
    if curves:
        sections.append(Section("Training", curves, "The model is kept as it was at the dotted line."))
    scope = f"The last {dataset.test.stop - dataset.test.start:,} steps of {dataset.path.resolve().name}"
    return Page("Models", dataset.feeder.name, scope, facts, sections, [summary_text.scores(rows)]).html()


def _scores(rows: list[Row], names: dict[_Model, str]) -> Table:
    columns = [Column("model", [names[_model(row)] for row in rows])]
    for name, (heading, style) in summary_text.shown_scores(rows).items():
        shown = {"%": Format("percent", 1), "d": COUNT}.get(style[-1], SIGNIFICANT)
        columns.append(Column(heading, plain(np.array([row[name] for row in rows], float), 15), shown))
    return Table("Scores", columns, rest="`--json` prints every row.")


def _sweep(
    rows: list[Row], names: dict[_Model, str], colours: dict[_Model, str], varied: str, held: str
) -> Figure:
    least = min(row[held] or 0 for row in rows)
    traces = []
    for model, name in names.items():
        own = sorted(
            (row[varied], row["vmag_mae_pu"])
            for row in rows
            if _model(row) == model and (row[held] or 0) == least
        )
        x, y = np.array(own).T
        traces.append(trace(name, colours[model], x, y, "lines+markers"))
    labels = {"missing": "readings missing", "noise": "noise on P and Q"}
    layout = {
        "xaxis": axis(labels[varied], tickformat=".3~%"),
        "yaxis": axis("mean error of |V| [pu]", type="log", tickformat=".1~e", dtick="D2"),
    }
    also = "" if rows[0][held] is None else f", with {100 * least:g}% {labels[held]}"
    return Figure(f"Error against {labels[varied]}{also}", traces, layout, Format("percent", 1), SIGNIFICANT)


def _errors(samples: _Samples, names: dict[_Model, str], colours: dict[_Model, str]) -> list[Figure]:
    traces, errors, truths = [], {}, []
    for model, name in names.items():
        pairs = np.hstack(samples.pairs[model])
        true, estimated = pairs[:, np.isfinite(pairs[1])]
        errors[name] = colours[model], estimated - true
        truths += [pairs[0].min(), pairs[0].max()]
        some = slice(None, None, len(true) // _PLOTTED + 1)
        style = {"marker": {"size": 3}, "opacity": 0.6, "zorder": -1 if model[0] == "no-readings" else 0}
        traces.append(trace(name, colours[model], true[some], estimated[some], "markers", **style))
    layout = {
        "xaxis": axis("true |V| [pu]"),
        "yaxis": axis("estimated |V| [pu]"),
        "shapes": [dotted(min(truths), min(truths), max(truths), max(truths))],
    }
    return [
        Figure("Estimated against true voltages", traces, layout, PER_UNIT, PER_UNIT),
        spread_of_errors(errors),
    ]


def _training(model: Estimator, name: str) -> Figure:
    traces = [
        trace(
            loss.replace("_", " "),
            COLOURS["current" in loss],
            np.arange(len(values)),
            np.array(values),
            line={"width": 1.5} if "validation" in loss else {"width": 1.5, "dash": "dash"},
        )
        for loss, values in model.manifest["history"].items()
        if any(values)
    ]
    best = model.manifest["best_epoch"]
    layout = {
        "xaxis": axis("epoch"),
        "yaxis": axis("loss", type="log"),
        "shapes": [dotted(best, 0, best, 1, yref="paper")],
    }
    return Figure(name, traces, layout, COUNT, SIGNIFICANT)
