"""Voltage against distance from the source, at one step."""

import numpy as np

from pydsse.outputs import summary_text
from pydsse.outputs.reports.contents import ALARM, PER_UNIT, Figure, Format, keys
from pydsse.outputs.reports.figures import axis, trace
from pydsse.outputs.reports.geometry import Tree
from pydsse.outputs.reports.history import History
from pydsse.outputs.reports.places import phase_colour, phase_name

_MARKED_POINTS = 1000


def voltage_profile(history: History, tree: Tree) -> Figure:
    tally, per_unit = history.tally, history.snapshot
    points, limits = tally.points, tally.limits
    km = tree.km[points.bus].round(4)
    phases, upstream = tree.phases(points)
    marked = np.argsort(limits.margin(per_unit))[: min(_MARKED_POINTS, np.isfinite(per_unit).sum())]
    traces = []
    for phase in sorted(set(map(tuple, phases.tolist())), key=lambda each: (each[1] > 0, each)):
        on_phase = (phases == phase).all(axis=1)
        fed = np.flatnonzero(on_phase & (upstream >= 0))
        own = marked[on_phase[marked]]
        style = phase_name(*phase), phase_colour(*phase)
        x, y = (_segments(upstream[fed], fed, values) for values in (km, per_unit.round(5)))
        traces += [
            trace(*style, x, y, line={"width": 1}, hoverinfo="skip"),
            trace(
                *style,
                km[own],
                per_unit[own].round(5),
                "markers",
                marker={"size": 5 if len(phases) <= _MARKED_POINTS else 3},
                text=[points.names[k] for k in own],
                customdata=keys("bus", (tally.feeder.buses.names[bus] for bus in points.bus[own])),
            ),
        ]
    low, high = np.nanmin(per_unit), np.nanmax(per_unit)
    nearest = limits.low if low - limits.low < limits.high - high else limits.high
    low, high = min(low, nearest), max(high, nearest)
    line = {"color": ALARM, "width": 1, "dash": "dash"}
    layout = {
        "xaxis": axis("distance from the source [km]"),
        "yaxis": axis("voltage [pu]", range=[low - 0.06 * (high - low), high + 0.06 * (high - low)]),
        "shapes": [
            {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": limit, "y1": limit, "line": line}
            for limit in (limits.low, limits.high)
        ],
    }
    when = summary_text.when(history.time[history.worst_step].isoformat(" "))
    return Figure(
        f"Along the feeder at the worst step, {when}", traces, layout, Format("number", 2), PER_UNIT
    )


def _segments(first: np.ndarray, second: np.ndarray, values: np.ndarray) -> np.ndarray:
    """One coordinate of many separate lines as a single trace, with NaN between them."""
    return np.column_stack([values[first], values[second], np.full(len(first), np.nan)]).ravel()
