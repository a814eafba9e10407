"""A page of facts, charts and tables that needs no network."""

import html
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import plotly.graph_objects as go
import plotly.offline

from pydsse.outputs.summary_text import Fact, Table

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#5d3a9b", "#7a4b00")
GREY, INK, ALARM = "#9aa4b1", "#1f2933", "#c62828"
_AXIS = {
    "gridcolor": "#edf0f3",
    "linecolor": "#cbd2d9",
    "zeroline": False,
    "automargin": True,
    "title": {"standoff": 12},
    "ticklabelstandoff": 4,
    "exponentformat": "power",
}
_STYLE = {
    "font": {"family": "system-ui, sans-serif", "size": 12, "color": INK},
    "margin": {"l": 10, "r": 10, "t": 30, "b": 10},
    "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
    "hovermode": "closest",
    "xaxis": _AXIS,
    "yaxis": _AXIS,
}


@dataclass(frozen=True)
class Chart:
    title: str
    figure: go.Figure


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()


def literal(name: str) -> str:
    """plotly reads tags in its labels, and a user's name must stay text."""
    return html.escape(name, quote=False)


def figure(traces: Sequence[Any], x: str = "", y: str = "", height: int = 300, **layout: Any) -> go.Figure:
    made = go.Figure(
        traces,
        {
            "template": {"layout": _STYLE},
            "height": height,
            "xaxis_title": x or None,
            "yaxis_title": y or None,
        },
    )
    return made.update_layout(**layout)


def render(title: str, subtitle: str, facts: Sequence[Fact], sections: Sequence[Section]) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("pydsse.outputs.reports", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return pages.get_template("page.html").render(
        title=title,
        subtitle=subtitle,
        facts=facts,
        sections=sections,
        figures=[json.loads(chart.figure.to_json()) for section in sections for chart in section.charts],
        plotly=plotly.offline.get_plotlyjs(),
    )
