"""The options of the table reader."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import pandas as pd

from pydsse.errors import InputError


@dataclass(frozen=True)
class Layout:
    """What a table does not say about itself. docs/readings.md explains each field."""

    # from a file's stem, a column or a meter, to a quantity or "ignore"
    quantities: Mapping[str, str] = field(default_factory=dict)
    time_column: str | None = None
    day_first: bool | None = None
    timezone: str | None = None
    decimal: str | None = None
    duplicates: str = "refuse"  # or first, last, mean
    every: str | None = None
    energy_hours: float | None = None
    unit_check: bool = True

    def __post_init__(self) -> None:
        if self.duplicates not in ("refuse", "first", "last", "mean"):
            raise InputError(f"duplicates can be first, last or mean, not {self.duplicates!r}")
        if self.decimal not in (None, ".", ","):
            raise InputError(f"the decimal mark is . or , and not {self.decimal!r}")
        if self.energy_hours is not None and not self.energy_hours > 0:
            raise InputError(f"an energy interval is a positive number of hours, not {self.energy_hours}")
        if self.every and not (
            re.search("[a-zA-Z]", self.every)
            and pd.to_timedelta(self.every, errors="coerce") > pd.Timedelta(0)
        ):
            raise InputError(f"{self.every!r} is not an interval, such as 15min or 1h")
