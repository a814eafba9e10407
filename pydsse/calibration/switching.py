"""Switches that are not as the script has them: for a while, which spoils those intervals, or for good."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.special

from pydsse.calibration import bands, beliefs
from pydsse.calibration.finding import Finding, dated
from pydsse.calibration.history import FEWEST_INTERVALS
from pydsse.calibration.linearisation import Linearisation, at_constant_power, scaled, solved
from pydsse.calibration.model import Model
from pydsse.calibration.patches import Tree
from pydsse.errors import InputError
from pydsse.grid import changes
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import parse_channels
from pydsse.opendss import corrections
from pydsse.physics.base_case import with_base_case_solved

_DISTURBED = 5.0  # times the usual misfit, at a tenth of the meters
_GAP_ROUNDS = 3
_FEWEST_BLOCKS = 3  # since a change

Statuses = dict[int, int]  # by element


def undisturbed(model: Model, misfit: np.ndarray) -> np.ndarray:
    """A mask of the intervals outside blocks that many meters find strange. What lasts to the end is today's feeder."""
    misfit = np.ma.masked_invalid(misfit[model.is_voltage])
    misfit = np.abs(misfit - np.ma.median(misfit, axis=1, keepdims=True))
    blocks = misfit.reshape(len(misfit), -1, bands.BLOCK).mean(axis=2)
    shares = (blocks / np.ma.median(blocks, axis=1, keepdims=True)).filled(1)
    is_usual = np.quantile(shares, 0.9, axis=0, method="lower") < _DISTURBED
    is_usual |= np.logical_and.accumulate(~is_usual[::-1])[::-1]
    return is_usual.repeat(bands.BLOCK)


@dataclass(frozen=True, eq=False)
class Transfer:
    """Other statuses than the script's, from an interval of the model's history on."""

    model: Model
    statuses: Statuses
    feeder: Feeder
    since: int
    log_prior: float
    effect: float

    def probability(self, scripted: np.ndarray, switched: np.ndarray) -> float:
        """From the misfits that are left once all else is calibrated, with the script's statuses and with these."""
        gains = np.subtract(*(_log_variances(each - _means(each)) for each in (scripted, switched)))
        degrees, squares = len(gains) - 1, len(gains) * gains.mean() ** 2 / (gains.var(ddof=1) + 1e-12)
        log_ratio = np.sign(gains.mean()) * (degrees + 1) / 2 * np.log1p(squares / degrees)
        return float(scipy.special.expit(log_ratio + self.log_prior))

    def findings(self, probability: float) -> Iterator[Finding]:
        feeder, tree, words = self.model.feeder, self.model.tree, ("open", "closed")
        start, when = dated(self.model.history, self.since)
        state = " and ".join(f"{feeder.elements.names[k]} {words[to]}" for k, to in self.statuses.items())
        for k, status in self.statuses.items() if probability >= beliefs.WORTH_LISTING else ():
            yield Finding(
                kind="switch",
                element=feeder.elements.names[k],
                model=words[1 - status],
                found=words[status],
                probability=probability,
                note=f"With {state}, the readings fit better than any impedances make the script's network fit.{when}",
                bus=feeder.buses.names[tree.near[k]],
                customers=int(feeder.loads.sum()),
                effect=self.effect,
                since=start,
                commands=tuple(corrections.switch_status(feeder, k, bool(status))),
            )


def likeliest_transfer(model: Model, flow: Linearisation) -> Transfer | None:
    """By plain power flows of the latest intervals. Ties are added one by one, while each fits better than without it."""
    options, latest = _options(model.feeder, model.tree), slice(-FEWEST_INTERVALS, None)
    if not options:
        return None
    log_prior = np.log(beliefs.WRONG_SWITCHING / len(options))
    statuses: Statuses = {}

    def cost(tried: Statuses) -> float:
        try:
            return _log_variances(_misfit(model, flow, _switched(model.feeder, tried), latest)).sum() / 2
        except InputError:  # it has no solution
            return np.inf

    best = cost(statuses)
    while options:
        costs = [cost(statuses | each) for each in options]
        if not min(costs) < best + log_prior:
            break
        statuses |= options[int(np.argmin(costs))]
        best, options = min(costs), [each for each in options if each.keys().isdisjoint(statuses)]
    if not statuses:
        return None
    feeder = _switched(model.feeder, statuses)
    scripted, switched = (_misfit(model, flow, each, slice(None)) for each in (model.feeder, feeder))
    # A change would move the means too, so only what varies within each block is compared.
    gains = np.subtract(
        *(_log_variances(each - bands.block_means(np.nan_to_num(each))) for each in (scripted, switched))
    )
    since = bands.BLOCK * int(np.cumsum(gains[::-1])[::-1][: 1 - _FEWEST_BLOCKS].argmax())
    effect = float(np.nanmean(np.abs(scripted - switched)[model.is_voltage]))
    return Transfer(model, statuses, feeder, since * (since > bands.BLOCK), log_prior, effect)


def _options(feeder: Feeder, tree: Tree) -> list[Statuses]:
    """Closing a tie, alone or with a switch on its loop opened; and opening a loop that the script has."""
    elements, table = feeder.elements, feeder.control_table
    is_switch = elements.is_switch.copy()
    is_switch[table.element[table.kind == "switch"]] = True
    switches = np.flatnonzero(is_switch & tree.is_link)
    options: list[Statuses] = [{k: 0} for k in switches[tree.in_loop[tree.far[switches]]].tolist()]
    ties = (
        (elements.kind == "line")
        & (elements.status == 0)
        & (tree.near >= 0)
        & (tree.far >= 0)
        & (tree.near != tree.far)
    )
    for tie in np.flatnonzero(ties).tolist():
        ends = np.array([tree.near[tie], tree.far[tie]])
        options += [
            {tie: 1},
            *({tie: 1, k: 0} for k in switches.tolist() if tree.beyond(tree.far[k], ends).sum() == 1),
        ]
    return options


def _switched(feeder: Feeder, statuses: Statuses) -> Feeder:
    """Raises InputError if that leaves a customer without supply."""
    changed = changes.with_elements(
        feeder, [feeder.elements[k].with_status(to) for k, to in statuses.items()]
    )
    changed = with_base_case_solved(changed)
    if changed.live_devices.sum() < feeder.live_devices.sum():
        raise InputError("a customer has no supply")
    return changed


def _misfit(model: Model, flow: Linearisation, feeder: Feeder, rows: slice) -> np.ndarray:
    """(channels, intervals): the residuals' variation, less whatever the shared unknowns could explain of it."""
    steps, table = flow.steps[rows], feeder.control_table
    state = np.tile(np.where(table.kind == "switch", feeder.state, model.feeder.state), (len(steps), 1))
    channels = parse_channels(at_constant_power(feeder), model.channels.names)
    steps = solved(channels, steps.power, steps.source, state)
    linear = Linearisation(channels, model.size, steps, model.controls, model.demand.by_factors)
    residual = scaled(channels, model.readings()[0][:, rows], model.size) - linear.modelled
    residual -= _means(residual)
    weight = 1 / (model.history.sensors.sigma(model.size) / model.size + beliefs.LEAST_ERROR)[:, None]
    fitting = linear.by_shared.T @ np.linalg.pinv(linear.by_shared.T * weight, rcond=1e-4)
    explained = np.zeros(residual.shape)
    for _ in range(_GAP_ROUNDS):
        explained = fitting @ (np.where(np.isnan(residual), explained, residual) * weight)
    return residual - explained


def _means(values: np.ndarray) -> np.ndarray:
    return np.ma.masked_invalid(values).mean(axis=1, keepdims=True).filled(0)


def _log_variances(misfit: np.ndarray) -> np.ndarray:
    """By block: the sum over the channels of the logarithm of each one's mean square."""
    squares = np.nan_to_num(misfit).reshape(len(misfit), -1, bands.BLOCK) ** 2
    return np.log(squares.mean(axis=2) + beliefs.LEAST_ERROR**2).sum(axis=0)
