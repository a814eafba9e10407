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
    least_change: float = 0.5  # the amount that is worth a date
    is_linear: bool = True  # the effect is exact for any amount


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
        least_change: float,
        is_linear: bool = False,
    ) -> None:
        """An error of one of some `sizes`, each the logarithm of a factor."""
        values, log_prior = np.append(0, sizes), np.append(0, np.log(odds))
        effects, amounts = np.full(len(values), effect), values - self.present(key)
        if not is_linear:  # no factor takes away more than the whole
            amounts = np.maximum(amounts, -1)
        self._questions.append(
            Question(
                key, values, effects, amounts, log_prior, channels, devices, True, least_change, is_linear
            )
        )

    def settled(self, fit: Regression) -> Outcome:
        outcome, questions = Outcome(), self._questions
        if not questions:
            return outcome
        evidence = Evidence(fit, Terms.joined(self._terms), len(self._terms))
        scale = np.maximum(_dispersion(*evidence.by_block), 1)
        first = np.cumsum([0, *(len(each.values) for each in questions)])
        values, effects, amounts, log_prior = (
            np.concatenate([getattr(each, name) for each in questions])
            for name in ("values", "effects", "amounts", "log_prior")
        )
        present = np.array([self.present(each.key) for each in questions])
        is_size = np.array([each.is_size for each in questions])
        is_present = values == np.repeat(present, np.diff(first))

        def weighed() -> tuple[np.ndarray, np.ndarray]:
            """Each option's log-likelihood, and each question's log-odds for a change of its answer."""
            fits = (
                amounts
                * (evidence.score[effects] - amounts * evidence.information[effects] / 2)
                / scale[effects]
            )
            posterior = fits + log_prior
            wrong = (
                np.logaddexp.reduceat(np.where(values == 0, -np.inf, posterior), first[:-1])
                - posterior[first[:-1]]
            )
            best, held = (
                np.maximum.reduceat(np.where(mask, posterior, -np.inf), first[:-1])
                for mask in (~is_present, is_present)
            )
            return fits, np.where(is_size, np.where(present == 0, wrong, -wrong), best - held)

        def answer(k: int, fits: np.ndarray, changes: bool) -> None:
            option, found = _answer(questions[k], fits[first[k] : first[k + 1]], present[k], changes)
            earlier = self._answers.get(questions[k].key)
            if earlier and not changes:
                found = replace(found, share=earlier.share, rival=earlier.rival)
            outcome.answers[questions[k].key] = found
            if found.value != present[k]:
                evidence.adopt(effects[first[k] + option], amounts[first[k] + option])

        def close(question: Question) -> None:
            for k, other in enumerate(questions):
                if is_open[k] and _overlap(question, other):
                    is_open[k] = False

        is_open = np.ones(len(questions), bool)
        fits, odds = weighed()
        outcome.dated = self._date(evidence, odds.max())
        if outcome.dated:
            close(outcome.dated[0])
        while (gains := np.where(is_open, odds, 0)).max() > 0:
            k = int(gains.argmax())
            answer(k, fits, True)
            fits, odds = weighed()
            rivals = np.flatnonzero((gains > 0) & (odds < 0) & (present == 0) & (np.arange(len(odds)) != k))
            if len(rivals):  # vast odds are inexact, so they are compared as under Student's t
                key, share = (
                    questions[k].key,
                    scipy.special.softmax(_STRETCHES * np.log1p(gains[[k, *rivals]] / _STRETCHES))[0],
                )
                rival = questions[rivals[gains[rivals].argmax()]].key
                outcome.answers[key] = replace(outcome.answers[key], share=share, rival=rival)
            close(questions[k])
            is_open[k], outcome.changed = False, True
        for k in np.flatnonzero(is_open & ((present != 0) | ~is_size)).tolist():
            answer(k, fits, False)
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
                if change[effect] > question.least_change and log_odds[effect] > to_beat:
                    found, to_beat = (question, int(cut[effect, 0] + 1) * bands.BLOCK), log_odds[effect]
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
    if value and not question.is_linear:
        value = present + float(damped(value - present))
    return option, Answer(value, probability, 1 - posterior[0], values[runner_up], sigmas)


def _overlap(first: Question, second: Question) -> bool:
    return any(
        not set(ours.tolist()).isdisjoint(theirs.tolist())
        for ours, theirs in ((first.channels, second.channels), (first.devices, second.devices))
    )
