"""Quality flags: the readings that they mark as not measured become gaps."""

import re

import numpy as np
import pyarrow as pa

from pydsse.metering.channels import normalised
from pydsse.tables.cells import Cells, distinct
from pydsse.tables.findings import Findings
from pydsse.tables.layout import Layout

_BAD = re.compile(
    r"^e$|\b(bad|est|estimated?|interpolated|substituted?|edited|manual|invalid|missing|questionable|suspect|uncertain|stale|error|fail\w*)\b"
)
_GOOD = ("", "a", "act", "actual", "good", "ok", "valid", "validated", "measured", "normal", "raw")


class Flags:
    def __init__(self, columns: dict[str, list[str]], layout: Layout, findings: Findings) -> None:
        """`columns` are those of flags, each with the columns of readings that it is about."""
        self._columns = columns
        self._findings = findings
        given = layout.drop_flags.split(",") if isinstance(layout.drop_flags, str) else layout.drop_flags
        self._dropped = None if given is None else set(map(normalised, given)) - {""}

    def drop(self, cells: Cells, values: dict[str, np.ndarray]) -> None:
        """Replaces the columns of `values` that have flagged readings."""
        for name, about in self._columns.items():
            codes, first = distinct([cells.columns[name]])
            flags = [
                normalised(flag or "")
                for flag in cells.columns[name].take(first).cast(pa.string()).to_pylist()
            ]
            is_bad = np.array([self._is_bad(flag) for flag in flags])
            for flag, bad, count in zip(flags, is_bad, np.bincount(codes), strict=True):
                if bad:
                    self._findings.count(f"{cells.label}: flagged rows are left out", flag, count)
                elif self._dropped is None and flag not in _GOOD:
                    advice = "--drop-flags names those to leave out"
                    self._findings.count(
                        f"{cells.label}: rows with unknown flags are kept", flag, count, advice
                    )
            if is_bad.any():
                flagged = is_bad.take(codes)
                values.update({column: np.where(flagged, np.nan, values[column]) for column in about})

    def _is_bad(self, flag: str) -> bool:
        return bool(_BAD.search(flag.replace("_", " "))) if self._dropped is None else flag in self._dropped
