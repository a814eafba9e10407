"""A summary's lists as tables of text."""

from pydsse.outputs.excursions import AT_RISK
from pydsse.outputs.summary import Summary
from pydsse.outputs.summary_text import Table, amount, chance, loading, when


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
            amount(r["kwh_not_supplied"]),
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
            loading(r),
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
