"""The meters in an estimate's report: their readings beside what was expected, their gaps and their suspects."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from pydsse.estimator.interface import Estimate
from pydsse.metering.measure import wrapped
from pydsse.metering.quantities import ANGLES, QUANTITY
from pydsse.outputs.expected import expected_readings
from pydsse.outputs.reports.contents import (
    ALARM,
    CAUTION,
    COLOURS,
    COUNT,
    INK,
    PALE,
    TIME,
    Colour,
    Column,
    Format,
    Line,
    Section,
    Subject,
    Table,
    TimeChart,
    View,
    keys,
    stamps,
)
from pydsse.outputs.reports.maps import Atlas
from pydsse.outputs.reports.spans import PU_RESOLUTION, Envelope, Spans, three_digits
from pydsse.outputs.run import Run
from pydsse.outputs.summary import Summary

_HEALTH = (Colour(ALARM, "suspect"), Colour(CAUTION, "10% or more missing"), Colour(PALE, "sound"))
_MANY_MISSING = 0.1


class Meters:
    """`estimated` has the channels that a chart of a voltage or a power already draws, and their line there."""

    def __init__(self, run: Run, spans: Spans, estimated: dict[int, Line]) -> None:
        self._readings = readings = run.readings
        self.channels = channels = readings.sensors.channels
        self._coverage = run.coverage
        self._missing = run.coverage.missing
        self._spans = spans
        self._estimated = estimated
        self._others = np.setdiff1d(np.arange(len(channels)), list(estimated))
        self._expected = Envelope(spans, len(self._others))
        self._suspects = Envelope(spans, len(channels))
        self._flagged = np.zeros(len(channels), int)
        self._worst: pd.DataFrame | None = None  # each channel's suspect that was most sigmas off
        self._mean_ms = (readings.sensors.mean_over / np.timedelta64(1, "ms")).tolist()

    def add(self, first: int, estimate: Estimate) -> None:
        if len(self._others):
            self._expected.add(first, self._measured(estimate))
        if estimate.suspects is not None and len(estimate.suspects):
            suspects = estimate.suspects.assign(
                channel=pd.Index(self.channels.names).get_indexer(estimate.suspects["channel"]),
                sigmas=estimate.suspects["sigmas"].abs(),
            )
            channel = suspects["channel"].to_numpy()
            spans = self._spans.of_steps(first + estimate.time.get_indexer(suspects["time"]))
            self._suspects.add_cells(spans, channel, suspects["reading"].to_numpy())
            self._flagged += np.bincount(channel, minlength=len(self._flagged))
            ranked = pd.concat([self._worst, suspects]).sort_values("sigmas", ascending=False, kind="stable")
            self._worst = ranked.drop_duplicates("channel")

    def _measured(self, estimate: Estimate) -> np.ndarray:
        """What the other channels would read. An angle is put within half a turn of its reading."""
        channels = self.channels[self._others]
        expected = expected_readings(channels, estimate)
        if (angles := channels.of(*ANGLES)).any():
            steps = self._readings.time.get_indexer(estimate.time)
            read = self._readings[steps[0] : steps[-1] + 1].columns(self._others[angles]).values
            near = read + wrapped(expected[:, angles] - read)
            expected[:, angles] = np.where(np.isnan(read), expected[:, angles], near)
        return expected

    @cached_property
    def base_volts(self) -> np.ndarray:
        """Of each channel that reads a voltage, and else NaN."""
        channels, feeder = self.channels, self.channels.feeder
        nominal = feeder.supply.nominal_volts * np.exp(1j * np.angle(feeder.voltages))
        phasors = np.append(nominal * feeder.phase_nodes, 0)
        volts = np.full(len(channels), np.nan)
        read = channels.of("v", "vre", "vim")
        volts[read] = np.abs(phasors[channels.index[read]] - phasors[channels.other[read]])
        return np.where(volts > 0, volts, np.nan)

    def envelopes(self) -> dict[str, Envelope]:
        spans, count = self._spans, len(self.channels)
        readings, missing = Envelope(spans, count), Envelope(spans, count, 1)
        for series in self._readings.series:
            readings.add_series(series)
        heard = self._coverage.steps_heard(np.append(spans.starts, spans.stops[-1]))
        missing.layers["low"][:] = heard == 0
        missing.layers["high"][:] = heard < (spans.stops - spans.starts)[:, None]

        # A gross reading must not cost the sound ones their digits.
        typical = pd.DataFrame(np.fmax(-readings.layers["low"], readings.layers["high"])).median().to_numpy()
        resolution = np.where(
            np.isnan(self.base_volts), three_digits(typical), PU_RESOLUTION * self.base_volts
        )
        resolution[self.channels.of(*ANGLES)] = 0.01
        resolution[self.channels.of("tap")] = 1e-5
        readings.resolution = self._suspects.resolution = resolution
        self._expected.resolution = resolution[self._others]

        shares = np.column_stack([count - self._coverage.channels_heard()]) * 100 / count
        return {
            "readings": readings,
            "suspects": self._suspects,
            "expected": self._expected,
            "magnitudes": self._magnitudes(),
            "missing": missing,
            "all missing": Envelope(spans, 1, 0.1).add(0, shares),
        }

    def lines(self, channel: int, label: str = "reading", colour: str = INK) -> list[Line]:
        """A channel's readings, and its suspects over them."""
        read = Line(label, "readings", channel, colour, "readings", mean_ms=self._mean_ms[channel])
        return (
            [read, Line("suspect", "suspects", channel, ALARM, "suspects")]
            if self._flagged[channel]
            else [read]
        )

    def per_unit_lines(self, channel: int, label: str, colour: str) -> list[Line]:
        """Those of a voltage's magnitude, or of the real part of one whose imaginary part is read too."""
        base = float(self.base_volts[channel])
        lines = self.lines(channel, label, colour)
        if self.channels.quantity[channel] == "vre":
            if channel not in self._phasors:
                return []
            lines = [replace(lines[0], envelope="magnitudes", column=self._phasors[channel][0])]
        for line in lines:
            line.scale, line.base_volts = 1 / base, base
        return lines

    @cached_property
    def _phasors(self) -> dict[int, tuple[int, int]]:
        """By the channel of a real part: its column among the magnitudes, and the channel of its imaginary part."""
        index = pd.Index(self.channels.names)
        real = np.flatnonzero(self.channels.of("vre"))
        imaginary = index.get_indexer([name.replace("vre", "vim", 1) for name in index[real]])
        pairs = zip(real[imaginary >= 0].tolist(), imaginary[imaginary >= 0].tolist(), strict=True)
        return {first: (column, second) for column, (first, second) in enumerate(pairs)}

    def _magnitudes(self) -> Envelope:
        real = np.array(list(self._phasors), int)
        imaginary = np.array([second for _, second in self._phasors.values()], int)
        volts = np.hypot(self._readings.columns(real).values, self._readings.columns(imaginary).values)
        return Envelope(
            self._spans, len(real), PU_RESOLUTION * np.nan_to_num(self.base_volts[real], nan=1)
        ).add(0, volts)

    def subjects(self, atlas: Atlas, meter_names: Mapping[str, str]) -> list[Subject]:
        expected = {
            **{k: Line("expected", "expected", column) for column, k in enumerate(self._others.tolist())},
            **self._estimated,
        }
        subjects = []
        for k, (name, quantity) in enumerate(
            zip(self.channels.names, self.channels.quantity.tolist(), strict=True)
        ):
            lines = [expected[k], *self.lines(k)]
            chart = TimeChart(
                "Read and expected", QUANTITY[quantity].unit, lines, holds_readings=True, height=240
            )
            text = (
                "Its suspects disagree with the other meters, and were left out." if self._flagged[k] else ""
            )
            own = meter_names.get(name) or meter_names.get(name.partition(":")[2])
            subjects.append(
                Subject("meter", name, atlas.buses_of(name), [chart], text, aliases=[own] if own else ())
            )
        return subjects

    def _health(self, summary: Summary) -> tuple[np.ndarray, np.ndarray]:
        """The channels with the worst first, and each one's index into _HEALTH."""
        rank = np.full(len(self.channels), np.inf)
        listed = [row["channel"] for row in summary["suspects"]]
        rank[pd.Index(self.channels.names).get_indexer(listed)] = np.arange(len(listed))
        if len(listed) < (summary["suspect_channels"] or 0):  # the summary's list is cut short
            rest = np.flatnonzero(np.isinf(rank))
            most = rest[np.argsort(-self._flagged[rest], kind="stable")]
            rank[most[: summary["suspect_channels"] - len(listed)]] = len(listed)
        health = np.select([np.isfinite(rank), self._missing >= _MANY_MISSING], [0, 1], 2)
        order = np.lexsort((-self._missing, -self._flagged, health, rank))
        return order, health[order]

    def view(self, summary: Summary) -> View:
        order, health = self._health(summary)
        return View(
            "Meters",
            "Where several channels share a place, the worst is on top.",
            self._keys(order),
            health.tolist(),
            classes=_HEALTH,
            prominent=int((health < 2).sum()),
        )

    def _keys(self, order: Sequence[int] | np.ndarray) -> list[str]:
        return keys("meter", (self.channels.names[k] for k in order))

    def section(self, summary: Summary) -> Section:
        order, health = self._health(summary)
        missing = self._missing[order]
        columns = [
            Column("channel", [self.channels.names[k] for k in order]),
            Column.of_figures(
                "missing",
                missing,
                Format("percent", 1),
                tones=np.where(missing >= _MANY_MISSING, "caution", "").tolist(),
            ),
        ]
        if self._worst is not None:
            worst = self._worst.set_index("channel").reindex(order)
            columns += [
                Column.of_figures(
                    "suspect readings",
                    self._flagged[order],
                    COUNT,
                    tones=np.where(health == 0, "alarm", "").tolist(),
                ),
                Column.of_figures("worst [sigmas]", worst["sigmas"], COUNT),
                Column("worst suspect at", stamps(worst["time"]), TIME, is_listed=False),
                Column.of_figures("it read", worst["reading"], Format("significant", 5), is_listed=False),
                Column.of_figures("expected", worst["expected"], Format("significant", 5), is_listed=False),
            ]
        columns.append(Column("over time", order.tolist(), Format("strip")))
        text = "Suspects first, then the most missing. Over time, gaps are grey and suspect readings red."
        table = Table(
            "Channels", columns, self._keys(order), text, "`--suspects FILE` writes each suspect reading."
        )
        chart = TimeChart(
            "Channels with a reading missing",
            "%",
            [Line("missing", "all missing", 0, COLOURS[0])],
            from_zero=True,
            text="A slow meter is not missing between two of its own readings.",
            height=150,
        )
        return Section("Meters", [table, chart] if missing.any() else [table])
