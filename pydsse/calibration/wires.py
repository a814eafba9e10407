"""Findings about impedances.

Meters show the drop along a whole path far better than each element's share of it. So the wires behind one service
transformer are corrected together or not at all, and so are those of the primary.
"""

from collections.abc import Iterator

import numpy as np
import scipy.special

from pydsse.calibration import beliefs
from pydsse.calibration.finding import Finding, counted
from pydsse.calibration.model import Model
from pydsse.grid.feeder import Feeder
from pydsse.opendss import corrections

_WORTH_AN_EDIT = 0.01  # of an impedance
_ROUNDS = 20  # of expectation-maximisation, for the share of groups that the script has wrong


def wrong_groups(model: Model) -> tuple[np.ndarray, np.ndarray]:
    """Each impedance parameter's group, and by group the probability that the script's figures are not as good as right."""
    parameters, impedances = model.parameters, model.impedances
    secondary = model.tree.secondary[model.tree.far[impedances.element[impedances.wire]]]
    group = np.unique(secondary, return_inverse=True)[1]
    log_ratio = np.zeros(group.max(initial=-1) + 1)
    for which, covariance in parameters.covariances.values():
        wires = np.flatnonzero(which < parameters.first_device)
        for number in np.unique(group[which[wires]]).tolist():  # Savage and Dickey's ratio
            rows = wires[group[which[wires]] == number]
            values, (mean, variance) = parameters.values[which[rows]], parameters.prior(which[rows])
            posterior = covariance[rows][:, rows] + beliefs.IMPEDANCE_TOLERANCE**2 * np.eye(len(rows))
            variance = variance + beliefs.IMPEDANCE_TOLERANCE**2
            log_ratio[number] += (
                values @ np.linalg.solve(posterior, values) + np.linalg.slogdet(posterior)[1]
            ) / 2
            log_ratio[number] -= (mean**2 / variance + np.log(variance)).sum() / 2
    share = 0.5
    for _ in range(_ROUNDS):
        probability = scipy.special.expit(log_ratio + scipy.special.logit(share))
        share = (probability.sum() + 1) / (len(probability) + 2)
    return group, probability


def impedance_findings(model: Model, scripted: Feeder) -> Iterator[Finding]:
    """Also returns to the script's figures what is not to be corrected."""
    parameters, impedances, feeder, tree = model.parameters, model.impedances, model.feeder, model.tree
    group, probability = wrong_groups(model)
    values, count = parameters.of_impedances, len(impedances.element)
    is_material = np.bincount(group, np.abs(values) > 2 * beliefs.IMPEDANCE_TOLERANCE) > 0
    probability *= is_material
    values[(probability[group] < beliefs.CONFIDENT) | (np.abs(values) < _WORTH_AN_EDIT)] = 0
    wires = np.unique(impedances.wire[values != 0])
    before, after = (impedances.matrices(each, wires) for each in (0 * values, values))
    factors = np.exp(np.column_stack([values[wires], values[wires] + values[count + wires]]))
    is_uneven = np.isin(wires, impedances.wire[(values != 0) & (impedances.part == "asymmetry")])
    matrices = [each if uneven else None for each, uneven in zip(after, is_uneven, strict=True)]
    commands = corrections.impedances(scripted, impedances.element[wires], factors, matrices)

    spread = np.sqrt(parameters.variance[: parameters.first_device] + beliefs.IMPEDANCE_TOLERANCE**2)
    sure = scipy.special.ndtr((np.abs(values) - beliefs.IMPEDANCE_TOLERANCE) / spread)
    surest = np.zeros(count)
    np.maximum.at(surest, impedances.wire, sure * probability[group])
    customers, far = tree.counts(tree.device_bus), tree.far[impedances.element[wires]]
    effects = [np.abs(new - old).max() / np.abs(old).max() for old, new in zip(before, after, strict=True)]
    effects = np.array(effects) * impedances.drop[wires]

    def finding(rows: np.ndarray, chance: float, note: str) -> Finding:
        k = rows[(effects[rows] * customers[far[rows]]).argmax()]
        name = feeder.elements.names[impedances.element[wires[k]]]
        if name.startswith("line."):
            model_text, found = (_ohms(each[k]) for each in (before, after))
        else:
            model_text, found = "R and X as scripted", f"R × {factors[k, 0]:.2f}, X × {factors[k, 1]:.2f}"
        return Finding(
            *(
                "impedance",
                name,
                model_text,
                found,
                chance,
                note,
                feeder.buses.names[far[k]],
                int(customers[far[k]]),
            ),
            *(effects[k], None, tuple(commands[row] for row in rows)),
        )

    alone = surest[wires] >= beliefs.CONFIDENT
    for k in np.flatnonzero(alone).tolist():
        factor, doubt = factors[k, 0], factors[k, 0] * spread[wires[k]]
        note = f"The voltage behind it falls with load as if its resistance were {factor:.2f} ± {doubt:.2f} times the script's"
        note += f", and its reactance {factors[k, 1]:.2f} times" if factors[k, 1] != factor else ""
        note += ", with conductors that are not alike." if is_uneven[k] else "."
        yield finding(np.array([k]), surest[wires[k]], note)
    for number in np.unique(group[wires[~alone]]).tolist():
        rows = np.flatnonzero(~alone & (group[wires] == number))
        where = "behind one transformer" if tree.secondary[far[rows[0]]] >= 0 else "of the primary"
        note = (
            f"The drops along the wires {where} are not the script's, but the readings show only their sums. "
            f"What is left is shared among {counted(len(rows), 'element')} by the prior, and this one matters most."
        )
        yield finding(rows, probability[number], note)


def _ohms(matrix: np.ndarray) -> str:
    """In the positive sequence, or of one conductor."""
    own = np.diag(matrix).mean()
    ohms = own - (matrix.sum() - np.trace(matrix)) / max(matrix.size - len(matrix), 1)
    return f"{ohms.real:.3g} + j{ohms.imag:.3g} ohms"
