"""Turns the model's answers into findings, each with its evidence in words."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pydsse.calibration import beliefs
from pydsse.calibration.finding import CANNOT_TELL, Finding, counted, dated
from pydsse.calibration.model import Model
from pydsse.calibration.questions import Answer, Key
from pydsse.opendss import corrections

_NONE = np.zeros(0, int)
_INSPECT = (
    "It is a reason to inspect the meter and its wiring, and no more: "
    "a faulty meter, a wrong multiplier or a load that the map lacks would look the same."
)


class Wording:
    """`before` and `after` are the misfits, as (channels, intervals)."""

    def __init__(self, model: Model, before: np.ndarray, after: np.ndarray) -> None:
        self._model, self._feeder = model, model.feeder
        before = np.where(np.isnan(after), np.nan, before)
        self._varying = np.array(
            [np.ma.masked_invalid(each).var(axis=1).filled(0) for each in (before, after)]
        )
        self._squares = np.array(
            [np.ma.masked_invalid(each**2).mean(axis=1).filled(0) for each in (before, after)]
        )

    def findings(self) -> Iterator[Finding]:
        for key, answer in self._model.answers.items():
            if answer.value:
                finding = getattr(self, f"_{key.topic}")(key.item, answer)
                if answer.rival and answer.share < beliefs.CONFIDENT:
                    note = f"{finding.note} An error at {self._name(answer.rival)} would look much the same."
                    finding = replace(finding, note=note)
                yield replace(finding, key=None if finding.commands else key)
            elif key.topic == "connection" and answer.doubted > beliefs.SURE_OF_SCRIPT:
                unknown = self._connection(key.item, replace(answer, value=answer.runner_up))
                note = f"The readings are too faint to confirm the script. The likeliest other place is {unknown.found}."
                yield replace(
                    unknown, found=CANNOT_TELL, probability=answer.doubted, note=note, commands=(), effect=0
                )
        yield from self._generation()
        yield from self._stopped()

    def _name(self, key: Key) -> str:
        model, feeder = self._model, self._feeder
        if key.topic == "connection":
            return model.attachments[key.item].name
        lists = {"tap": feeder.elements.names, "recorded": feeder.devices, "reversed": feeder.devices}
        return str((lists | {"clock": model.meters}).get(key.topic, model.channels.names)[key.item])

    def _finding(
        self,
        texts: tuple[str, str, str, str],
        answer: Answer,
        note: str,
        channels: np.ndarray,
        devices: np.ndarray,
    ) -> Finding:
        """`texts` are the kind, the element, what the model has and what was found."""
        model = self._model
        since = model.channel_since[channels] if len(channels) else model.device_since[devices]
        start, when = dated(model.history, int(since.min()) if len(since) else 0)
        bus = model.tree.device_bus[devices[0]] if len(devices) else model.channel_bus[channels[0]]
        voltages = channels[model.is_voltage[channels]]
        gain = np.subtract(*self._squares[:, voltages]).sum() / max(len(voltages), 1)
        return Finding(
            *(*texts, answer.confidence, note + when, self._feeder.buses.names[bus], len(devices)),
            *(np.sqrt(max(gain, 0)), start),
            channels=voltages,
        )

    def _evidence(self, answer: Answer, channels: np.ndarray) -> str:
        text = f"The readings prefer this by {answer.sigmas:.0f} sigmas."
        channels = channels[self._model.is_voltage[channels]]
        before, after = np.sqrt(self._varying[:, channels].sum(axis=1) / max(len(channels), 1))
        if after < before:  # or else the evidence lies in other meters, or another error is left at these
            text += (
                f" The volts at its {counted(len(channels), 'meter')} strayed from the script's course by "
                f"{before:.3%} RMS, and from the corrected one by {after:.3%}."
            )
        return text

    def _connection(self, index: int, answer: Answer) -> Finding:
        feeder, attachment = self._feeder, self._model.attachments[index]
        old, new = attachment.options[[0, int(answer.value)]]
        is_phase = answer.value < attachment.phases

        def place(ports: np.ndarray) -> str:
            if is_phase:
                live = ports[np.append(feeder.phase <= 3, False)[ports]]
                return ".".join(map(str, feeder.phase[live]))
            tree = self._model.tree
            secondary = tree.secondary[feeder.buses.of_node[ports[0, 0]]]
            return feeder.elements.names[np.flatnonzero(tree.is_link & (tree.far == secondary))[0]]

        is_customer = not is_phase and len(attachment.devices) == 1
        name = feeder.devices[attachment.devices[0]] if is_customer else attachment.name
        finding = self._finding(
            ("phase" if is_phase else "transformer", name, place(old), place(new)),
            *(answer, self._evidence(answer, attachment.channels), attachment.channels, attachment.devices),
        )
        command = corrections.moving(feeder, attachment.name, old, new)
        return replace(finding, commands=(command,), bus=feeder.buses.names[attachment.bus])

    def _tap(self, index: int, answer: Answer) -> Finding:
        model, element = self._model, self._feeder.elements[index]
        tap, far = element.windings[0].tap * np.exp(-answer.value), model.tree.far[index]
        channels, devices = (
            np.flatnonzero(model.tree.beyond(far, each))
            for each in (model.channel_bus, model.tree.device_bus)
        )
        note = f"The volts behind it, at {counted(len(channels), 'meter')}, are steadily {np.expm1(answer.value):+.1%} off the model."
        finding = self._finding(
            ("tap", element.name, f"{element.windings[0].tap:.4g}", f"{tap:.4g}"),
            answer,
            note,
            channels,
            devices,
        )
        return replace(finding, commands=(corrections.primary_tap(element.name, tap),))

    def _of_channel(self, index: int, answer: Answer, model: str, found: str, note: str) -> Finding:
        return self._finding(
            ("meter", self._model.channels.names[index], model, found), answer, note, np.array([index]), _NONE
        )

    def _gain(self, index: int, answer: Answer) -> Finding:
        gain = np.exp(answer.value)
        note = f"It reads {gain:.4g} times what the other meters imply, at all loads. Check its calibration and its ratio."
        return self._of_channel(index, answer, "gain 1", f"gain {gain:.4g}", note)

    def _sign(self, index: int, answer: Answer) -> Finding:
        note = f"The other meters imply the opposite sign, by {answer.sigmas:.0f} sigmas."
        return self._of_channel(index, answer, "forward", "reversed", note)

    def _label(self, index: int, answer: Answer) -> Finding:
        name, real = self._model.channels.names[index], self._model.names()[index]
        note = (
            f"It follows {real}. {self._evidence(answer, np.array([index]))} Rename it in the sensors file."
        )
        finding = self._of_channel(index, answer, name.rpartition(".")[2], f"{answer.value:.0f}", note)
        return replace(finding, kind="phase")

    def _of_meter(self, meter: int, texts: tuple[str, str, str], answer: Answer, note: str) -> Finding:
        model = self._model
        channels, devices = (
            np.flatnonzero(each == meter) for each in (model.channel_meter, model.device_meter)
        )
        name = self._feeder.devices[devices[0]] if len(devices) else model.channels.names[channels[0]]
        return self._finding((texts[0], name, *texts[1:]), answer, note, channels, devices)

    def _clock(self, index: int, answer: Answer) -> Finding:
        minutes = abs(answer.value) * self._model.history.hours * 60
        lag = f"{minutes:.3g} min" if minutes >= 1 else f"{60 * minutes:.3g} s"
        found = f"{lag} {'late' if answer.value > 0 else 'early'}"
        note = f"With stamps taken as {found}, it agrees with the other meters better, by {answer.sigmas:.0f} sigmas. Set its clock."
        return self._of_meter(index, ("meter", "on time", found), answer, note)

    def _reversed(self, index: int, answer: Answer) -> Finding:
        note = f"The voltage falls when it reports an export, by {answer.sigmas:.0f} sigmas."
        return self._of_meter(self._model.device_meter[index], ("meter", "forward", "reversed"), answer, note)

    def _recorded(self, index: int, answer: Answer) -> Finding:
        share, meter = np.exp(-answer.value), self._model.device_meter[index]
        note = f"The voltages and flows around it move as if it drew {1 / share:.2g} times what its meter records."
        if share > 1:
            return self._of_meter(
                meter, ("meter", "gain 1", f"gain {share:.2g}"), answer, f"{note} Check its multiplier."
            )
        daily = 24 * np.nanmean(self._model.history.kw[index]) * (1 / share - 1)
        note += f" That is about {abs(daily):.0f} kWh a day. {_INSPECT}"
        return self._of_meter(
            meter, ("under-recording", "100% recorded", f"{share:.0%} recorded"), answer, note
        )

    def _stopped(self) -> Iterator[Finding]:
        model = self._model
        for k, probability in model.stopped.items():
            if probability >= beliefs.WORTH_LISTING:
                note = f"Its meter records next to nothing, yet the voltages around it move as if power were drawn there. {_INSPECT}"
                texts = "under-recording", self._feeder.devices[k], "100% recorded", "0% recorded"
                bus, kw = (
                    self._feeder.buses.names[model.tree.device_bus[k]],
                    self._feeder.nominal_power[k].real,
                )
                yield Finding(*texts, probability, note, bus, 1, kw * model.own_drop[k])

    def _generation(self) -> Iterator[Finding]:
        generation, feeder = self._model.generation, self._feeder
        for k in np.flatnonzero(generation.kw).tolist():
            note = "Its kW rises and falls with the clouds that other customers' exports show."
            if exports := int(generation.exports[k]):
                note = f"It exports or draws nothing in {counted(exports, 'interval')} of daylight."
            yield Finding(
                *(
                    "generation",
                    feeder.devices[k],
                    "none",
                    f"{generation.kw[k]:.1f} kW",
                    generation.probability[k],
                ),
                f"{note} The size is its output in the strongest sun. The script is left alone, since the meter reads the net power.",
                *(
                    feeder.buses.names[self._model.tree.device_bus[k]],
                    1,
                    generation.kw[k] * self._model.own_drop[k],
                ),
            )
