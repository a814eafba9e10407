"""The tables of an estimate's report: every customer, node, transformer and line, the worst first."""

import numpy as np
import pandas as pd

from pydsse.outputs.excursions import AT_RISK
from pydsse.outputs.reports.contents import (
    CHANCE,
    COUNT,
    PER_UNIT,
    TIME,
    Column,
    Format,
    Table,
    Tone,
    keys,
    stamps,
)
from pydsse.outputs.tally import Tally

_ASSETS = "`--assets FILE` writes every row, with more columns."
_HOURS = Format("number", 1)
_SHARE = Format("percent", 1)
_ENERGY = Format("significant", 4)


def _tones(is_outside: np.ndarray) -> list[Tone]:
    return np.where(is_outside, "alarm", "").tolist()


def _words(heading: str, values: pd.Series, tones: list[Tone]) -> Column:
    return Column(heading, values.astype(object).where(values.notna(), None).tolist(), tones=tones)


def _probability(probability: np.ndarray, steps: np.ndarray) -> Column:
    tones = np.select([steps > 0, probability >= AT_RISK], ["alarm", "caution"], "").tolist()
    return Column.of_figures("probability", probability, CHANCE, tones=tones)


def _filled(columns: list[Column]) -> list[Column]:
    return [
        column
        for k, column in enumerate(columns)
        if not k or any(value is not None for value in column.values)
    ]


def customers_table(tally: Tally, customers: pd.DataFrame) -> Table:
    low, high = tally.limits.low, tally.limits.high
    lowest, highest = customers["lowest_pu"], customers["highest_pu"]
    cut_off = customers["hours_without_supply"]
    columns = [
        Column("customer", customers["name"].tolist()),
        Column.of_figures("lowest [pu]", lowest, PER_UNIT, tones=_tones(lowest < low)),
        Column.of_figures("highest [pu]", highest, PER_UNIT, tones=_tones(highest > high)),
        Column.of_figures("hours outside", customers["hours_outside"], _HOURS),
        _probability(customers["probability"], customers["steps_outside"].to_numpy(float, na_value=0)),
        *_standard(customers),
        Column.of_figures("hours without supply", cut_off.where(cut_off > 0), _HOURS),
        Column("lowest at", stamps(customers["lowest_time"]), TIME, is_listed=False),
        Column("highest at", stamps(customers["highest_time"]), TIME, is_listed=False),
        Column.of_figures("nominal volts", customers["nominal_volts"], COUNT, is_listed=False),
        Column.of_figures("kWh drawn", customers["kwh"], _ENERGY, is_listed=False),
    ]
    text = f"The worst first. The probability is that of having truly been outside {low:g} to {high:g} pu."
    return Table(
        "Voltage at each customer", _filled(columns), keys("customer", customers["name"]), text, _ASSETS
    )


def _standard(customers: pd.DataFrame) -> list[Column]:
    if "ansi_range" in customers:
        ranges = customers["ansi_range"]
        tones = np.select([ranges == "outside", ranges == "B"], ["alarm", "caution"], "").tolist()
        return [
            _words("ANSI range", ranges, tones=tones),
            *(
                Column.of_figures(f"{side} on 120 V", 120 * customers[f"{side}_pu"], _HOURS, is_listed=False)
                for side in ("lowest", "highest")
            ),
            Column.of_figures("hours outside range A", customers["hours_outside_a"], _HOURS, is_listed=False),
            Column.of_figures("hours outside range B", customers["hours_outside_b"], _HOURS, is_listed=False),
        ]
    if "en50160" in customers:
        return [
            _words("EN 50160", customers["en50160"], tones=_tones(customers["en50160"] == "fails")),
            Column.of_figures("within, worst week", customers["weekly_share_within"], _SHARE),
        ]
    return []


def nodes_table(tally: Tally) -> Table:
    found, points, limits = tally.state.nodes, tally.points, tally.limits
    order = np.argsort(np.fmin(*map(limits.margin, (found.lowest.value, found.highest.value))), kind="stable")
    lowest, highest = found.lowest.value[order], found.highest.value[order]
    worst_time = tally.stamps(np.where(tally.is_low, found.lowest.time, found.highest.time)[order])
    columns = [
        Column("node", [points.names[k] for k in order]),
        Column.of_figures("lowest [pu]", lowest, PER_UNIT, tones=_tones(lowest < limits.low)),
        Column.of_figures("highest [pu]", highest, PER_UNIT, tones=_tones(highest > limits.high)),
        Column("worst at", stamps(worst_time.where(~np.isnan(lowest))), TIME),
        Column.of_figures("hours outside", found.hours[order], _HOURS),
        _probability(found.probability[order], found.steps[order]),
    ]
    buses = keys("bus", (tally.feeder.buses.names[bus] for bus in points.bus[order]))
    rest = "`--out FILE` writes every node at every step."
    return Table("Voltage at each node", _filled(columns), buses, "The worst first.", rest)


def loading_table(kind: str, elements: pd.DataFrame) -> Table:
    """`kind` is transformer or line."""
    peak = elements["peak_loading"]
    columns = [
        Column(kind, elements["name"].tolist()),
        Column.of_figures("kVA", elements["rated_kva"], _ENERGY),
        Column.of_figures("rating [A]", elements["rated_amps"], COUNT),
        Column.of_figures("peak", peak, _SHARE, tones=_tones(peak > 1)),
        Column.of_figures("sigma", elements["peak_sigma"], _SHARE),
        Column.of_figures("hours over", elements["hours_outside"], _HOURS),
        _probability(elements["probability"], elements["steps_outside"].to_numpy(float, na_value=0)),
        Column.of_figures("loss [kWh]", elements["loss_kwh"], Format("number", 1)),
        Column("peak at", stamps(elements["peak_time"]), TIME, is_listed=False),
        Column.of_figures(
            "customers", elements["customers"].to_numpy(float, na_value=np.nan), COUNT, is_listed=False
        ),
    ]
    against = "nameplate" if kind == "transformer" else "normal rating"
    text = f"The most loaded first, by its worst phase against its {against}."
    return Table(f"{kind.title()}s", _filled(columns), keys(kind, elements["name"]), text, _ASSETS)
