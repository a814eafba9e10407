"""What calibration hands back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from pydsse.calibration.finding import CANNOT_TELL, COLUMNS
from pydsse.calibration.validation import Validation
from pydsse.grid.feeder import Feeder
from pydsse.metering.readings import Readings


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    path: Path
    original: Feeder
    feeder: Feeder  # as Master.dss in the folder gives it
    details: pd.DataFrame  # the findings, with applied, bus, customers, effect and since
    before: Validation
    after: Validation
    history: Readings  # as they were given
    # Volts by interval and channel. The modelled ones are power flows at the metered loads.
    readings: pd.DataFrame
    modelled_before: pd.DataFrame
    modelled_after: pd.DataFrame

    def __repr__(self) -> str:
        return f"<Calibration of {self.feeder.name}: {len(self.details):,} findings>"

    @property
    def findings(self) -> pd.DataFrame:
        """As findings.csv has them: those that matter most come first."""
        return self.details[COLUMNS]

    def summary(self) -> dict[str, Any]:
        """Plain values, as `pydsse calibrate --json` prints them."""
        details = self.details
        told = details[details["found"] != CANNOT_TELL]
        connections = told[told["applied"] & told["kind"].isin(["phase", "transformer"])]
        rows = details.assign(
            since=[None if pd.isna(each) else each.isoformat() for each in details["since"]]
        )
        before, after = (each.as_dict() for each in (self.before, self.after))
        return {
            "feeder": self.feeder.name,
            "path": str(self.path),
            "found": told["kind"].value_counts().to_dict(),
            "applied": told["kind"][told["applied"]].value_counts().to_dict(),
            "cannot_tell": len(details) - len(told),
            "customers_affected": int(connections["customers"].sum()),
            "rms_before_pu": before["scores"][0]["rmse_pu"],
            "rms_after_pu": after["scores"][0]["rmse_pu"],
            "before": before,
            "after": after,
            "findings": rows.astype(object).where(rows.notna(), None).to_dict("records"),
        }
