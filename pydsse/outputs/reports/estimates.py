"""The report of `pydsse estimate`."""

import itertools

import numpy as np
import plotly.graph_objects as go

from pydsse.estimator.interface import FAILED, POOR_FIT
from pydsse.models.metrics import Z95
from pydsse.outputs import summary_text
from pydsse.outputs.reports.geometry import Tree, segments
from pydsse.outputs.reports.history import History
from pydsse.outputs.reports.page import ALARM, COLOURS, GREY, INK, Chart, Section, figure, literal, render
from pydsse.outputs.summary import Summary, Tally
from pydsse.outputs.voltage_limits import Limits

_WORST_NODES, _WORST_CHANNELS, _LABELLED_BUSES, _MARKED_POINTS = 4, 20, 25, 1000
_HOVER = "%{text}<br>%{y:.4f} pu<extra></extra>"


def page(history: History, summary: Summary) -> str:
    tally, sections = history.tally, []
    tables = summary_text.findings(summary)
    meters = [tables.pop()] if summary["suspects"] else []
    spans = f" Each point stands for {history.steps_a_span:,} steps." * (history.steps_a_span > 1)
    if summary["lowest"]:
        tree = Tree(tally.feeder)
        basis = "Line to line where a system has no ground. " * bool(len(tally.feeder.floating_pairs))
        basis += "No voltage is metered, so the level rests on the model's source." * (
            not summary["voltage_metered"]
        )
        band = (
            "with its 95% band"
            if np.isfinite(history.sigma).any()
            else "for which a network gives no error band"
        )
        sections += [
            Section("Along the feeder", basis, [_map(tally, tree), _profile(history, tree)]),
            Section(
                "The worst nodes over time", f"The estimate, {band}.{spans}", _worst_nodes(history), tables
            ),
        ]
    if summary["missing"] or summary["suspect_readings"] or summary["statuses"]["ok"] < summary["steps"]:
        sections.append(
            Section("Gaps and suspects", spans, [_coverage(history), *_channels(history)], meters)
        )
    else:
        sections.append(Section("Gaps and suspects", "No reading is missing, and none was flagged."))
    return render(
        f"Voltages of {summary['feeder']}", summary_text.scope(summary), summary_text.facts(summary), sections
    )


def _map(tally: Tally, tree: Tree) -> Chart:
    buses, points, limits = tally.feeder.buses, tally.points, tally.limits
    x, y = tree.positions().T
    x, y = x - x.min(), y - y.min()
    lowest, highest = np.full((2, len(buses.names)), np.nan)
    np.fmin.at(lowest, points.bus, tally.lowest)
    np.fmax.at(highest, points.bus, tally.highest)
    worst = np.where(limits.margin(lowest) <= limits.margin(highest), lowest, highest)
    shown = np.flatnonzero(np.isfinite(worst))
    shown = shown[np.argsort(-limits.margin(worst[shown]))]  # the worst on top
    nodes = tally.readings.sensors.channels.node
    metered, source = (
        np.unique(buses.of_node[nodes[nodes >= 0]]),
        buses.of_node[tally.feeder.source_nodes[:1]],
    )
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
    return Chart("Voltage at each bus" + " (schematic)" * tree.is_schematic, made)


def _colours(limits: Limits, lowest: float, highest: float) -> dict[str, object]:
    """Pale in the middle, strong at the limits, and darkest at the extremes beyond them."""
    reach = (limits.high - limits.low) / 8
    least, most = min(lowest, limits.low - reach), max(highest, limits.high + reach)
    stops = (np.array([least, *np.linspace(limits.low, limits.high, 5), most]) - least) / (most - least)
    colours = ("#4a0012", "#d6402f", "#f6b26b", "#dfe6d8", "#8ec4e6", "#2f7fc9", "#2d004b")
    return {
        "colorscale": list(zip(stops.tolist(), colours, strict=True)),
        "cmin": least,
        "cmax": most,
        "colorbar": {"title": "pu", "thickness": 12, "outlinewidth": 0},
    }


def _profile(history: History, tree: Tree) -> Chart:
    tally, per_unit = history.tally, history.snapshot
    points, km = tally.points, tree.km[tally.points.bus]
    phases, upstream = tree.phases(points)
    marked = np.argsort(tally.limits.margin(per_unit))[:_MARKED_POINTS]
    traces = []
    for phase in sorted(set(phases), key=lambda each: (len(each), each)):
        fed = np.flatnonzero((phases == phase) & (upstream >= 0))
        ends, own = np.column_stack([upstream[fed], fed]), marked[phases[marked] == phase]
        colour, name = (
            COLOURS[(int(phase.split(".")[0]) - 1 + 3 * ("." in phase)) % len(COLOURS)],
            f"phase {phase.replace('.', '-')}",
        )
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
    when = summary_text.when(tally.readings.time[history.worst_step].isoformat(" "))
    return Chart(
        f"Voltage against distance at the worst step, {when}", _with_limits(made, tally.limits, per_unit)
    )


def _with_limits(made: go.Figure, limits: Limits, shown: np.ndarray) -> go.Figure:
    """Draws the limits, and fits the axis to `shown` and the limit nearest to it."""
    for limit in (limits.low, limits.high):
        made.add_hline(limit, line={"color": ALARM, "width": 1, "dash": "dash"})
    low, high = np.nanmin(shown), np.nanmax(shown)
    nearest = limits.low if low - limits.low < limits.high - high else limits.high
    low, high = min(low, nearest), max(high, nearest)
    return made.update_yaxes(range=[low - 0.06 * (high - low), high + 0.06 * (high - low)])


def _clock(history: History) -> np.ndarray:
    """Each span's start, as local time."""
    return np.datetime_as_string(
        history.tally.readings.time[history.starts].tz_localize(None).to_numpy(), "s"
    )


def _worst_nodes(history: History) -> list[Chart]:
    """The two worst buses, the worst at each limit, and the worst that has a voltmeter."""
    tally, points = history.tally, history.tally.points
    column = {name: k for k, name in enumerate(tally.readings.sensors.channels.names)}

    def columns(point: int) -> list[int]:
        for quantities in (("v",), ("vre", "vim")):
            names = [f"{quantity}:{points.names[point]}" for quantity in quantities]
            if all(name in column for name in names):
                return [column[name] for name in names]
        return []

    ranked = np.argsort(tally.limits.margin(tally.worst), kind="stable")
    by_bus = ranked[np.sort(np.unique(points.bus[ranked], return_index=True)[1])].tolist()
    metered = itertools.islice(filter(columns, ranked.tolist()), 1)
    extremes = [(int(tally.lowest.argmin()), True), (int(tally.highest.argmax()), False)]
    first, rest = (
        [(k, bool(tally.is_low[k])) for k in each]
        for each in (by_bus[:2], [*metered, *by_bus[:_WORST_NODES]])
    )
    chosen = first + extremes + rest
    if history.steps_a_span == 1:  # both sides are then one line
        chosen = [(point, True) for point, _ in chosen]
    return [
        _over_time(history, point, is_low, columns(point))
        for point, is_low in list(dict.fromkeys(chosen))[:_WORST_NODES]
    ]


def _over_time(history: History, point: int, is_low: bool, columns: list[int]) -> Chart:
    tally, time = history.tally, _clock(history)
    line, band = (history.lowest if is_low else history.highest)[:, point], Z95 * history.sigma[:, point]
    side = ("lowest " if is_low else "highest ") * (history.steps_a_span > 1)
    traces, shown = [], [line, line - band, line + band]
    if np.isfinite(band).any() and len(time) > 1:
        edge = {"x": time, "mode": "lines", "line_width": 0, "hoverinfo": "skip", "legendgroup": "band"}
        traces += [
            go.Scatter(y=shown[1], showlegend=False, **edge),
            go.Scatter(y=shown[2], name="95% band", fill="tonexty", fillcolor="rgba(0,114,178,0.25)", **edge),
        ]
    if columns:
        read = np.linalg.norm(tally.readings.values[:, columns], axis=1) / tally.points.base_volts[point]
        read = (np.fmin if is_low else np.fmax).reduceat(read, history.starts).astype(np.float32)
        shown.append(np.clip(read, line - 0.02, line + 0.02))  # a gross error must not flatten the chart
        traces.append(
            go.Scatter(
                x=time, y=read, name=f"{side}reading", mode="markers", marker={"color": COLOURS[1], "size": 3}
            )
        )
    mode, bars = ("lines", None) if len(time) > 1 else ("markers", {"array": band})
    traces.append(
        go.Scatter(
            x=time,
            y=line,
            name=f"{side}estimate",
            mode=mode,
            line={"color": COLOURS[0], "width": 1.2},
            error_y=bars,
        )
    )
    made = figure(traces, y="pu", height=260, showlegend=True, hovermode="x unified", yaxis_hoverformat=".4f")
    made.update_xaxes(type="date" if len(time) > 1 else "category")
    title = f"{tally.points.names[point]} ({tally.points.base_volts[point]:,.0f} V)"
    return Chart(title, _with_limits(made, tally.limits, np.concatenate(shown)))


def _coverage(history: History) -> Chart:
    code, time = history.tally.code, _clock(history)
    readings = np.diff(history.starts, append=len(code)) * history.missing.shape[1]
    mode = "lines" if len(time) > 1 else "markers"
    traces = [
        go.Scatter(
            x=time,
            y=counts.sum(axis=1) / readings,
            name=name,
            mode=mode,
            line={"color": colour, "width": 1.2, "shape": "hv"},
        )
        for name, counts, colour in (
            ("missing", history.missing, COLOURS[0]),
            ("suspect", history.suspects, COLOURS[1]),
        )
    ]
    for name, status, colour in (("poor fit", POOR_FIT, COLOURS[4]), ("failed", FAILED, ALARM)):
        spans = np.unique(np.flatnonzero(code == status) // history.steps_a_span)
        marker = {"color": colour, "symbol": "triangle-up", "size": 8}
        traces.append(
            go.Scatter(x=time[spans], y=np.zeros(len(spans)), name=name, mode="markers", marker=marker)
        )
    made = figure(
        traces, y="share of the readings", height=340, yaxis={"tickformat": ".3~%", "rangemode": "tozero"}
    )
    return Chart("All channels", made)


def _channels(history: History) -> list[Chart]:
    names, time = history.tally.readings.sensors.channels.names, _clock(history)
    flagged, missing = history.suspects.sum(axis=0), history.missing.sum(axis=0)
    by_suspects, by_gaps = (
        np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)] for counts in (flagged, missing)
    )
    half = _WORST_CHANNELS // 2
    chosen = list(dict.fromkeys([*by_suspects[:half], *by_gaps, *by_suspects[half:]]))[:_WORST_CHANNELS]
    if not chosen:
        return []
    labels, steps = (
        np.array([literal(names[k]) for k in chosen]),
        np.diff(history.starts, append=len(history.tally.code)),
    )
    span, row = np.nonzero(history.suspects[:, chosen])
    traces = [
        go.Heatmap(
            x=time,
            y=labels,
            z=(history.missing[:, chosen].T / steps).astype(np.float32),
            zmin=0,
            zmax=1,
            colorscale=["#f7f9fb", COLOURS[0]],
            showscale=False,
            ygap=2,
            hovertemplate="%{y}<br>%{x}<br>%{z:.0%} missing<extra></extra>",
        ),
        go.Scatter(
            x=time[span],
            y=labels[row],
            name="suspect",
            mode="markers",
            marker={"color": COLOURS[1], "size": 4},
        ),
    ]
    made = figure(
        traces,
        height=340,
        showlegend=True,
        yaxis={"type": "category", "autorange": "reversed", "dtick": 1, "tickfont_size": 10},
    )
    return [Chart("The channels with the most gaps (blue) and suspects", made)]
