"""Events, from what is abnormal at each step."""

from typing import Any

import numpy as np
import pandas as pd

_INCIDENT_TYPES = {
    "hours": float,  # since the step before, or 0 at the very first
    "kind": str,  # outage, transfer, loop, capacitor or regulator
    "likeliest": str,  # the one element that the estimate takes
    "element": str,  # all that the readings leave open, as "line.a or line.b.2 via line.tie"
    "probability": float,
    "customers": int,  # loads without supply
    "kw": float,  # that they would have drawn
}
_NO_INCIDENTS = pd.DataFrame({name: pd.Series([], dtype=kind) for name, kind in _INCIDENT_TYPES.items()})


def incidents_table(time: pd.Index, rows: list[dict[str, Any]]) -> pd.DataFrame:
    """`time` has the step of each row."""
    table = (
        pd.DataFrame(rows)[list(_INCIDENT_TYPES)].astype(_INCIDENT_TYPES)
        if rows
        else _NO_INCIDENTS.copy(False)
    )
    table.insert(0, "time", time)
    return table


def events(incidents: pd.DataFrame) -> pd.DataFrame:
    """Joins the incidents of consecutive steps. `start` and `end` are an event's first and last step.

    An event is named as it was at its likeliest step.
    """
    table = incidents.sort_values(["kind", "likeliest", "time"], ignore_index=True)
    identity = table[["kind", "likeliest"]]
    is_later = table["time"].diff() / pd.Timedelta(hours=1) > 1.001 * table["hours"]
    begins = is_later | (identity != identity.shift()).any(axis=1)
    steps = table.assign(kwh=table["kw"] * table["hours"]).groupby(np.cumsum(begins.to_numpy()))
    surest = table.loc[steps["probability"].idxmax()].set_index(steps.size().index)
    found = {
        "start": steps["time"].min(),
        "end": steps["time"].max(),
        "kind": surest["kind"],
        "element": surest["element"],
        "probability": surest["probability"],
        "likeliest": surest["likeliest"],
        "customers": steps["customers"].max(),
        "kwh_not_supplied": steps["kwh"].sum(),
    }
    return pd.DataFrame(found).sort_values(["start", "kind", "likeliest"], ignore_index=True)
