"""A summary and scores as the text that the terminal and the reports both show."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydsse.outputs.excursions import AT_RISK
from pydsse.outputs.summary import Summary

_SCORES = {
    "missing": ("missing", ".0%"),
    "noise": ("noise", ".1%"),
    "v_mae": ("V MAE [V]", ".3g"),
    "i_mae": ("I MAE [A]", ".3g"),
    "vmag_mae_pu": ("|V| MAE [pu]", ".2e"),
    "vmag_rmse_pct": ("|V| RMSE [%]", ".3g"),
    "vang_mae_rad": ("angle MAE [rad]", ".2e"),
    "coverage": ("95% holds", ".1%"),
    "failed": ("failed", "d"),
}


@dataclass(frozen=True)
class Table:
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    total: int  # rows, with those that are not listed


@dataclass(frozen=True)
class Fact:
    label: str
    value: str
    detail: str = ""
    alarming: bool = False
    topic: str = ""  # for a fact that leads a report: the section that says more


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def when(time: str) -> str:
    return re.sub(r"( \d\d:\d\d):00(?!\.)", r"\1", time)


def scope(summary: Summary) -> str:
    return (
        f"{counted(summary['steps'], 'step')} from {when(summary['start'])} to {when(summary['end'])}; "
        f"{counted(summary['nodes'], 'node')}; {counted(summary['channels'], 'channel')}, "
        f"with {summary['missing']:.1%} of the readings missing; {summary['model']} model"
    )


def facts(summary: Summary) -> list[Fact]:
    """The customers' come first."""
    found = [*_voltage_facts(summary), *_event_facts(summary), *_flow_facts(summary)]
    statuses = summary["statuses"]
    if record := summary["unbalance"]:
        found.append(
            Fact("Worst unbalance", f"{record['ratio']:.2%}", f"at {record['bus']}, {when(record['time'])}")
        )
    if (count := summary["suspect_readings"]) is None:
        found.append(Fact("Suspect readings", "not checked", "(a network does not test them)"))
    else:
        where = f"({counted(summary['suspect_channels'], 'suspect meter')})" if count else ""
        found.append(Fact("Suspect readings", f"{count:,}", where))
    details = []
    if statuses["failed"]:
        details.append(f"first at {when(summary['failed_times'][0])}")
    if statuses["poor-fit"]:
        details.append(f"{statuses['poor-fit']:,} fit poorly")
    if statuses["no-readings"]:
        details.append(f"{statuses['no-readings']:,} had no readings")
    detail = f"({'; '.join(details)})" if details else ""
    found.append(Fact("Failed snapshots", f"{statuses['failed']:,}", detail, statuses["failed"] > 0))
    if warning := summary.get("model_warning"):
        found.append(Fact("The feeder's model", "looks wrong:", warning, True))
    return found


def _voltage_facts(summary: Summary) -> Iterator[Fact]:
    (low, high), customers = summary["limits"], summary["customers"]
    for side in ("lowest", "highest"):
        if record := customers[side] or summary[side]:
            who = f" ({record['customer']})" if "customer" in record else ""
            where = f"at {record['node']}{who}, {when(record['time'])}"
            outside = not low <= record["v_pu"] <= high
            yield Fact(f"{side.title()} voltage", f"{record['v_pu']:.4f} pu", where, outside)
    if customers["lowest"]:
        counts = (customers[key] for key in ("outside", "at_risk", "expected_outside", "steps_outside"))
        fact = _outside(f"Outside {low:g} to {high:g} pu", "customer", summary["steps"], *counts)
        yield replace(fact, topic="customers")
    if standard := summary["standard"]:
        yield replace(_standard_fact(standard, customers["count"]), topic="customers")
    if summary["lowest"]:
        counts = (
            summary[key]
            for key in ("nodes_outside", "nodes_at_risk", "nodes_expected_outside", "steps_outside")
        )
        label = "In the whole network" if customers["lowest"] else f"Outside {low:g} to {high:g} pu"
        yield _outside(label, "node", summary["steps"], *counts)


def _outside(
    label: str, noun: str, steps: int, count: int, at_risk: int, expected: int | None, often: int
) -> Fact:
    """What the estimate shows, unless the sigmas make more than that likely."""
    during = f"in {often:,} of {counted(steps, 'step')}"
    if expected and expected > count:
        detail = f"({count:,} as estimated{f', {during}' if count else ''}; {at_risk:,} more at risk)"
        return Fact(label, f"probably {counted(expected, noun)}", detail, True)
    risk = f"({at_risk:,}{' more' if count else ''} at risk)" if at_risk else ""
    return Fact(label, counted(count, noun), f"{during if count else ''} {risk}".strip(), count > 0)


def _standard_fact(standard: Summary, customers: int) -> Fact:
    if standard["name"] == "ansi":
        value = f"{counted(standard['outside_a'], 'customer')} outside range A,"
        return Fact(
            "ANSI C84.1", value, f"{standard['outside_b']:,} outside range B", standard["outside_a"] > 0
        )
    within, days = standard["weekly_share_within"], standard["days"]
    period = (
        "in the worst week" if days >= 7 else f"in {days:.2g} days, which is less than the standard's week"
    )
    detail = (
        "" if within is None else f"(at least {within:.1%} of the 10-minute means are within ±10% {period})"
    )
    value = (
        f"not met at {standard['failing']:,} of {counted(customers, 'customer')}"
        if standard["failing"]
        else "met"
    )
    return Fact("EN 50160", "not known" if within is None else value, detail, standard["failing"] > 0)


def _event_facts(summary: Summary) -> Iterator[Fact]:
    if (count := summary["event_count"]) is None:
        return
    without, detail = summary["customers"]["without_supply"], ""
    if without:
        detail = f"({counted(without, 'customer')} lost supply"
        detail += f"; {_amount(summary['kwh_not_supplied'])} kWh not supplied)" if count else ")"
    yield Fact("Events", f"{count:,}", detail, count + without > 0, "events")


def _flow_facts(summary: Summary) -> Iterator[Fact]:
    if not (energy := summary["energy"]) or not energy["peak"]:
        return
    for noun in ("transformer", "line"):
        assets = summary[f"{noun}s"]
        if assets["ranking"] and (most := assets["ranking"][0])["peak_loading"] is not None:
            risk = (
                f"{assets['at_risk']:,}{' more' if assets['outside'] else ''} at risk; "
                if assets["at_risk"]
                else ""
            )
            detail = f"({risk}the most loaded is {most['name']}, at {_loading(most)})"
            value = f"{assets['outside']:,} of {assets['count']:,}"
            yield Fact(f"Overloaded {noun}s", value, detail, assets["outside"] > 0, "loading")
    supplied, peak = energy["supplied_kwh"], energy["peak"]
    if not energy["hours"]:
        yield Fact("Supplied", f"{_amount(peak['kw'])} kW")
        return

    def share(kwh: float) -> str:
        return f"{kwh / supplied:.1%} of the supply; " if supplied > abs(kwh) / 2 else ""

    yield Fact(
        "Supplied", f"{_amount(supplied)} kWh", f"(peak {_amount(peak['kw'])} kW, {when(peak['time'])})"
    )
    lost = f"{_amount(energy['line_loss_kwh'])} in lines, {_amount(energy['transformer_loss_kwh'])} in transformers"
    yield Fact("Losses", f"{_amount(energy['loss_kwh'])} kWh", f"({share(energy['loss_kwh'])}{lost})")
    if (kwh := energy["unaccounted_kwh"]) is not None:
        sigma, unread = energy["unaccounted_sigma"], energy["unmetered_kwh"]
        detail = f"({share(kwh)}devices without readings drew about {_amount(unread)})"
        yield Fact(
            "Unaccounted for", f"{_amount(kwh)} ± {_amount(sigma)} kWh", detail, abs(kwh - unread) > 3 * sigma
        )


def _amount(value: float) -> str:
    return f"{round(value, 1) + 0.0:,.{int(abs(value) < 100)}f}"


def _loading(row: Summary) -> str:
    return f"{row['peak_loading']:.0%}" + (
        f" ± {row['peak_sigma']:.0%}" if row["peak_sigma"] is not None else ""
    )


def chance(probability: float | None) -> str:
    return "unknown" if probability is None else ">99%" if probability > 0.99 else f"{probability:.0%}"


def findings(summary: Summary) -> list[Table]:
    """The tables that have rows. Nodes are listed only where no customer is."""
    customers = _customers_table(summary)
    suspects = [
        (r["channel"], f"{r['readings']:,}", f"{r['share']:.2%}", f"{r['sigmas']:,.0f}")
        for r in summary["suspects"]
    ]
    headings = ("channel", "suspect readings", "share", "worst [sigmas]")
    tables = (
        customers,
        *([_standard_table(summary["standard"])] if summary["standard"] else []),
        _events_table(summary),
        *(
            _overloads_table(summary[f"{noun}s"], noun)
            for noun in ("transformer", "line")
            if summary["energy"]
        ),
        *([] if customers.rows else [_nodes_table(summary)]),
        Table("Suspect meters", headings, suspects, summary["suspect_channels"]),
    )
    return [table for table in tables if table.rows]


def _of_concern(assets: Summary) -> list[Summary]:
    return [row for row in assets["ranking"] if row["steps_outside"] or (row["probability"] or 0) >= AT_RISK]


def _customers_table(summary: Summary) -> Table:
    (low, high), customers, rows = summary["limits"], summary["customers"], []
    for r in _of_concern(customers):
        side = "lowest" if r["lowest_pu"] - low <= high - r["highest_pu"] else "highest"
        worst = f"{r[f'{side}_pu']:.4f}" + (
            f" ± {r[f'{side}_sigma']:.4f}" if r[f"{side}_sigma"] is not None else ""
        )
        rows.append(
            (
                r["name"],
                worst,
                when(r[f"{side}_time"]),
                f"{r['hours_outside']:,.1f}",
                chance(r["probability"]),
            )
        )
    headings = ("customer", "worst [pu]", "at", "hours outside", "probability")
    return Table(
        "Customers outside the limits, or at risk",
        headings,
        rows,
        customers["outside"] + customers["at_risk"],
    )


def _standard_table(standard: Summary) -> Table:
    ranking = standard["ranking"]
    if standard["name"] == "ansi":
        figures = [
            (120 * r["lowest_pu"], 120 * r["highest_pu"], r["hours_outside_a"], r["hours_outside_b"])
            for r in ranking
        ]
        rows = [
            (r["name"], *(f"{each:,.1f}" for each in own)) for r, own in zip(ranking, figures, strict=True)
        ]
        headings = ("customer", "lowest [V]", "highest [V]", "hours outside A", "hours outside B")
        return Table("Customers outside ANSI range A, on a 120 V base", headings, rows, standard["outside_a"])
    rows = [
        (
            r["name"],
            f"{r['weekly_share_within']:.1%}",
            f"{r['lowest_mean_pu']:.4f}",
            f"{r['highest_mean_pu']:.4f}",
        )
        for r in ranking
    ]
    titles = ("customer", "within ±10%", "lowest mean [pu]", "highest mean [pu]")
    return Table("Customers at whom EN 50160 is not met", titles, rows, standard["failing"])


def _events_table(summary: Summary) -> Table:
    """The gravest first."""
    rows = [
        (
            f"{r['kind']} at {_shortened(r['element'], r['likeliest'])}",
            when(r["start"]),
            when(r["end"]),
            f"{r['customers']:,}",
            _amount(r["kwh_not_supplied"]),
            chance(r["probability"]),
        )
        for r in sorted(summary["events"], key=lambda r: -r["kwh_not_supplied"])
    ]
    headings = ("event", "from", "to", "customers", "kWh not supplied", "probability")
    return Table("Events", headings, rows, summary["event_count"] or 0)


def _shortened(element: str, likeliest: str) -> str:
    """A group of more than two is named by its likeliest."""
    group, via, tie = element.partition(" via ")
    others = group.count(" or ")
    return f"{likeliest.partition(' via ')[0]} or {others} others{via}{tie}" if others > 1 else element


def _overloads_table(assets: Summary, noun: str) -> Table:
    key, unit = ("rated_amps", "A") if noun == "line" else ("rated_kva", "kVA")
    rows = [
        (
            r["name"],
            f"{r[key]:,g}",
            _loading(r),
            when(r["peak_time"]),
            f"{r['hours_outside']:,.1f}",
            chance(r["probability"]),
        )
        for r in _of_concern(assets)
    ]
    headings = (noun, f"rating [{unit}]", "peak", "at", "hours over", "probability")
    return Table(
        f"{noun.title()}s over their rating, or at risk",
        headings,
        rows,
        assets["outside"] + assets["at_risk"],
    )


def _nodes_table(summary: Summary) -> Table:
    rows = [
        (r["node"], f"{r['v_pu']:.4f}", when(r["time"]), f"{r['steps']:,}", chance(r["probability"]))
        for r in summary["violations"] + summary["at_risk"]
    ]
    headings = ("node", "worst [pu]", "at", "steps outside", "probability")
    total = summary["nodes_outside"] + summary["nodes_at_risk"]
    return Table("Nodes outside the limits, or at risk", headings, rows, total)


def model_names(rows: Sequence[dict[str, Any]]) -> dict[tuple[str, str | None], str]:
    """By kind and path: a model's kind, or its folder where the kind does not tell it apart."""
    models = list(dict.fromkeys((row["model"], row["path"]) for row in rows))
    names = {}
    for kind, path in models:
        alike = [Path(other or kind).name for each, other in models if each == kind]
        folder = Path(path or kind).name
        names[kind, path] = kind if len(alike) == 1 else folder if alike.count(folder) == 1 else str(path)
    return names


def shown_scores(rows: Sequence[dict[str, Any]]) -> dict[str, tuple[str, str]]:
    """The heading and the format of each score that some row has."""
    return {key: style for key, style in _SCORES.items() if key == "missing" or any(row[key] for row in rows)}


def scores(rows: Sequence[dict[str, Any]]) -> Table:
    shown = shown_scores(rows)
    names = model_names(rows)
    cells = [
        [
            names[row["model"], row["path"]],
            *("" if row[key] is None else format(row[key], style) for key, (_, style) in shown.items()),
        ]
        for row in rows
    ]
    return Table("Scores", ["model", *(heading for heading, _ in shown.values())], cells, len(cells))
