"""Charts of the estimated voltages along the feeder."""

import numpy as np
import plotly.graph_objects as go

from pydsse.outputs import summary_text
from pydsse.outputs.reports.geometry import Tree, segments
from pydsse.outputs.reports.history import History
from pydsse.outputs.reports.page import ALARM, COLOURS, GREY, INK, Chart, figure, literal
from pydsse.outputs.voltage_limits import Limits

_LABELLED_BUSES = 25
_MARKED_POINTS = 1000
_HOVER = "%{text}<br>%{y:.4f} pu<extra></extra>"


def bus_map(history: History, tree: Tree) -> Chart:
    tally = history.tally
    buses = tally.feeder.buses
    points = tally.points
    limits = tally.limits
    x, y = tree.positions().T
    x = x - x.min()
    y = y - y.min()
    lowest, highest = np.full((2, len(buses.names)), np.nan)
    np.fmin.at(lowest, points.bus, tally.lowest)
    np.fmax.at(highest, points.bus, tally.highest)
    worst = np.where(limits.margin(lowest) <= limits.margin(highest), lowest, highest)
    shown = np.flatnonzero(np.isfinite(worst))
    shown = shown[np.argsort(-limits.margin(worst[shown]))]  # the worst on top
    nodes = history.readings.sensors.channels.node
    metered = np.unique(buses.of_node[nodes[nodes >= 0]])
    source = buses.of_node[tally.feeder.source_nodes[:1]]
    size = float(np.clip(130 / len(buses.names) ** 0.5, 4, 13))

    def marks(which: np.ndarray, name: str, **marker: object) -> go.Scatter:
        return go.Scatter(x=x[which], y=y[which], name=name, mode="markers", marker=marker, hoverinfo="skip")

    traces = [
        go.Scatter(
            x=segments(buses.links, x),
            y=segments(buses.links, y),
            mode="lines",
            line={"color": GREY, "width": 1},
            hoverinfo="skip",
            showlegend=False,
        ),
        marks(source, "source", symbol="square-open", size=size + 12, color=INK),
        marks(metered, "meter", symbol="circle-open", size=1.3 * size + 1, color=INK, line_width=size / 10),
        marks(
            shown,
            "",
            size=size,
            color=worst[shown],
            **_colours(limits, np.nanmin(lowest), np.nanmax(highest)),
        ).update(
            mode="markers+text" if len(shown) <= _LABELLED_BUSES else "markers",
            text=[literal(buses.names[k]) for k in shown],
            textposition="top right",
            textfont_size=11,
            cliponaxis=False,
            hovertext=[f"{literal(buses.names[k])}<br>{lowest[k]:.4f} to {highest[k]:.4f} pu" for k in shown],
            hoverinfo="text",
            showlegend=False,
        ),
    ]
    views = {"Worst": worst, "Lowest": lowest, "Highest": highest}
    buttons = [
        {
            "label": label,
            "method": "restyle",
            "args": [{"marker.color": [values[shown].round(4).tolist()]}, [3]],
        }
        for label, values in views.items()
    ]
    made = figure(
        traces,
        height=440,
        xaxis_visible=False,
        yaxis={"visible": False, "scaleanchor": None if tree.is_schematic else "x"},
        updatemenus=[
            {
                "type": "buttons",
                "direction": "right",
                "buttons": buttons,
                "x": 0,
                "xanchor": "left",
                "y": 0,
                "yanchor": "top",
            }
        ],
    )
    return Chart("Voltage at each bus (schematic)" if tree.is_schematic else "Voltage at each bus", made)


def _colours(limits: Limits, lowest: float, highest: float) -> dict[str, object]:
    """Pale in the middle, strong at the limits, and darkest at the extremes beyond them."""
    margin = (limits.high - limits.low) / 8
    least = min(lowest, limits.low - margin)
    most = max(highest, limits.high + margin)
    stops = (np.array([least, *np.linspace(limits.low, limits.high, 5), most]) - least) / (most - least)
    colours = ("#4a0012", "#d6402f", "#f6b26b", "#dfe6d8", "#8ec4e6", "#2f7fc9", "#2d004b")
    return {
        "colorscale": list(zip(stops.tolist(), colours, strict=True)),
        "cmin": least,
        "cmax": most,
        "colorbar": {"title": "pu", "thickness": 12, "outlinewidth": 0},
    }


def voltage_profile(history: History, tree: Tree) -> Chart:
    tally = history.tally
    per_unit = history.snapshot
    points = tally.points
    km = tree.km[tally.points.bus]
    phases, upstream = tree.phases(points)
    marked = np.argsort(tally.limits.margin(per_unit))[:_MARKED_POINTS]
    traces = []
    for first, second in sorted(set(map(tuple, phases.tolist())), key=lambda each: (each[1] > 0, each)):
        on_phase = (phases == (first, second)).all(axis=1)
        fed = np.flatnonzero(on_phase & (upstream >= 0))
        ends = np.column_stack([upstream[fed], fed])
        own = marked[on_phase[marked]]
        first_colour = 3 if second else 0  # line-to-line voltages have colours of their own
        colour = COLOURS[(first_colour + first - 1) % len(COLOURS)]
        name = f"phase {first}-{second}" if second else f"phase {first}"
        traces += [
            go.Scatter(
                x=segments(ends, km),
                y=segments(ends, per_unit),
                mode="lines",
                line={"color": colour, "width": 1},
                name=name,
                legendgroup=name,
                hoverinfo="skip",
            ),
            go.Scatter(
                x=km[own],
                y=per_unit[own],
                text=[literal(points.names[k]) for k in own],
                mode="markers",
                marker={
                    "color": colour,
                    "size": 5 if len(phases) <= _MARKED_POINTS else 3,
                },
                legendgroup=name,
                showlegend=False,
                hovertemplate=_HOVER,
            ),
        ]
    made = figure(traces, "distance from the source [km]", "pu", 440, legend_itemsizing="constant")
    when = summary_text.when(history.readings.time[history.worst_step].isoformat(" "))
    return Chart(
        f"Voltage against distance at the worst step, {when}", with_limits(made, tally.limits, per_unit)
    )


def with_limits(made: go.Figure, limits: Limits, shown: np.ndarray) -> go.Figure:
    """Draws the limits, and fits the axis to `shown` and the limit nearest to it."""
    for limit in (limits.low, limits.high):
        made.add_hline(limit, line={"color": ALARM, "width": 1, "dash": "dash"})
    low = np.nanmin(shown)
    high = np.nanmax(shown)
    nearest = limits.low if low - limits.low < limits.high - high else limits.high
    low = min(low, nearest)
    high = max(high, nearest)
    return made.update_yaxes(range=[low - 0.06 * (high - low), high + 0.06 * (high - low)])
