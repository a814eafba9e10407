"""The part of a prior that describes the network: the source, unreported controls, and errors of the model."""

from dataclasses import replace

import numpy as np

from pydsse.estimator.equations import SOURCE_VARIABLES, bus_tree, regulator_table
from pydsse.estimator.history import History
from pydsse.estimator.loads import refit_hidden, rescale_hidden
from pydsse.estimator.prior import TAP_SPREAD, Prior
from pydsse.estimator.problem import FAILED_STEP, Problem, redundancy
from pydsse.grid.feeder import Feeder
from pydsse.physics.posterior import Observations, Posterior
from pydsse.physics.solver import Solver

SIGNIFICANT = 4.0  # standard errors
PROBE = 1e-5  # a spread too small to matter, which still shows which way the readings pull
MAX_STRUCTURES = 6
UNSEEN_IMPEDANCE_ERROR = 0.06  # the standard deviation of an error within ±10%


def learn_network(history: History, start: Prior, hidden: np.ndarray) -> Prior:
    """The source is free and all else still. Then whatever the readings most demand is freed, and all is learned anew.

    Each structure takes two rounds. In the first, what is free is wide, so that no variable's mean
    takes the blame for another's. The second gives the spreads, and shows what else is wanted.
    """
    candidates = start.free_variance > 0
    candidates[SOURCE_VARIABLES:, 0] = history.unreported
    wide = start.free_variance.copy()
    wide[SOURCE_VARIABLES:, 0] = np.where(history.travel.is_tap, TAP_SPREAD**2, 0.25)
    # A reported control needs its variance for the steps before its first report.
    still = start.free_variance * np.r_[[False] * SOURCE_VARIABLES, ~history.unreported][:, None]
    freed, regulated = np.zeros_like(candidates), start.follows
    freed[0], follows = candidates[0], regulated & ~history.unreported

    for _ in range(MAX_STRUCTURES):
        prior = replace(start, free_variance=np.where(freed, wide, still), follows=follows)
        for is_first in (True, False):
            probing = replace(prior, free_variance=np.maximum(prior.free_variance, candidates * PROBE**2))
            problem, given = history.given(probing, history.few)
            found = problem.posterior(given, strain=is_first and bool(hidden.any()))
            if found.strain is not None:
                prior = rescale_hidden(prior, hidden, found)
            mean, spread, strength = _evidence(history, probing, given, found)
            variance = np.where(freed, spread, still)
            variance[SOURCE_VARIABLES:] = np.minimum(variance, wide)[SOURCE_VARIABLES:]
            prior = refit_hidden(prior, hidden, found, given.shift)
            prior = replace(prior, free_mean=np.where(freed, mean, 0), free_variance=variance)
            moves = variance[SOURCE_VARIABLES:, 0] > (0.5 * history.travel.step) ** 2
            moves = np.where(history.unreported, moves, prior.drift > 0)
            # Where one regulator is seen to work, so do those that the meters cannot see.
            prior = _with_moving_taps(prior, regulated & (regulated & moves).any())

        wanted = np.where(candidates & ~freed, strength, 0)
        chosen = (wanted > SIGNIFICANT) & (wanted > 0.8 * wanted.max())
        if (prior.follows & ~follows).any():  # that was the cause, and the rest may only mimic it
            chosen[:] = False
            chosen[SOURCE_VARIABLES:, 0] = prior.follows & ~follows
        chosen[1:SOURCE_VARIABLES] &= ~chosen[SOURCE_VARIABLES:].any()
        if not chosen.any():
            break
        freed, follows = freed | chosen, prior.follows
    if not candidates[0, 0]:
        prior = _with_moving_taps(prior, regulated & _pushed_out_of_band(history, found))
    return _with_model_error(history, prior, problem, given, found)


def _with_moving_taps(prior: Prior, moving: np.ndarray) -> Prior:
    variance, follows = prior.free_variance.copy(), prior.follows | moving
    variance[SOURCE_VARIABLES:, 0][follows] = TAP_SPREAD**2
    return replace(prior, free_variance=variance, follows=follows)


def _pushed_out_of_band(history: History, found: Posterior) -> np.ndarray:
    """With no voltage metered, a regulator is taken to move if standing still would often leave its band."""
    table = {
        name: column[history.wiring.regulators] for name, column in regulator_table(history.feeder).items()
    }
    relays = found.expected[:, history.values.shape[1] :][:, : len(table["vreg"])]
    outside = (np.abs(relays - table["vreg"]) > table["band"]).mean(axis=0) > 0.25
    return np.isin(np.arange(len(history.feeder.controls)), table["control"][outside]) | (
        outside.any() & history.unreported
    )


def _evidence(
    history: History, prior: Prior, given: Observations, found: Posterior
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each free variable's mean and variance, each zero unless significant, and the larger significance.

    Dividing the prior out of a posterior leaves what the readings alone say. Its scatter gives the
    spread directly, where expectation-maximisation would crawl towards zero.
    """
    good, rows, turn = found.change < FAILED_STEP, history.free, np.exp(1j * prior.turn)
    moved = found.free[good].copy()
    moved[:, 0] += 1 - turn
    moved[:, :SOURCE_VARIABLES] /= turn
    value, left = (
        each.view(np.float64).reshape(len(each), -1, 2) for each in (moved, found.free_variance[good])
    )
    centre, assumed = prior.free_mean[rows].copy(), np.maximum(prior.free_variance[rows], 1e-30)
    value[:, :SOURCE_VARIABLES] -= centre[:SOURCE_VARIABLES]
    if abs(turn.real) < 0.99:  # the variances come back along the script's axes
        left[:, :SOURCE_VARIABLES] = left[:, :SOURCE_VARIABLES] @ np.linalg.pinv(
            np.array([[turn.real, turn.imag], [turn.imag, turn.real]]) ** 2
        )
    if given.state is not None:
        centre[SOURCE_VARIABLES:, 0] = (given.state[-1] - history.feeder.state)[history.wiring.doubtful]
    learned = (1 - left / assumed).clip(1e-9, 1 - 1e-12)
    said, precision = value / learned, learned / (assumed * (1 - learned))

    variance = np.zeros_like(centre)
    for _ in range(4):
        weight = 1 / (1 / precision + variance)
        weight = weight * (
            weight * (said - np.median(said, axis=0)) ** 2
            < 25 * np.maximum(1, np.median(weight * (said - np.median(said, axis=0)) ** 2, axis=0))
        )
        total = weight.sum(axis=0) + 1e-300
        mean = (weight * said).sum(axis=0) / total
        information = (weight**2).sum(axis=0) + 1e-300
        estimate = ((weight**2 * ((said - mean) ** 2 - 1 / precision)).sum(axis=0) / information).clip(0)
        if not variance.any():
            spread_strength = estimate * np.sqrt(information / 2)
        variance = np.where(spread_strength > SIGNIFICANT, estimate, 0)
    # Errors of the loads' prior last for hours, so the steps are worth less than their number.
    parts = np.array_split(np.arange(len(said)), 8)
    by_part = np.array([(weight[part] * (said[part] - mean)).sum(axis=0) for part in parts])
    error = np.maximum(1 / np.sqrt(total), np.sqrt((by_part**2).sum(axis=0)) / total)
    mean_strength = np.abs(centre + mean) / error
    results = np.zeros((3, *prior.free_mean.shape))
    results[:, rows] = (
        np.where(mean_strength > SIGNIFICANT, centre + mean, 0),
        variance + (mean_strength > SIGNIFICANT) * error**2,
        np.maximum(mean_strength, spread_strength),
    )
    return results[0], results[1], results[2]


def _path_drops(feeder: Feeder, prior: Prior) -> np.ndarray:
    """By node, per unit: the error if every impedance from the source were off by its own 100%."""
    loaded, idle = Solver(feeder).solve(np.outer([0.5, 1e-6], prior.mean), tolerance=1e-6).voltages
    drop = np.zeros(len(feeder.buses.names))
    np.fmax.at(
        drop,
        feeder.buses.of_node,
        2 * np.abs(loaded - idle) / feeder.base_volts * ~feeder.floating
        + 2 * np.abs(np.abs(loaded) - np.abs(idle)) / feeder.base_volts * feeder.floating,
    )
    order, parent = bus_tree(feeder)
    squares = np.zeros_like(drop)
    for bus in order[1:].tolist():
        squares[bus] = squares[parent[bus]] + (drop[bus] - drop[parent[bus]]) ** 2
    return np.sqrt(squares)[feeder.buses.of_node]


def _with_model_error(
    history: History, prior: Prior, problem: Problem, given: Observations, found: Posterior
) -> Prior:
    """Wrong impedances show as lasting offsets of the voltage readings, and understated noise as scatter."""
    channels, count = history.sensors.channels, history.values.shape[1]
    network = np.flatnonzero((history.wiring.device < 0) & ~problem.is_control)
    noise = found.sigma[:, network] ** 2
    shown = redundancy(found.variance[:, :count][:, network], noise)
    residual = (given.values - found.expected[:, :count])[:, network] / shown / problem.scale[network]
    variance = noise / shown / problem.scale[network] ** 2
    usable = (residual**2 < 100 * variance + 1e-3) & (found.change < FAILED_STEP)[:, None]
    weight = np.where(usable, 1 / variance, 0)
    total = weight.sum(axis=0) + 1e-300
    offset = np.where(usable, weight * residual, 0).sum(axis=0) / total

    excess = {}
    for quantity in np.unique(channels.quantity[network]):
        cells = usable & (channels.quantity[network] == quantity)
        squares = (
            ((residual - offset * problem.is_voltage[network])[cells]) ** 2 / 0.455
        )  # the median of a chi-square
        if cells.sum() >= 100 and np.median(squares / variance[cells]) > 3:
            excess[str(quantity)] = float(np.sqrt(max(np.median(squares - variance[cells]), 0)))

    error = np.zeros(len(history.feeder.nodes))
    meters = np.flatnonzero(channels.of("v", "vre", "vim")[network] & (usable.sum(axis=0) >= 12))
    if len(meters) >= 2:
        drops = _path_drops(history.feeder, prior)
        reach = np.sqrt(
            drops**2 + np.mean(drops**2) / 4
        )  # near the source, the fitted magnitude takes up some of the others' error
        # An unmetered load nearby can be off all the time too.
        doubt = 1 / total + np.median(variance * (1 - shown), axis=0)
        at_meters, offset, doubt = reach[channels.node[network[meters]]] ** 2, offset[meters], doubt[meters]
        ratio = offset**2 / (doubt + at_meters * np.median(offset**2 / at_meters) / 0.455)
        kept = ratio < 16  # a meter on the wrong phase is no error of the model
        shares = np.r_[0, np.geomspace(1e-3, 1, 60)][:, None]
        expected = doubt[kept] + shares**2 * at_meters[kept]
        evidence = -(offset[kept] ** 2 / expected + np.log(expected)).sum(axis=1)
        seen = shares[evidence.argmax(), 0] * (evidence.max() > evidence[0] + 6)
        # No model is exact, so an error too small for the meters to show is assumed as far as they allow.
        allowed = shares[evidence > evidence.max() - 3].max() * np.maximum(
            reach, np.sqrt(np.median(at_meters))
        )
        error = (
            np.maximum(seen * reach, np.minimum(UNSEEN_IMPEDANCE_ERROR * reach, allowed))
            * history.feeder.energised
        )
    return replace(prior, model_error=error, excess=excess)
