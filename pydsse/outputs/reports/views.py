"""What the map of an estimate shows: voltages and loading."""

import numpy as np
import pandas as pd

from pydsse.models.metrics import Z95
from pydsse.outputs.excursions import Record, least_by_owner
from pydsse.outputs.reports.contents import (
    ALARM,
    CAUTION,
    PALE,
    PER_UNIT,
    Colour,
    Format,
    View,
    key,
    keys,
    plain,
    stamps,
)
from pydsse.outputs.reports.maps import Atlas
from pydsse.outputs.reports.places import phase_name
from pydsse.outputs.tally import Tally
from pydsse.outputs.voltage_limits import Limits

_DARK_RED = "#5c0a14"


def voltage_views(tally: Tally, atlas: Atlas) -> list[View]:
    """Each bus at its worst, its lowest and its highest, over its nodes and its customers' terminals."""
    limits, state = tally.limits, tally.state
    points = (tally.points, tally.customers.points)
    records = (state.nodes.lowest, state.customers.lowest, state.nodes.highest, state.customers.highest)
    found = Record(
        *(np.concatenate([getattr(each, name) for each in records]) for name in ("value", "time", "sigma"))
    )
    bus = np.concatenate([each.bus for each in 2 * points])
    phases = np.vstack([each.phases for each in 2 * points]).tolist()
    subjects = _opened_by_bus(atlas)

    def view(label: str, text: str, rank: np.ndarray) -> View:
        chosen = least_by_owner(rank, bus, len(subjects))
        chosen = chosen[(chosen >= 0) & ~np.isnan(rank[chosen])]
        is_inside = limits.margin(found.value[chosen]) >= 0
        chosen = chosen[np.lexsort((rank[chosen], is_inside))]
        value, band = found.value[chosen], Z95 * found.sigma[chosen]
        notes = [
            f"{phase_name(*phases[k])}, {time}"
            + (f"; 95% band {v - wide:.4f} to {v + wide:.4f}" if wide >= 0 else "")
            for k, time, v, wide in zip(
                chosen.tolist(),
                stamps(tally.stamps(found.time[chosen])),
                value.tolist(),
                band.tolist(),
                strict=True,
            )
        ]
        marks = [subjects[k] for k in bus[chosen].tolist()]
        outside = int(np.count_nonzero(~is_inside))
        return View(
            label, text, marks, plain(value, 5), _voltage_scale(limits), (), outside, notes, PER_UNIT, "pu"
        )

    return [
        view(
            "Worst",
            "Each bus where it came nearest to a limit, or went farthest beyond one.",
            limits.margin(found.value),
        ),
        view("Lowest", "Each bus's lowest voltage while it had supply.", found.value),
        view("Highest", "Each bus's highest voltage.", -found.value),
    ]


def _opened_by_bus(atlas: Atlas) -> list[str]:
    """A service with one customer opens that customer."""
    feeder = atlas.feeder
    subjects = keys("bus", feeder.buses.names)
    bus = np.array(atlas.device_bus, int)
    is_alone = np.bincount(bus[feeder.loads], minlength=len(subjects))[bus] == 1
    for device in np.flatnonzero(feeder.loads & is_alone & (feeder.service_points.transformer >= 0)):
        subjects[bus[device]] = key("customer", feeder.devices[device])
    return subjects


def _voltage_scale(limits: Limits) -> list[Colour]:
    """Pale in the middle, and with a leap at each limit."""
    low, high = limits.low, limits.high
    beyond, middle = 0.4 * (high - low), (low + high) / 2
    return [
        Colour(_DARK_RED, f"≤{low - beyond:.4g}", low - beyond),
        Colour("#dc3b2c", f"{low:g}\nlimit", low, is_limit=True),
        Colour("#f2b84b", "", low),
        Colour(PALE, f"{middle:.4g} pu", middle),
        Colour("#8cc3e8", "", high),
        Colour("#3657d6", f"{high:g}\nlimit", high, is_limit=True),
        Colour("#230a5c", f"≥{high + beyond:.4g}", high + beyond),
    ]


def loading_view(assets: pd.DataFrame) -> View:
    """Every transformer, and the lines that carried at least half their rating."""
    peak = assets["peak_loading"]
    marked = assets[peak >= np.where(assets["kind"] == "line", 0.5, 0)].sort_values(
        "peak_loading", ascending=False
    )
    notes = [
        time + (f"; 95% band ±{Z95 * sigma:.1%}" if sigma >= 0 else "")
        for time, sigma in zip(stamps(marked["peak_time"]), marked["peak_sigma"].tolist(), strict=True)
    ]
    scale = [
        Colour(PALE, "0", 0),
        Colour(PALE, "50%", 0.5),
        Colour(CAUTION, "", 1),
        Colour(ALARM, "100%\nlimit", 1, is_limit=True),
        Colour(_DARK_RED, "≥150%", 1.5),
    ]
    return View(
        "Loading",
        "The peak of every transformer, and of each line that reached half its rating.",
        list(map(key, marked["kind"], marked["name"])),
        plain(marked["peak_loading"], 4),
        scale,
        prominent=int((peak > 1).sum()),
        notes=notes,
        format=Format("percent", 1),
        unit="at its peak",
    )
