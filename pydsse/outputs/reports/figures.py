"""Pieces of the figures whose axis is not time."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pydsse.outputs.reports.contents import Figure, Format, plain

SIGNIFICANT = Format("significant", 3)
SHARE = Format("percent")
_SHARES = np.linspace(0.01, 1, 100)


def trace(
    name: str, colour: str, x: np.ndarray, y: np.ndarray, mode: str = "lines", **more: Any
) -> dict[str, Any]:
    """Traces of one name share an entry in the legend."""
    style = {"line": {"color": colour, "width": 2}, "marker": {"color": colour, "size": 6}}
    for part in style.keys() & more.keys():
        style[part] |= more.pop(part)
    return {"name": name, "x": plain(x, 12), "y": plain(y, 12), "mode": mode, **style, **more}


def axis(title: str, **more: Any) -> dict[str, Any]:
    return {"title": {"text": title}, **more}


def dotted(x0: float, y0: float, x1: float, y1: float, **more: Any) -> dict[str, Any]:
    """A shape for a layout."""
    return {
        "type": "line",
        "x0": x0,
        "y0": y0,
        "x1": x1,
        "y1": y1,
        "line": {"width": 1, "dash": "dot"},
        **more,
    }


def spread_of_errors(errors: Mapping[str, tuple[str, np.ndarray]], text: str = "") -> Figure:
    """From each method's name to its colour and its errors per unit, among which NaN is passed over."""
    traces = [
        trace(name, colour, np.quantile(sizes, _SHARES), _SHARES)
        for name, (colour, values) in errors.items()
        if len(sizes := np.abs(values[np.isfinite(values)]))
    ]
    layout = {
        "xaxis": axis("error of |V| [pu]", type="log", dtick=1),
        "yaxis": axis("share of errors below", tickformat=".0%"),
    }
    return Figure(
        "The spread of errors", traces, layout, SIGNIFICANT, SHARE, f"Further left is better. {text}"
    )
