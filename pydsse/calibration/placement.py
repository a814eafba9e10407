"""Where the next meters should go: one after another, each where it takes most from the voltages' errors."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.linalg

from pydsse.calibration.candidates import KINDS, Candidate, checked_kinds, everywhere, read_candidates
from pydsse.calibration.posterior_draws import Draws, posterior_draws
from pydsse.errors import InputError, PydsseWarning
from pydsse.estimator import assumptions as assumed
from pydsse.estimator.classical import ClassicalEstimator
from pydsse.estimator.clocks import Clocks
from pydsse.estimator.fitting import MIN_STEPS, nominal_prior
from pydsse.estimator.interface import Estimator
from pydsse.estimator.prior import nominal_size
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import Channels, parse_channels
from pydsse.metering.measure import base_case, measure
from pydsse.metering.readings import Readings
from pydsse.metering.sensors import Sensors, default_sensors
from pydsse.metering.voltmeters import nominal_volts
from pydsse.models.estimate import Subject, opened, read_for
from pydsse.progress import Progress, silent
from pydsse.tables.cells import Source
from pydsse.tables.layout import DEFAULT_LAYOUT, Layout
from pydsse.tables.sensor_file import read_sensor_file

MOST_METERS = 100  # the draws cannot tell apart the gains of more
PATTERNS = 128  # of the errors along the feeder, by which candidates are ranked
_CHANNELS_AT_ONCE = 2048


def place(
    feeder_or_model: Subject,
    readings: Source | Sequence[Source] | None = None,
    sensors: Source | None = None,
    *,
    count: int,
    kinds: str | Sequence[str] = KINDS,
    candidates: Source | None = None,
    seed: int = 0,
    layout: Layout | None = None,
    progress: Progress = silent,
) -> list[dict[str, Any]]:
    """Chooses the meters that would most improve the live estimate of the voltages, for their cost.

    Parameters
    ----------
    feeder_or_model : Feeder, model or path
        A model or its folder. Or a feeder, an OpenDSS script or a built-in name.
    readings : path, DataFrame, or a list of them, optional
        They show which meters there are, and unless the model is wls or bayes, a prior is fitted to them.
        Smart meters teach that prior, but do not count as live.
    sensors : path or DataFrame, optional
        Each channel's accuracy. Without readings, its channels are the meters that there are.
    count : int
        How many meters to add, up to 100.
    kinds : str or list of str
        Some of "voltage", "flow" and "phasor".
    candidates : path or DataFrame, optional
        A table place,kind,cost of the meters to choose from. By default, each phase of every bus and line.
    seed : int
        Of the draws from the posterior.
    layout : Layout, optional
        How to read tables whose units, times or columns are not the usual ones.
    progress : callable
        Called as progress(task, done, total).

    Returns
    -------
    list of dict
        A row for each new meter, in the order to install them: `rank`, `kind`, `place`, `channels` as a sensors
        file names them, `cost`, and the mean absolute error of all voltages that is expected without it and
        with it, `error_before_pu` and `error_pu`, and their difference, `gain_pu`. If the candidates run out,
        there are fewer rows and a warning.

    Raises
    ------
    InputError
        If an input cannot be used, or every candidate is metered already.
    """
    if not 1 <= count <= MOST_METERS:
        raise InputError(f"the count of new meters is from 1 to {MOST_METERS}, not {count}")
    if seed < 0:
        raise InputError(f"the seed must not be negative, but it is {seed}")
    kinds = checked_kinds(kinds)
    model, history = _model_and_history(feeder_or_model, readings, sensors, layout)
    feeder = history.sensors.channels.feeder
    options = everywhere(feeder, kinds) if candidates is None else read_candidates(candidates, feeder, layout)
    if not isinstance(model, ClassicalEstimator):
        model = _fitted(history, progress)

    is_live = ~history.sensors.is_smart & (history.counts > 0)
    live = history.columns(is_live)
    names = set(live.sensors.channels.names)
    options = [each for each in options if each.kind in kinds and not names.issuperset(each.channels)]
    if not options:
        raise InputError(f"no candidate of the kind {' or '.join(kinds)} is left that is not metered already")
    options = [replace(each, channels=tuple(c for c in each.channels if c not in names)) for each in options]

    progress("placing meters", 0, count)
    random = np.random.default_rng(seed)
    present = (~np.isnan(live.values)).mean(axis=0)
    draws = posterior_draws(model.prior, _as_found(model, live.sensors), present, random)
    search = _Search(draws, model, live.sensors.channels, options, random)
    chosen: list[Candidate] = []
    while len(chosen) < count and (best := search.take_best()):
        chosen.append(best)
        progress("placing meters", len(chosen), count)
    if len(chosen) < count:
        warnings.warn(f"there are only {len(chosen)} candidates to choose", PydsseWarning, stacklevel=2)
    errors = list(search.errors_with(chosen))
    return [
        {
            "rank": rank,
            "kind": meter.kind,
            "place": meter.place,
            "channels": list(meter.channels),
            "cost": meter.cost,
            "error_before_pu": errors[rank - 1],
            "error_pu": errors[rank],
            "gain_pu": errors[rank - 1] - errors[rank],
        }
        for rank, meter in enumerate(chosen, 1)
    ]


def _model_and_history(
    subject: Subject,
    readings: Source | Sequence[Source] | None,
    sensors: Source | None,
    layout: Layout | None,
) -> tuple[Estimator | None, Readings]:
    """With no readings, the history is one step at which every listed meter reads the base case."""
    if readings is not None and not (isinstance(readings, list | tuple) and not readings):
        return read_for(subject, readings, sensors, layout)
    found = opened(subject)
    model, feeder = (None, found) if isinstance(found, Feeder) else (found, found.feeder)
    meters = model.sensors if model else default_sensors(parse_channels(feeder, ()))
    if sensors is not None:
        listed = read_sensor_file(sensors, feeder, layout or DEFAULT_LAYOUT)
        intervals = np.array([listed.by_channel[name].mean_over or 0 for name in listed.names], "m8[us]")
        meters = listed.applied_to(default_sensors(parse_channels(feeder, listed.names)))
        meters = replace(meters, mean_over=intervals)
        if model and meters.channels.feeder is not feeder:
            model = model.for_feeder(meters.channels.feeder)
    values = measure(meters.channels, base_case(meters.channels.feeder))
    return model, Readings.of_snapshots(pd.DatetimeIndex([0]), values, meters)


def _fitted(history: Readings, progress: Progress) -> ClassicalEstimator:
    clocks = Clocks(history)
    if len(clocks.rows_with_readings()) * clocks.span < MIN_STEPS:
        return ClassicalEstimator("nominal", history.sensors, nominal_prior(history))
    return ClassicalEstimator.fitted("bayes", history, progress)


def _as_found(model: ClassicalEstimator, sensors: Sensors) -> Sensors:
    """With the noise that the history showed. A new meter is as good, for its class, as the others of its quantity."""
    known, meters = model.sensors.channels, model.prior.meters
    multiple = meters.noise + meters.slow_noise
    own = dict(zip(known.keys, multiple.tolist(), strict=True))
    usual = {
        quantity: np.median(multiple[known.quantity == quantity]) for quantity in np.unique(known.quantity)
    }
    channels = sensors.channels
    scale = np.sqrt(
        [
            own.get(key, usual.get(quantity, 1))
            for key, quantity in zip(channels.keys, channels.quantity, strict=True)
        ]
    )
    return Sensors(channels, scale * sensors.absolute, scale * sensors.share)


def _lasting_variance(model: ClassicalEstimator) -> np.ndarray:
    """By node: the script's error, which no new meter removes, as far as the voltage meters have shown it.

    The prior's also allows for what none could see, and would hide every gain on a feeder that has few.
    """
    meters, lasting = model.prior.meters, model.prior.lasting
    seen = model.sensors.channels.of("v") & meters.learned
    if not seen.any():
        return 0 * lasting.voltage
    base = nominal_volts(model.sensors.channels[seen])
    own = lasting.steady_share * (model.sensors[seen].sigma(base) / base) ** 2
    return lasting.voltage.clip(0, max(np.mean((meters.gain[seen] - 1) ** 2 - own), 0))


class _Search:
    """Holds draws of the voltages' errors and of what each candidate would read, given the meters taken so far."""

    def __init__(
        self,
        draws: Draws,
        model: ClassicalEstimator,
        live: Channels,
        options: list[Candidate],
        random: np.random.Generator,
    ) -> None:
        feeder = live.feeder
        names = tuple(dict.fromkeys(name for each in options for name in each.channels))
        self._options, self._column = options, {name: k for k, name in enumerate(names)}
        self._taken = np.zeros(len(names), bool)
        self._costs = np.array([each.cost for each in options])
        by_size = defaultdict(list)
        for k, each in enumerate(options):
            by_size[len(each.channels)].append(k)
        self._by_size = [
            (which, np.array([self._columns(options[k]) for k in which])) for which in by_size.values()
        ]

        meters = _as_found(model, default_sensors(parse_channels(feeder, names)))
        self._first_seen = _innovations(draws, meters, bool(live.of("vang", "vre").any()), random)
        self._seen = self._first_seen.copy()

        nodes = feeder.phase_nodes
        magnitude = np.abs(draws.truth.voltages[:, nodes]) - np.abs(draws.estimate.voltages[:, nodes])
        self._errors = (magnitude / feeder.base_volts[nodes]).astype(np.float32)
        self._lasting = _lasting_variance(model)[nodes].astype(np.float32)
        self._random = random
        self._variance = np.mean(self._errors**2, axis=0) + self._lasting + assumed.EXACT**2
        sketch = self._errors @ (
            self._errors.T @ random.standard_normal((len(magnitude), PATTERNS), np.float32)
        )
        self._patterns = np.linalg.qr(sketch)[0]  # (draws, patterns)
        self._loadings = self._patterns.T @ self._errors
        self._with_patterns = self._seen @ self._patterns

    def _columns(self, candidate: Candidate) -> list[int]:
        return [self._column[name] for name in candidate.channels]

    def take_best(self) -> Candidate | None:
        """A node's mean error falls by the variance that it loses, over twice its sigma."""
        weights = (self._loadings / np.sqrt(self._variance)) @ self._loadings.T
        weighted = self._with_patterns @ weights
        gains = np.full(len(self._options), -np.inf)
        for which, columns in self._by_size:
            size = columns.shape[1]
            own = _products(self._seen, self._seen, columns) + 1e-6 * np.eye(size)
            gain = np.trace(np.linalg.solve(own, _products(weighted, self._with_patterns, columns)), 0, 1, 2)
            gains[which] = np.where(self._taken[columns].any(axis=1), -np.inf, gain)
        if np.isneginf(gains).all():
            return None
        best = self._options[np.argmax(gains / self._costs)]
        new = self._columns(best)
        self._taken[new] = True

        learned = np.linalg.qr(self._seen[new].T)[0]
        self._variance -= np.sum((learned.T @ self._errors) ** 2, axis=0) / len(learned)
        self._variance = np.maximum(self._variance, self._lasting + assumed.EXACT**2)
        along = self._seen @ learned
        self._seen -= along @ learned.T
        self._with_patterns -= along @ (learned.T @ self._patterns)
        return best

    def errors_with(self, chosen: list[Candidate]) -> Iterator[float]:
        """The mean absolute error with none of these, and after each. Each half of the draws is judged by the other's fit."""
        columns = [k for each in chosen for k in self._columns(each)]
        halves = np.array_split(self._first_seen[columns].T.astype(float), 2)
        errors = np.array_split(self._errors, 2)
        seen, slopes = [], []
        for fit, judged in ((1, 0), (0, 1)):
            orthogonal, triangle = np.linalg.qr(halves[fit])
            seen.append(
                scipy.linalg.solve_triangular(triangle, halves[judged].T, trans="T").T.astype(np.float32)
            )
            slopes.append(orthogonal.T.astype(np.float32) @ errors[fit])
        left = self._errors + np.sqrt(self._lasting) * self._random.standard_normal(
            self._errors.shape, np.float32
        )
        done, error = 0, np.inf
        for size in (0, *(len(each.channels) for each in chosen)):
            new = slice(done, done + size)
            left -= np.vstack([each[:, new] @ slope[new] for each, slope in zip(seen, slopes, strict=True)])
            # A meter never adds to the posterior's variance, though a fit to the draws can.
            error = min(error, float(np.abs(left).mean(dtype=float)))
            yield error
            done += size


def _products(first: np.ndarray, second: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """(candidates, size, size): the products of the rows that each candidate's `columns` name."""
    parts = np.array_split(columns, 1 + columns.size // _CHANNELS_AT_ONCE)
    return np.concatenate([first[part] @ second[part].transpose(0, 2, 1) for part in parts]).astype(float)


def _innovations(draws: Draws, meters: Sensors, has_angles: bool, random: np.random.Generator) -> np.ndarray:
    """(channels, draws): each new reading less what the estimate expects of it, scaled to a length of 1."""
    channels, count = meters.channels, len(draws.truth)
    seen = np.empty((len(channels), count), np.float32)
    least_kva = min(nominal_size(channels.feeder), default=1.0)
    # Phasor meters keep their own reference, so the first one's angle says nothing.
    reference = random.normal(0, np.degrees(assumed.ANGLE_SPREAD), (count, 1)) * (not has_angles)
    for part in np.array_split(np.arange(len(channels)), 1 + len(channels) // _CHANNELS_AT_ONCE):
        some = meters[part]
        errors, usual = draws.errors(some.channels), measure(some.channels, draws.truth[:: 1 + count // 64])
        square, is_power = np.mean(usual**2, axis=0), some.channels.of("p", "q")
        # As in the estimator, a class does not hold near zero, or an idle line's charging would pass for a voltmeter.
        apparent = np.bincount(some.channels.meter, square * is_power)[some.channels.meter]
        square += is_power * assumed.NOISE_FLOOR**2 * np.maximum(apparent, least_kva**2)
        sigma = some.sigma(np.sqrt(square)) + assumed.EXACT
        errors += reference * some.channels.of("vang") + sigma * random.standard_normal(
            errors.shape, np.float32
        )
        seen[part] = (errors / np.linalg.norm(errors, axis=0)).T
    return seen
