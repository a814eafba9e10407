"""From a history to its findings."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pydsse.calibration import equipment
from pydsse.calibration.finding import Finding, ranked
from pydsse.calibration.history import History
from pydsse.calibration.model import Model
from pydsse.calibration.search import Search
from pydsse.calibration.wires import impedance_findings
from pydsse.calibration.wording import Wording
from pydsse.estimator.blas_threads import one_blas_thread
from pydsse.progress import Progress, silent


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """The tables have the history's voltage channels, in volts."""

    model: Model
    findings: list[Finding]
    readings: pd.DataFrame
    modelled_before: pd.DataFrame
    modelled_after: pd.DataFrame


@one_blas_thread()
def diagnose(history: History, progress: Progress = silent) -> Diagnosis:
    search = Search(Model(history))
    search.run(progress)
    model = search.model
    findings = list(impedance_findings(model))
    flow, residual = model.linearised()
    after = model.misfit(flow, residual)
    findings += [
        *Wording(model, search.before, after).findings(),
        *equipment.capacitors(model, flow, search.shared_mean),
        *equipment.regulators(model, flow),
    ]

    def volts(values: np.ndarray) -> pd.DataFrame:
        names = np.array(model.channels.names)[model.is_voltage]
        return pd.DataFrame(values[model.is_voltage].T, history.time, names)

    read = model.readings()[0]
    modelled = (volts(each) for each in (history.values / np.exp(search.before), read / np.exp(after)))
    return Diagnosis(model, ranked(findings), volts(history.values), *modelled)
