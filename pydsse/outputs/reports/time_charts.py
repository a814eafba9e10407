"""Charts of the estimates and the readings over time."""

import itertools

import numpy as np
import plotly.graph_objects as go

from pydsse.estimator.interface import FAILED, POOR_FIT
from pydsse.models.metrics import Z95
from pydsse.outputs.reports.feeder_charts import with_limits
from pydsse.outputs.reports.history import History
from pydsse.outputs.reports.page import ALARM, COLOURS, Chart, figure, literal

_WORST_NODES = 4
_WORST_CHANNELS = 20


def _span_times(history: History) -> np.ndarray:
    """Each span's start, as local time."""
    return np.datetime_as_string(history.readings.time[history.starts].tz_localize(None).to_numpy(), "s")


def worst_nodes(history: History) -> list[Chart]:
    """The two worst buses, the worst at each limit, and the worst that has a voltmeter."""
    tally = history.tally
    points = history.tally.points
    column = {name: k for k, name in enumerate(history.readings.sensors.channels.names)}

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
    tally = history.tally
    time = _span_times(history)
    line = (history.lowest if is_low else history.highest)[:, point]
    band = Z95 * history.sigma[:, point]
    side = ""
    if history.steps_a_span > 1:
        side = "lowest " if is_low else "highest "
    traces = []
    shown = [line, line - band, line + band]
    if np.isfinite(band).any() and len(time) > 1:
        edge = {"x": time, "mode": "lines", "line_width": 0, "hoverinfo": "skip", "legendgroup": "band"}
        traces += [
            go.Scatter(y=shown[1], showlegend=False, **edge),
            go.Scatter(y=shown[2], name="95% band", fill="tonexty", fillcolor="rgba(0,114,178,0.25)", **edge),
        ]
    if columns:
        read = np.linalg.norm(history.readings.values[:, columns], axis=1) / tally.points.base_volts[point]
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
    return Chart(title, with_limits(made, tally.limits, np.concatenate(shown)))


def gaps_over_time(history: History) -> Chart:
    code = history.code
    time = _span_times(history)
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


def worst_channels(history: History) -> list[Chart]:
    names = history.readings.sensors.channels.names
    time = _span_times(history)
    flagged = history.suspects.sum(axis=0)
    missing = history.missing.sum(axis=0)
    by_suspects, by_gaps = (
        np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)] for counts in (flagged, missing)
    )
    half = _WORST_CHANNELS // 2
    chosen = list(dict.fromkeys([*by_suspects[:half], *by_gaps, *by_suspects[half:]]))[:_WORST_CHANNELS]
    if not chosen:
        return []
    labels = np.array([literal(names[k]) for k in chosen])
    steps = np.diff(history.starts, append=len(history.code))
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
