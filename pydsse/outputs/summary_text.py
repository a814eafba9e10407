"""A summary and scores as the text that the terminal and the reports both show."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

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
        ""
        if within is None
        else f"(the worst customer has {within:.1%} of its 10-minute means within ±10% {period})"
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
        detail += f"; {amount(summary['kwh_not_supplied'])} kWh not supplied)" if count else ")"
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
            detail = f"({risk}the most loaded is {most['name']}, at {loading(most)})"
            value = f"{assets['outside']:,} of {assets['count']:,}"
            yield Fact(f"Overloaded {noun}s", value, detail, assets["outside"] > 0, "loading")
    supplied, peak = energy["supplied_kwh"], energy["peak"]
    if not energy["hours"]:
        yield Fact("Supplied", f"{amount(peak['kw'])} kW")
        return

    def share(kwh: float) -> str:
        return f"{kwh / supplied:.1%} of the supply; " if supplied > abs(kwh) / 2 else ""

    yield Fact("Supplied", f"{amount(supplied)} kWh", f"(peak {amount(peak['kw'])} kW, {when(peak['time'])})")
    lost = f"{amount(energy['line_loss_kwh'])} in lines, {amount(energy['transformer_loss_kwh'])} in transformers"
    yield Fact("Losses", f"{amount(energy['loss_kwh'])} kWh", f"({share(energy['loss_kwh'])}{lost})")
    if (kwh := energy["unaccounted_kwh"]) is not None:
        sigma, unread = energy["unaccounted_sigma"], energy["unmetered_kwh"]
        detail = f"({share(kwh)}devices without readings drew about {amount(unread)})"
        yield Fact(
            "Unaccounted for", f"{amount(kwh)} ± {amount(sigma)} kWh", detail, abs(kwh - unread) > 3 * sigma
        )


def amount(value: float) -> str:
    return f"{round(value, 1) + 0.0:,.{int(abs(value) < 100)}f}"


def loading(row: Summary) -> str:
    """An asset's peak, with its sigma."""
    peak, sigma = row["peak_loading"], row["peak_sigma"]
    if sigma is None:
        return f"{peak:.0%}"
    return f"{peak:.1%} ± {sigma:.1%}" if sigma < 0.01 else f"{peak:.0%} ± {sigma:.0%}"


def chance(probability: float | None) -> str:
    return "unknown" if probability is None else ">99%" if probability > 0.99 else f"{probability:.0%}"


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
