"""Weighs rival explanations of the residuals on one scale, and adopts the likeliest one by one."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import scipy.special

from pydsse.calibration import bands, beliefs
from pydsse.calibration.regression import Evidence, Regression, Terms, damped

NO_EFFECT = 0
_LEAST_DISPERSION = (
    0.01  # a change swells the variances that were learned, but hardly by more than this undoes
)
_STRETCHES = 14  # of the history, whose evidence is compared to see how far it can be trusted


class Key(NamedTuple):
    """What is in question. `topic` says what `item` counts, and what a value means. The value 0 is always the script's."""

    topic: str
    item: int


class Scale(NamedTuple):
    """How an effect's amounts are to be taken."""

    least_change: float  # that is worth a date
    is_linear: bool = True  # the effect is exact for any amount
    tolerance: float = 0.0  # by which the model's own faults can shift an amount


_WHOLE = Scale(0.5)  # for an effect that is there or not


@dataclass(frozen=True)
class Question:
    """Each option is a value, and an amount of an effect that would take the model from its present value to that."""

    key: Key
    values: np.ndarray
    effects: np.ndarray
    amounts: np.ndarray
    log_prior: np.ndarray  # against the script's value
    channels: np.ndarray  # whose readings it is about
    devices: np.ndarray
    is_size: bool = False  # the values are a grid of one error's sizes, and not rivals
    scale: Scale = _WHOLE


@dataclass(frozen=True)
class Answer:
    value: float  # as adopted
    probability: float  # of that value, or for a size, that there is such an error at all
    doubted: float  # the probability that the script is wrong
    runner_up: float  # the likeliest other value
    sigmas: float  # by which the readings prefer the value to the script's
    share: float = 1.0  # of the probability, against other things that would explain the same readings
    rival: Key | None = None

    @property
    def confidence(self) -> float:
        return self.probability * self.share


@dataclass
class Outcome:
    answers: dict[Key, Answer] = field(default_factory=dict)
    changed: bool = False
    dated: tuple[Question, int] | None = (
        None  # what changed during the history, and the first interval after it
    )


class Inquiry:
    """The questions about one patch. `answers` are those so far."""

    def __init__(self, answers: dict[Key, Answer], meters: int, intervals: int) -> None:
        self._answers = answers
        self._terms = [Terms(np.zeros(0, int), np.zeros((0, meters)), np.zeros((0, intervals)))]
        self._questions: list[Question] = []
        self._dated = [True]

    def present(self, key: Key) -> float:
        return self._answers[key].value if key in self._answers else 0.0

    def effect(self, direction: np.ndarray, series: np.ndarray, since: int = 0) -> int:
        """Notes the sum of some directions (terms, meters) times series (terms, intervals), from an interval on."""
        if since:
            series = series.copy()
            series[:, :since] = series[:, since:].mean(axis=1, keepdims=True)
        self._terms.append(Terms(np.full(len(series), len(self._terms)), direction, series))
        self._dated.append(since > 0)
        return len(self._terms) - 1

    def choice(
        self, key: Key, options: dict[float, tuple[int, float]], channels: np.ndarray, devices: np.ndarray
    ) -> None:
        """`options` has each value's effect and its prior probability against the script's."""
        options = {0.0: (NO_EFFECT, 1.0)} | options
        effects, odds = np.transpose(list(options.values()))
        values, amounts = np.array(list(options), float), np.ones(len(options))
        self._questions.append(
            Question(key, values, effects.astype(int), amounts, np.log(odds), channels, devices)
        )

    def size(
        self,
        key: Key,
        effect: int,
        sizes: np.ndarray,
        odds: np.ndarray,
        channels: np.ndarray,
        devices: np.ndarray,
        scale: Scale,
    ) -> None:
        """An error of one of some `sizes`, each the logarithm of a factor."""
        values, log_prior = np.append(0, sizes), np.append(0, np.log(odds))
        effects, amounts = np.full(len(values), effect), values - self.present(key)
        if not scale.is_linear:  # no factor takes away more than the whole
            amounts = np.maximum(amounts, -1)
        self._questions.append(
            Question(key, values, effects, amounts, log_prior, channels, devices, True, scale)
        )

    def settled(self, fit: Regression) -> Outcome:
        """Adopts the likeliest change, takes it out of the others' evidence, and so on. It also moves the fit's step."""
        outcome, questions = Outcome(), self._questions
        if not questions:
            return outcome
        evidence = Evidence(fit, Terms.joined(self._terms), len(self._terms))
        present = np.array([self.present(each.key) for each in questions])
        options = _Options(questions, present, evidence)
        outcome.dated = self._date(evidence, options.odds.max())
        # One change of a meter's story is enough for a round: the effects of the others were worked out without it.
        is_open = np.array([not (outcome.dated and _overlap(outcome.dated[0], each)) for each in questions])
        while (odds := np.where(is_open, options.odds, 0)).max() > 0:
            k = int(odds.argmax())
            answer = options.answer(k, changes=True)
            is_open[k] = False
            rivals = np.flatnonzero(is_open & (odds > 0) & (options.odds < 0) & (present == 0))
            if len(rivals):  # vast odds are inexact, so they are compared as under Student's t
                shares = scipy.special.softmax(_STRETCHES * np.log1p(odds[[k, *rivals]] / _STRETCHES))
                answer = replace(answer, share=shares[0], rival=questions[rivals[shares[1:].argmax()]].key)
            outcome.answers[questions[k].key], outcome.changed = answer, True
            is_open &= [not _overlap(questions[k], each) for each in questions]
        for k in np.flatnonzero(is_open & ((present != 0) | ~options.is_size)).tolist():
            key, answer = questions[k].key, options.answer(k, changes=False)
            if earlier := self._answers.get(key):
                answer = replace(answer, share=earlier.share, rival=earlier.rival)
            outcome.answers[key] = answer
            outcome.changed |= abs(answer.value - present[k]) > beliefs.POWER_TOLERANCE
        return outcome

    def _date(self, evidence: Evidence, to_beat: float) -> tuple[Question, int] | None:
        """The likeliest change of an effect's amount during the history, if that is the best explanation of all."""
        score, information = evidence.by_whole_block[0], np.maximum(evidence.by_whole_block[1], 0) + 1e-12
        blocks = score.shape[1]
        early, early_weight = np.cumsum(score, axis=1)[:, :-1], np.cumsum(information, axis=1)[:, :-1]
        late = score.sum(axis=1, keepdims=True) - early
        late_weight = np.cumsum(information[:, ::-1], axis=1)[:, -2::-1]
        change, variance = late / late_weight - early / early_weight, 1 / late_weight + 1 / early_weight
        cut = (change**2 / variance).argmax(axis=1, keepdims=True)
        before, change, variance = (
            np.take_along_axis(each, cut, axis=1) for each in (early / early_weight, change, variance)
        )
        is_late = np.arange(blocks) > cut
        misfit = score - (before + change * is_late) * information
        change = np.abs(change[:, 0])
        squares = change**2 / variance[:, 0] / (_dispersion(misfit, information) + _LEAST_DISPERSION)
        log_prior = np.log(beliefs.CHANGED / blocks) - np.log1p(squares) / 2
        # A few blocks cannot show how much blocks differ anyway. So Student's t must agree, with as many degrees as count.
        sides = (information * is_late, information * ~is_late)
        degrees = np.minimum(*(each.sum(axis=1) ** 2 / (each**2).sum(axis=1) for each in sides))
        is_sure = degrees / 2 * np.log1p(squares / degrees) + log_prior > 0
        log_odds = np.where(is_sure & ~np.array(self._dated), squares / 2 + log_prior, -np.inf)
        found = None
        to_beat = max(to_beat, 0)
        for question in self._questions:
            for effect in question.effects[-1:] if question.is_size else question.effects:
                if change[effect] > question.scale.least_change and log_odds[effect] > to_beat:
                    found = question, int(cut[effect, 0] + 1) * bands.BLOCK
                    to_beat = float(log_odds[effect])
        return found


class _Options:
    """Those of some questions, end to end. `odds` has each question's log-odds for a change of its `present` value."""

    def __init__(self, questions: list[Question], present: np.ndarray, evidence: Evidence) -> None:
        self._questions, self._present, self._evidence = questions, present, evidence
        counts = [len(each.values) for each in questions]
        self._first = np.cumsum([0, *counts])
        self._values, self._effects, self._amounts, self._log_prior = (
            np.concatenate([getattr(each, name) for each in questions])
            for name in ("values", "effects", "amounts", "log_prior")
        )
        self.is_size = np.array([each.is_size for each in questions])
        self._is_present = self._values == np.repeat(present, counts)
        # An amount is known no better than stretches of time agree on it, and some no better than a tolerance.
        # What one block alone shows, no other can contradict: so its leverage counts against it, as in the jackknife.
        information = np.abs(evidence.by_block[1])
        leverage = information.max(axis=1) / (information.sum(axis=1) + 1)
        self._dispersion = (np.maximum(_dispersion(*evidence.by_block), 1) / (1 - leverage) ** 2)[
            self._effects
        ]
        self._tolerated = (
            np.repeat([each.scale.tolerance for each in questions], counts) ** 2
            * evidence.information[self._effects]
        )
        self._weigh()

    def _weigh(self) -> None:
        score, information = self._evidence.score[self._effects], self._evidence.information[self._effects]
        fits = self._amounts * (score - self._amounts * information / 2)
        self._fits = fits / (self._dispersion + self._tolerated)
        # The tolerance decides whether a change is made, but not which of two explains more.
        odds = self._odds(self._fits)
        self.odds = np.where(odds > 0, np.maximum(odds, self._odds(fits / self._dispersion)), odds)

    def _odds(self, fits: np.ndarray) -> np.ndarray:
        posterior, first = fits + self._log_prior, self._first[:-1]
        wrong = (
            np.logaddexp.reduceat(np.where(self._values == 0, -np.inf, posterior), first) - posterior[first]
        )
        best = np.maximum.reduceat(np.where(self._is_present, -np.inf, posterior), first)
        held = np.maximum.reduceat(np.where(self._is_present, posterior, -np.inf), first)
        return np.where(self.is_size, np.where(self._present == 0, wrong, -wrong), best - held)

    def answer(self, k: int, changes: bool) -> Answer:
        """To one question. The others are then weighed as if the model had it."""
        first, stop = self._first[k : k + 2]
        option, found = _answer(self._questions[k], self._fits[first:stop], self._present[k], changes)
        if found.value != self._present[k]:
            self._evidence.adopt(self._effects[first + option], self._amounts[first + option])
            self._weigh()
        return found


def _dispersion(score: np.ndarray, information: np.ndarray) -> np.ndarray:
    """By effect: how much more its amount differs between stretches of time than the model expects."""
    edges = np.unique(np.linspace(0, score.shape[1], _STRETCHES, endpoint=False).astype(int))
    score, information = (np.add.reduceat(each, edges, axis=1) for each in (score, information))
    information = np.maximum(information, 0)
    information = information + 1e-3 * information.mean(axis=1, keepdims=True) + 1e-12
    amount = score.sum(axis=1, keepdims=True) / information.sum(axis=1, keepdims=True)
    return ((score - amount * information) ** 2 / information).sum(axis=1) / (len(edges) - 1)


def _answer(question: Question, fits: np.ndarray, present: float, changes: bool) -> tuple[int, Answer]:
    """The chosen option, and what is known of it."""
    values, log_posterior = question.values, fits + question.log_prior
    posterior = np.exp(log_posterior - log_posterior.max())
    posterior /= posterior.sum()
    if question.is_size:
        option = 1 + int(log_posterior[1:].argmax()) if (present == 0) == changes else 0
        probability = 1 - posterior[0] if option else posterior[0]
    else:
        option = int(log_posterior.argmax() if changes else np.argmax(values == present))
        probability = posterior[option]
    runner_up = np.where(np.arange(len(values)) == option, -np.inf, log_posterior).argmax()
    sigmas = np.sqrt(2 * max(fits[option] - fits[0], 0))
    value = values[option]
    if value and not question.scale.is_linear:
        value = present + float(damped(value - present))
    return option, Answer(value, probability, 1 - posterior[0], values[runner_up], sigmas)


def _overlap(first: Question, second: Question) -> bool:
    return any(
        not set(ours.tolist()).isdisjoint(theirs.tolist())
        for ours, theirs in ((first.channels, second.channels), (first.devices, second.devices))
    )
