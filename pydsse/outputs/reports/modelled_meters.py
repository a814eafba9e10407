"""The voltage meters of a calibration's report, against the model before and after."""

import numpy as np
import pandas as pd

from pydsse.calibration.result import Calibration
from pydsse.metering.channels import parse_channels
from pydsse.metering.quantities import QUANTITY
from pydsse.metering.voltmeters import nominal_volts
from pydsse.outputs.reports.comparison import ERROR, error_scale, error_view, modelled
from pydsse.outputs.reports.contents import (
    COLOURS,
    GREY,
    INK,
    Column,
    Figure,
    Line,
    Subject,
    Table,
    TimeChart,
    View,
    key,
    keys,
)
from pydsse.outputs.reports.figures import spread_of_errors
from pydsse.outputs.reports.maps import Atlas
from pydsse.outputs.reports.spans import PU_RESOLUTION, Envelope, Spans
from pydsse.outputs.summary_text import Fact

_BEFORE, _AFTER = COLOURS[1], COLOURS[0]


class ModelledMeters:
    """The voltage meters, with the power flow of each model at the metered loads."""

    def __init__(self, result: Calibration, atlas: Atlas) -> None:
        self._names = list(result.readings.columns)
        channels = parse_channels(result.original, self._names)
        self._base_volts = nominal_volts(channels)
        self._read, self._before, self._after = (
            each.to_numpy(float) / self._base_volts
            for each in (result.readings, result.modelled_before, result.modelled_after)
        )
        self._errors = {"Before": self._before - self._read, "After": self._after - self._read}
        self._mean_error = {
            label: pd.DataFrame(error).abs().mean().to_numpy() for label, error in self._errors.items()
        }
        self._bus = channels.feeder.buses.of_node[channels.node]
        gain = self._mean_error["Before"] - self._mean_error["After"]
        self._by_gain = np.argsort(gain)[: np.count_nonzero(np.isfinite(gain))]
        self._order = np.argsort(-self._mean_error["Before"], kind="stable")
        self._atlas = atlas
        self._at_place = {name.partition(":")[2]: k for k, name in enumerate(self._names)}
        self.worst = key("meter", self._names[self._order[0]])

        self._history = result.history
        self._channel = {name: k for k, name in enumerate(result.history.sensors.channels.names)}
        self._time = pd.DatetimeIndex(result.readings.index)
        self._recorded: dict[int, int] = {}  # by channel of the history: its column in that envelope
        self.spans = Spans.of(self._time, 6 * len(self._names))

    def envelopes(self) -> dict[str, Envelope]:
        steps = self._history.time.get_indexer(self._time)
        recorded = self._history.columns(np.array(list(self._recorded), int)).at(steps)
        recorded[steps < 0] = np.nan
        return {
            "read": Envelope(self.spans, len(self._names), PU_RESOLUTION).add(0, self._read),
            "before": modelled(self.spans, self._before),
            "after": modelled(self.spans, self._after),
            "recorded": Envelope(self.spans, len(self._recorded)).add(0, recorded),
        }

    def chart(self, meter: int, title: str) -> TimeChart:
        base = round(float(self._base_volts[meter]), 2)
        lines = [
            Line("model before", "before", meter, _BEFORE, base_volts=base),
            Line("model after", "after", meter, _AFTER, base_volts=base),
            Line("reading", "read", meter, INK, "readings", base_volts=base),
        ]
        before, after = (errors[meter] for errors in self._mean_error.values())
        text = (
            f"The model was {before:.3%} off on average, and with all corrections is {after:.3%} off."
            if after >= 0
            else ""
        )
        return TimeChart(title, "pu", lines, text=text, height=230)

    def evidence(self, element: str, bus: int) -> tuple[list[TimeChart], list[str]]:
        """The element's own meter or else a typical one behind it, and any power that it recorded."""
        place = element.partition(":")[2] or element
        behind = self._by_gain[self._atlas.behind(bus, self._bus[self._by_gain])]
        meter = self._at_place.get(place, int(behind[len(behind) // 2]) if len(behind) else -1)
        charts = [self.chart(meter, self._names[meter])] if meter >= 0 else []
        channels = self._history.sensors.channels
        for name in (element, f"kwh:{place}", f"p:{place}"):
            if (channel := self._channel.get(name)) is not None and channels.quantity[channel] != "v":
                column = self._recorded.setdefault(channel, len(self._recorded))
                lines = [Line("recorded", "recorded", column, GREY)]
                unit = QUANTITY[channels.quantity[channel]].unit
                charts.append(TimeChart(name, unit, lines, from_zero=True, height=140))
                break
        return charts, [key("meter", self._names[meter])] if meter >= 0 else []

    def fact(self) -> Fact:
        before, after = (pd.Series(errors).mean() for errors in self._mean_error.values())
        detail = f"off on average, and {before:.3%} before"
        return Fact("The model against the readings", f"{after:.3%}", detail, topic="before-and-after")

    def subjects(self) -> list[Subject]:
        return [
            Subject("meter", name, [bus], [self.chart(k, "Read and modelled")])
            for k, (name, bus) in enumerate(zip(self._names, self._bus.tolist(), strict=True))
        ]

    def views(self) -> list[View]:
        scale, subjects = error_scale(*self._mean_error.values()), keys("meter", self._names)
        return [
            error_view(
                label,
                f"The model's mean error at each meter, {label.lower()} the corrections.",
                subjects,
                errors,
                scale,
            )
            for label, errors in self._mean_error.items()
        ]

    def spread(self) -> Figure:
        errors = {"before": (_BEFORE, self._errors["Before"]), "after": (_AFTER, self._errors["After"])}
        return spread_of_errors(
            errors, "These are of a power flow at the metered loads, against the fitted readings."
        )

    def table(self) -> Table:
        names = [self._names[k] for k in self._order]
        before, after = (errors[self._order] for errors in self._mean_error.values())
        columns = [
            Column("channel", names),
            Column.of_figures("error before", before, ERROR),
            Column.of_figures("error after", after, ERROR),
            Column.of_figures("change", after - before, ERROR),
        ]
        return Table(
            "Each meter against the model",
            columns,
            keys("meter", names),
            "Mean errors, the worst before first.",
        )
