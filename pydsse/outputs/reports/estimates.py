"""The report of `pydsse estimate`."""

import numpy as np

from pydsse.outputs import summary_text
from pydsse.outputs.reports.feeder_charts import bus_map, voltage_profile
from pydsse.outputs.reports.geometry import Tree
from pydsse.outputs.reports.history import History
from pydsse.outputs.reports.page import Section, render
from pydsse.outputs.reports.time_charts import gaps_over_time, worst_channels, worst_nodes
from pydsse.outputs.summary import Summary


def page(history: History, summary: Summary) -> str:
    tally = history.tally
    sections = []
    tables = summary_text.findings(summary)
    meters = [tables.pop()] if summary["suspects"] else []
    spans = f" Each point stands for {history.steps_a_span:,} steps." if history.steps_a_span > 1 else ""
    if summary["lowest"]:
        tree = Tree(tally.feeder)
        basis = ""
        if tally.feeder.floating.any():
            basis += "Line to line where a system has no ground. "
        if not summary["voltage_metered"]:
            basis += "No voltage is metered, so the level rests on the model's source."
        band = (
            "with its 95% band"
            if np.isfinite(history.sigma).any()
            else "for which a network gives no error band"
        )
        sections += [
            Section("Along the feeder", basis, [bus_map(history, tree), voltage_profile(history, tree)]),
            Section(
                "The worst nodes over time", f"The estimate, {band}.{spans}", worst_nodes(history), tables
            ),
        ]
    if summary["missing"] or summary["suspect_readings"] or summary["statuses"]["ok"] < summary["steps"]:
        sections.append(
            Section("Gaps and suspects", spans, [gaps_over_time(history), *worst_channels(history)], meters)
        )
    else:
        sections.append(Section("Gaps and suspects", "No reading is missing, and none was flagged."))
    return render(
        f"Voltages of {summary['feeder']}", summary_text.scope(summary), summary_text.facts(summary), sections
    )
