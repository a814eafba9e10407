"""From a history to its findings."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pydsse.calibration import beliefs, equipment, switching
from pydsse.calibration.finding import Finding, ranked
from pydsse.calibration.history import FEWEST_INTERVALS, History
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
    scripted = history.sensors.channels.feeder
    search = Search(Model(history))
    usable = switching.undisturbed(search.model, search.before)
    if not usable.all() and usable.sum() >= FEWEST_INTERVALS // 2:
        search = Search(Model(history.at(usable)))
    history, before = search.model.history, search.before
    transfer = switching.likeliest_transfer(search.model, search.flow)
    search.run(progress)

    findings: list[Finding] = []
    if transfer:
        since = np.arange(len(history)) >= transfer.since
        rival = Search(Model(history.at(since).on(transfer.feeder)))
        rival.run(progress)
        misfits = [each.model.misfit(*each.model.linearised()) for each in (search, rival)]
        probability = transfer.probability(misfits[0][:, since], misfits[1])
        findings += transfer.findings(probability)
        if probability >= beliefs.CONFIDENT:
            search, history, before = rival, rival.model.history, before[:, since]

    model = search.model
    findings += impedance_findings(model, scripted)
    flow, residual = model.linearised()
    after = model.misfit(flow, residual)
    findings += Wording(model, before, after).findings()
    findings += equipment.capacitors(search, flow)
    findings += equipment.regulators(search, flow)

    def volts(values: np.ndarray) -> pd.DataFrame:
        names = np.array(model.channels.names)[model.is_voltage]
        return pd.DataFrame(values[model.is_voltage].T, history.time, names)

    read = model.readings()[0]
    modelled = (volts(each) for each in (history.values / np.exp(before), read / np.exp(after)))
    return Diagnosis(model, ranked(findings), volts(history.values), *modelled)
