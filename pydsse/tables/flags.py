"""Quality flags: the readings that they mark as not measured become gaps."""

import re
from collections.abc import Sequence

import numpy as np

from pydsse.metering.channels import normalised
from pydsse.tables.cells import Cells, distinct
from pydsse.tables.findings import Findings

_BAD = re.compile(
    r"^e$|\b(bad|est|estimated?|interpolated|substituted?|edited|manual|invalid|missing|questionable|suspect|uncertain|stale|error|fail\w*)\b"
)
_GOOD = ("", "a", "act", "actual", "active", "good", "ok", "valid", "validated", "measured", "normal", "raw")
_ESTIMATED = {  # in a column of that name
    **dict.fromkeys(("y", "yes", "true", "1"), "estimated"),
    **dict.fromkeys(("n", "no", "false", "0"), "actual"),
}


def flagged(cells: Cells, name: str, stated: Sequence[str] | str | None, findings: Findings) -> np.ndarray:
    """The rows whose flag in that column is one of those `stated`, or by default says that they are bad."""
    dropped = set(map(normalised, stated.split(",") if isinstance(stated, str) else stated or ())) - {""}
    codes, first = distinct([cells.columns[name]])
    flags = [normalised(flag or "") for flag in cells.taken(first, [name]).text(name).to_pylist()]
    if "estimated" in name:
        flags = [_ESTIMATED.get(flag, flag) for flag in flags]
    is_bad = [
        bool(_BAD.search(flag.replace("_", " "))) if stated is None else flag in dropped for flag in flags
    ]
    for flag, bad, count in zip(flags, is_bad, np.bincount(codes), strict=True):
        if bad:
            findings.count(f"{cells.label}: flagged rows are left out", flag, count)
        elif stated is None and flag not in _GOOD:
            advice = "--drop-flags names those to leave out"
            findings.count(f"{cells.label}: rows with unknown flags are kept", flag, count, advice)
    return np.take(is_bad, codes)
