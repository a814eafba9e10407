"""The errors that are tried in a patch, each as the effect that it would have on the residuals."""

from dataclasses import dataclass

import numpy as np
import scipy.fft
import scipy.special

from pydsse.calibration import bands, beliefs
from pydsse.calibration.attachments import Attachment
from pydsse.calibration.linearisation import Linearisation, scaled
from pydsse.calibration.model import Model
from pydsse.calibration.questions import NO_EFFECT, Inquiry, Key, Scale
from pydsse.calibration.regression import Regression
from pydsse.estimator.assumptions import WRONG_TAP
from pydsse.metering.channels import parse_channels
from pydsse.metering.measure import measure

_NONE = np.zeros(0, int)
_SHORTLIST = 3  # of the other transformers, for each service
_LONGEST_LAG_HOURS = 14.0  # a time zone's
_PROMISING = 4.0  # sigmas of a quick test, from which a hypothesis gets the full one


@dataclass(frozen=True)
class Patch:
    """One patch's fit, and the directions among its `channels`."""

    number: int
    channels: np.ndarray
    model: Model
    flow: Linearisation
    readings: tuple[np.ndarray, np.ndarray, np.ndarray]  # as Model.readings
    by_injection: np.ndarray
    by_power: np.ndarray
    fit: Regression
    kw_variance: np.ndarray  # (devices, bands), of the errors in their kW

    def unit(self, channels: np.ndarray) -> np.ndarray:
        """The directions of some channels' own errors."""
        return (channels[:, None] == self.channels).astype(float)

    def own_channels(self) -> np.ndarray:
        return np.flatnonzero(self.model.patches.at_bus[self.model.channel_bus] == self.number)

    def own_devices(self) -> np.ndarray:
        """Those with a meter."""
        model = self.model
        is_own = model.patches.at_bus[model.tree.device_bus] == self.number
        return np.flatnonzero(is_own & model.demand.has_p & model.feeder.live_devices)


def inquire(patch: Patch, is_first: bool) -> Inquiry:
    """What a meter records is questioned only once the impedances are roughly known, since it acts like them."""
    inquiry = Inquiry(patch.model.answers, len(patch.channels), len(patch.model.history))
    for ask in (
        _connections,
        _taps,
        _signs,
        _gains,
        _labels,
        _clocks,
        *([] if is_first else [_flow_gains, _recording]),
    ):
        ask(patch, inquiry)
    return inquiry


def _connections(patch: Patch, inquiry: Inquiry) -> None:
    """A move gives its meters another port's voltage, and takes its power there."""
    model, flow, tree = patch.model, patch.flow, patch.model.tree
    tried = []
    for k, each in enumerate(model.attachments):
        if (
            model.patches.deciding(
                each.bus if each.element < 0 else tree.far[each.element], len(each.channels)
            )
            == patch.number
        ):
            now = int(inquiry.present(Key("connection", k)))
            direction, power = _through(patch, each, each.options[now])
            others = _shortlist(patch, each, now, direction[0], power.sum(axis=0).real)
            if options := sorted({*range(each.phases), *others} - {now}):
                tried.append((k, each, now, options, direction, power))
    if not tried:
        return
    ports = np.unique(
        np.vstack([each.options[[now, *options]].reshape(-1, 2) for _, each, now, options, *_ in tried]),
        axis=0,
    )
    row = {pair: k for k, pair in enumerate(map(tuple, ports.tolist()))}
    stiffness, levels = flow.stiffness(ports), flow.levels(ports)
    by_power = flow.by_port_power(patch.by_injection, ports)
    for k, each, now, options, direction, power in tried:
        old = [row[pair] for pair in map(tuple, each.options[now].tolist())]
        effects = {float(now): (NO_EFFECT, each.odds[now])}
        for option in options:
            new = [row[pair] for pair in map(tuple, each.options[option].tolist())]
            loop = (
                stiffness[new][:, new]
                + stiffness[old][:, old]
                - stiffness[new][:, old]
                - stiffness[old][:, new]
            )
            level, moved = (
                levels[new] - levels[old] + (loop @ power.conj()).real,
                by_power[new] - by_power[old],
            )
            effect = inquiry.effect(
                np.vstack([direction, moved.real, moved.imag]),
                np.vstack([level, power.real, power.imag]),
                model.channel_since[each.channels].min() if len(each.channels) else 0,
            )
            effects[float(option)] = effect, each.odds[option]
        inquiry.choice(Key("connection", k), effects, each.channels, each.devices)


def _through(patch: Patch, attachment: Attachment, ports: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By port: the direction in which its level moves the meters that it feeds, and the kVA through it."""
    flow = patch.flow
    if attachment.element < 0:
        direction = np.zeros((len(ports), len(patch.channels)))
        direction[0] = patch.unit(attachment.channels).sum(axis=0)
        return direction, np.tile(flow.steps.power[:, attachment.devices[0]] / len(ports), (len(ports), 1))
    element = flow.feeder.elements[attachment.element]
    nodes, rows = element.nodes.ravel(), element.primitive[attachment.conductors]
    direction = -(rows @ patch.by_injection[nodes] * flow.across(ports)[:, None]).real
    volts = flow.voltages[ports[:, 0]] - flow.voltages[ports[:, 1]]
    fed = np.isin(patch.channels, attachment.channels) & patch.model.is_voltage[patch.channels]
    return direction * fed, volts * (rows @ flow.voltages[nodes]).conj() / 1000


def _shortlist(
    patch: Patch, attachment: Attachment, now: int, direction: np.ndarray, kw: np.ndarray
) -> list[int]:
    """The other transformers whose voltage best explains its meters' fast changes, whatever its own power does."""
    others, fast = attachment.options[attachment.phases :, 0], patch.fit.columns[-1]
    weight = direction @ patch.fit.noise.weights[-1] @ direction
    if not len(others) or weight <= 0:
        return []
    changes = patch.flow.fast_levels(others) - patch.flow.fast_levels(attachment.options[now, :1])
    heard = patch.fit.heard(direction[None]).reshape(-1, bands.BLOCK).mean(axis=1)
    changes *= np.resize(heard, changes.shape[1])
    own = bands.split(kw[None])[0, fast] * np.resize(heard, changes.shape[1])
    own /= np.linalg.norm(own) + 1e-12
    surprise = direction @ patch.fit.weighted[:, fast]
    score = changes @ (surprise - own * (own @ surprise))
    information = weight * np.maximum(np.einsum("kt,kt->k", changes, changes) - (changes @ own) ** 2, 1e-12)
    best = np.argsort(information / 2 - score - np.log(attachment.odds[attachment.phases :]))[:_SHORTLIST]
    promising = (score > np.minimum(_PROMISING * np.sqrt(information), information / 4)) | (
        now >= attachment.phases
    )
    return (attachment.phases + best[promising[best]]).tolist()


def _both_ways(sizes: np.ndarray, probability: float) -> tuple[np.ndarray, np.ndarray]:
    return np.append(sizes, -sizes), np.full(2 * len(sizes), probability / 2 / len(sizes))


def _taps(patch: Patch, inquiry: Inquiry) -> None:
    """A fixed tap raises every voltage behind it alike."""
    model, tree = patch.model, patch.model.tree
    steps, shares = np.transpose(beliefs.TAP_STEPS)
    sizes, odds = -np.log1p(np.append(steps, -steps)), WRONG_TAP[1] * np.tile(shares, 2)
    units = model.impedances.element[model.feeder.elements.kind[model.impedances.element] == "transformer"]
    alone = np.bincount(tree.far[tree.is_link], minlength=len(tree.place)) == 1
    for k in units[
        (model.patches.feeding_bus[tree.far[units]] == patch.number) & alone[tree.far[units]]
    ].tolist():
        behind = np.flatnonzero(tree.beyond(tree.far[k], model.channel_bus) & model.is_voltage)
        if 0 < len(behind) < model.is_voltage.sum():
            direction = np.isin(patch.channels, behind)[None].astype(float)
            effect = inquiry.effect(
                direction, np.ones((1, len(model.history))), model.channel_since[behind].min()
            )
            inquiry.size(Key("tap", k), effect, sizes, odds, behind, _NONE, Scale(steps.min() / 2))


def _gains(patch: Patch, inquiry: Inquiry) -> None:
    own = patch.own_channels()
    for k in own[patch.model.is_voltage[own]].tolist():
        _gain(patch, inquiry, np.array([k]), np.ones((1, len(patch.model.history))), beliefs.VOLTAGE_GAINS)


def _flow_gains(patch: Patch, inquiry: Inquiry) -> None:
    """The series is the model's, since the reading's own would be correlated with its noise."""
    model, own = patch.model, patch.own_channels()
    for k in np.unique(model.gain_of[own[~model.is_voltage[own]]]).tolist():
        channels = np.flatnonzero(model.gain_of == k)
        _gain(patch, inquiry, channels, _filled(patch.flow.modelled[channels]), beliefs.FLOW_GAINS)


def _gain(
    patch: Patch, inquiry: Inquiry, channels: np.ndarray, series: np.ndarray, sizes: np.ndarray
) -> None:
    model, k = patch.model, int(patch.model.gain_of[channels[0]])
    least, (sizes, odds) = sizes.min(), _both_ways(sizes, beliefs.WRONG_GAIN)
    if now := inquiry.present(Key("gain", k)):  # it may lie between the grid's sizes, or beyond them
        near = now + least * np.linspace(-1, 1, 41)
        near = near[np.abs(near) >= least]
        sizes, odds = np.append(sizes, near), np.append(odds, np.full(len(near), odds[0] / len(near)))
    effect = inquiry.effect(patch.unit(channels), series, model.channel_since[k])
    inquiry.size(Key("gain", k), effect, sizes, odds, channels, _NONE, Scale(2 * least, model.is_voltage[k]))


def _signs(patch: Patch, inquiry: Inquiry) -> None:
    model, own = patch.model, patch.own_channels()
    for channel in own[model.channels.of("p", "q")[own], None]:
        read = _filled(patch.readings[0][channel] / model.size[channel])
        effect = inquiry.effect(patch.unit(channel), 2 * read, model.channel_since[channel[0]])
        _sign(inquiry, Key("sign", channel.item()), effect, channel, _NONE)


def _sign(inquiry: Inquiry, key: Key, effect: int, channels: np.ndarray, devices: np.ndarray) -> None:
    if inquiry.present(key):
        inquiry.choice(key, {0.0: (effect, 1.0), 1.0: (NO_EFFECT, beliefs.WRONG_SIGN)}, channels, devices)
    else:
        inquiry.choice(key, {1.0: (effect, beliefs.WRONG_SIGN)}, channels, devices)


def _recording(patch: Patch, inquiry: Inquiry) -> None:
    """A customer may draw more than the meter records, or less, or in the other direction."""
    model, power = patch.model, patch.flow.steps.power
    sizes = np.append(beliefs.UNRECORDED, -beliefs.MULTIPLIERS)
    odds = np.repeat([beliefs.UNDER_RECORDING, beliefs.WRONG_MULTIPLIER], len(sizes) // 2) / (len(sizes) // 2)
    scale = Scale(beliefs.LEAST_DATED_GAIN, is_linear=False, tolerance=beliefs.POWER_TOLERANCE)
    for k in patch.own_devices().tolist():
        direction = np.array([patch.by_power[k].real, patch.by_power[k].imag])
        series, own = np.array([power[:, k].real, power[:, k].imag]), np.array([k])
        channels = np.flatnonzero(model.channel_meter == model.device_meter[k])
        effect = inquiry.effect(direction, series, model.device_since[k])
        inquiry.size(Key("recorded", k), effect, sizes, odds, channels, own, scale)
        if inquiry.present(Key("reversed", k)) or (series[0].mean() < 0) == (
            model.feeder.nominal_power[k].real >= 0
        ):
            _sign(
                inquiry,
                Key("reversed", k),
                inquiry.effect(direction, -2 * series, model.device_since[k]),
                channels,
                own,
            )


def stopped_meters(patch: Patch) -> dict[int, float]:
    """For each meter that records next to nothing: the probability that its customer's power comes and goes all the same."""
    found, fit, demand = {}, patch.fit, patch.model.demand
    for k in patch.own_devices()[demand.is_idle[patch.own_devices()]].tolist():
        direction, log_odds = patch.by_power[k].real, scipy.special.logit(beliefs.STOPPED)
        for band in range(1, fit.trusted + 1):
            scores = direction @ fit.weighted[:, fit.columns[band]]
            information = direction @ fit.noise.weights[band] @ direction
            without = max(1 - patch.kw_variance[k, band] * information, 1e-9)  # undoes what was learned of it
            variance = demand.usual[k, band] / 4  # of a customer half as large as the script says
            gain = 1 + variance * information / without
            log_odds += (variance * (scores @ scores) / without**2 / gain - len(scores) * np.log(gain)) / 2
        # A voltage meter that has grown noisy would look the same.
        found[k] = scipy.special.expit(log_odds) * beliefs.STOPPED / (beliefs.STOPPED + beliefs.WRONG_GAIN)
    return found


def _labels(patch: Patch, inquiry: Inquiry) -> None:
    """A channel whose name ends with a phase may be on another of that bus or line."""
    model, flow, feeder = patch.model, patch.flow, patch.flow.feeder
    tried = []
    for k in patch.own_channels().tolist():
        quantity, _, place = model.channels.names[k].partition(":")
        known = feeder.node_index if model.is_voltage[k] else feeder.terminals.names
        stem, _, phase = place.rpartition(".")
        if place in known and phase in ("1", "2", "3"):
            others = [number for number in "123" if f"{stem}.{number}" in known]
            tried += [(k, 0 if each == phase else int(each), f"{quantity}:{stem}.{each}") for each in others]
    if not tried:
        return
    index = np.array([k for k, _, _ in tried])
    channels = parse_channels(feeder, [name for _, _, name in tried])
    changes = _filled(
        scaled(channels, measure(channels, flow.steps).T, model.size[index]) - flow.modelled[index]
    )
    voltages = np.flatnonzero(model.is_voltage[index])
    changes[voltages] = flow.levels(np.column_stack([channels.index, channels.other])[voltages])
    changes[voltages] -= flow.levels(
        np.column_stack([flow.channels.index, flow.channels.other])[index[voltages]]
    )
    for k in np.unique(index).tolist():
        own, key, options = np.array([k]), Key("label", k), {}
        for row in np.flatnonzero(index == k).tolist():
            value, effect = float(tried[row][1]), NO_EFFECT
            if value != inquiry.present(key):
                effect = inquiry.effect(patch.unit(own), changes[row : row + 1], model.channel_since[k])
            options[value] = effect, beliefs.WRONG_LABEL if value else 1.0
        if len(options) > 1:
            inquiry.choice(key, options, own, _NONE)


def _clocks(patch: Patch, inquiry: Inquiry) -> None:
    """A meter's stamps may be early or late. What it alone shows then resembles the model at another time."""
    model, history, (values, kw, kvar) = patch.model, patch.model.history, patch.readings
    channels, devices = patch.own_channels(), patch.own_devices()
    surprise = np.vstack([patch.unit(channels), patch.by_power[devices].real]) @ patch.fit.weighted
    surprise[:, : patch.fit.columns[1].stop] = 0
    likeness = np.vstack([_filled(patch.flow.modelled[channels]), patch.flow.steps.power.real[:, devices].T])
    longest = min(int(_LONGEST_LAG_HOURS / history.hours), len(history) // 8)
    lag, sigmas = _best_lags(bands.joined(surprise), likeness, max(longest, 1))
    lag[len(channels) :] *= -1
    meter = np.append(model.channel_meter[channels], model.device_meter[devices])

    for k in np.unique(meter).tolist():
        key = Key("clock", k)
        now = int(inquiry.present(key))
        lags = {*(now + lag[(meter == k) & (sigmas > _PROMISING)]).tolist(), 0} - {now}
        if not lags:
            continue
        own, drawing = np.flatnonzero(model.channel_meter == k), np.flatnonzero(model.device_meter == k)
        read = scaled(model.channels[own], values[own], model.size[own])
        series = np.vstack([-read, kw[drawing], kvar[drawing]])
        direction = np.vstack([patch.unit(own), patch.by_power[drawing].real, patch.by_power[drawing].imag])
        odds = beliefs.WRONG_CLOCK / 2 / longest
        options = {float(now): (NO_EFFECT, odds if now else 1.0)}
        for each in lags:
            change = np.nan_to_num(history.later(series, each - now) - series)
            since = max([0, *model.channel_since[own], *model.device_since[drawing]])
            options[float(each)] = inquiry.effect(direction, change, since), odds if each else 1.0
        inquiry.choice(key, options, own, drawing)


def _best_lags(late: np.ndarray, early: np.ndarray, longest: int) -> tuple[np.ndarray, np.ndarray]:
    """By row: the lag, other than 0, at which the changes of `late` best follow those of `early`, and its sigmas."""
    late, early = np.diff(late), np.diff(early)
    size = scipy.fft.next_fast_len(late.shape[1] + longest)
    products = scipy.fft.irfft(scipy.fft.rfft(late, size) * scipy.fft.rfft(early, size).conj(), size)
    lags = np.delete(np.arange(-longest, longest + 1), longest)
    spread = np.linalg.norm(late, axis=1) * np.linalg.norm(early, axis=1) / np.sqrt(late.shape[1]) + 1e-30
    return lags[products[:, lags].argmax(axis=1)], products[:, lags].max(axis=1) / spread


def _filled(series: np.ndarray) -> np.ndarray:
    """With each row's mean in its gaps."""
    known = ~np.isnan(series)
    mean = np.nansum(series, axis=1, keepdims=True) / np.maximum(known.sum(axis=1, keepdims=True), 1)
    return np.where(known, series, mean)
