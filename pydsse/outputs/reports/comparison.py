"""Voltage meters' readings beside what models give for them, over time and on the map."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from pydsse.outputs.coverage import paces
from pydsse.outputs.reports.contents import ALARM, CAUTION, COUNT, PALE, Colour, Column, Format, View, plain
from pydsse.outputs.reports.spans import PU_RESOLUTION, Envelope, Spans
from pydsse.outputs.validation_text import LEAST_INSIDE

ERROR = Format("percent", 3)
HELD = Format("percent", 1)


def modelled(spans: Spans, per_unit: np.ndarray, sigma: np.ndarray | None = None) -> Envelope:
    """From (steps, meters) values at the readings' stamps. A slow meter's last until its reading before."""
    pace = paces(per_unit)

    def held(values: np.ndarray) -> np.ndarray:
        values = values.copy()
        for rows in np.unique(pace[pace > 1]).tolist():
            values[:, pace == rows] = pd.DataFrame(values[:, pace == rows]).bfill(limit=rows - 1)
        return values

    envelope = Envelope(spans, per_unit.shape[1], PU_RESOLUTION)
    return envelope.add(0, held(per_unit), None if sigma is None else held(sigma))


def error_scale(*errors: np.ndarray) -> list[Colour]:
    """One colour bar for views that are to be compared. It ends at a round figure above all but their largest errors."""
    sizes = np.concatenate(errors)
    most = float(np.quantile(sizes[np.isfinite(sizes)], 0.95)) or PU_RESOLUTION
    rounded = 10 ** np.floor(np.log10(most)) * np.array([1, 2, 4, 6, 10])
    top = float(rounded[np.searchsorted(rounded, most)])
    return [
        Colour(PALE, "0", 0),
        Colour(CAUTION, f"{50 * top:.3g}%", top / 2),
        Colour(ALARM, f"{100 * top:.3g}%+", top),
    ]


def error_view(
    label: str, text: str, subjects: Sequence[str], errors: np.ndarray, scale: list[Colour]
) -> View:
    order = np.argsort(-errors)[: np.count_nonzero(np.isfinite(errors))]
    ranked = [subjects[k] for k in order]
    return View(label, text, ranked, plain(errors[order], 6), scale, format=ERROR, unit="off on average")


def holds(heading: str, shares: pd.Series, is_listed: bool = True) -> Column:
    """The shares of the readings that the 95% intervals held."""
    tones = np.where(shares < LEAST_INSIDE, "caution", "").tolist()
    return Column.of_figures(heading, shares, HELD, tones=tones, is_listed=is_listed)


def error_columns(scores: pd.DataFrame) -> list[Column]:
    """Of some rows of Validation.scores."""
    errors = {"mean": "mae_pu", "median": "median_pu", "95% below": "p95_pu", "RMS": "rmse_pu"}
    return [
        Column.of_figures("meters", scores["meters"], COUNT),
        *(Column.of_figures(heading, scores[name], ERROR) for heading, name in errors.items()),
        Column.of_figures("50% holds", scores["inside_50"], HELD),
        holds("95% holds", scores["inside_95"]),
    ]
