"""What is believed of the devices, the source, the controls and the meters before a step's readings arrive."""

import datetime
import zoneinfo
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pydsse.estimator import assumptions as assumed
from pydsse.grid.feeder import Feeder
from pydsse.physics.posterior import SOURCE_VARIABLES

CLOCK_FEATURES = 11


@dataclass(frozen=True, eq=False)
class Process:
    """Variables that are each a first-order process plus white noise. Their variance is 1 as means over `fitted_hours`."""

    memory: np.ndarray  # hours
    white: np.ndarray  # a share of the variance
    burst: np.ndarray  # multiplies the variance that these two imply inside such an interval
    fitted_hours: float = 0.0  # 0 for single steps
    step_hours: float = 0.0  # of the history

    def variance(self, hours: float) -> np.ndarray:
        """Of a mean over so long, which is 0 for a single step."""
        excess = self._implied(hours) / self._implied(self.fitted_hours) - 1
        return 1 + np.where(excess > 0, self.burst, 1) * excess

    def within(self) -> np.ndarray:
        """The variance of a step about the fitted interval's mean."""
        return self.variance(0.0) - 1

    def with_within(self, variance: np.ndarray) -> "Process":
        return replace(self, burst=self.burst * variance / np.maximum(self.within(), 1e-12))

    def _implied(self, hours: float) -> np.ndarray:
        memories = hours / self.memory + 1e-4
        slow = 2 * (memories + np.expm1(-memories)) / memories**2
        step = self.step_hours or min(hours, 1 / 12) or 1.0
        return (1 - self.white) * slow + self.white * max(self.fitted_hours, step) / max(hours, step)

    @classmethod
    def assumed(cls, count: int, white: float) -> "Process":
        return cls(np.full(count, assumed.MEMORY_HOURS), np.full(count, white), np.ones(count))


@dataclass(frozen=True, eq=False)
class Devices:
    """Set points are  mean + clock_features(time) · by_clock + factors · z + own,  with z standard normal."""

    mean: np.ndarray  # (devices,) kVA
    factors: np.ndarray  # (devices, rank) kVA
    own: np.ndarray  # (devices, 3): the covariance of P and Q as PP, PQ, QQ
    own_process: Process
    factor_process: Process
    by_clock: np.ndarray  # (CLOCK_FEATURES or 0, devices) kVA
    timezone: str = ""  # of that clock: a name or an offset, or empty if the history's stamps had none
    jump_rate: float = 1.0  # how often devices leave their usual range, against the assumed probabilities

    @cached_property
    def variance(self) -> np.ndarray:
        """(devices, 3), of each device alone."""
        return self.own + covariance_of(self.factors)

    def knows_clock_of(self, time: pd.DatetimeIndex) -> bool:
        """Stamps with offsets become UTC, which says nothing of the local time that other stamps are in."""
        zones = {self.timezone, zone_name(time)}
        return not len(self.by_clock) or zones != {"UTC", ""}

    def without_clock(self) -> "Devices":
        """What followed the clock becomes further factors."""
        week = pd.date_range("2024-01-01", periods=7 * 24, freq="h")
        more = self.by_clock.T * clock_features(week).std(axis=0)
        old, new = self.factor_process, Process.assumed(more.shape[1], 0)
        process = replace(
            old,
            memory=np.append(old.memory, new.memory),
            white=np.append(old.white, new.white),
            burst=np.append(old.burst, new.burst),
        )
        return replace(
            self,
            factors=np.hstack([self.factors, more]),
            factor_process=process,
            by_clock=self.by_clock[:0],
        )

    def shift(self, time: pd.DatetimeIndex) -> np.ndarray | None:
        if not len(self.by_clock):
            return None
        if time.tz and self.timezone:
            time = time.tz_convert(zone_named(self.timezone))
        return combined(clock_features(time), self.by_clock)


@dataclass(frozen=True, eq=False)
class Source:
    """The variables are shares of the script's voltage. The first one's real part is the magnitude, and has memory."""

    mean: np.ndarray  # (SOURCE_VARIABLES,) complex
    variance: np.ndarray  # (SOURCE_VARIABLES, 2), of the real and the imaginary part
    process: Process  # of one variable
    angle_offset: float = 0.0  # radians by which the meters' reference leads the script's


@dataclass(frozen=True, eq=False)
class Controls:
    """Arrays in the order of Feeder.controls."""

    usual: np.ndarray  # the likeliest state
    spread: (
        np.ndarray
    )  # its mean distance from that, in steps; 0 if it stays there until it reports otherwise
    change_hours: np.ndarray  # between changes that no relay explains
    regulated: np.ndarray  # it keeps its relay in band


@dataclass(frozen=True, eq=False)
class Meters:
    """What the history showed of each of its channels. A meter reads  gain · value + offset + noise."""

    gain: np.ndarray
    offset: np.ndarray
    noise: np.ndarray  # times the declared variance
    slow_noise: np.ndarray  # likewise: the part that a mean over an interval does not reduce
    rounding: np.ndarray  # the step between values
    learned: np.ndarray  # a mask; the others are as declared

    @classmethod
    def as_declared(cls, count: int) -> "Meters":
        zeros, ones = np.zeros(count), np.ones(count)
        return cls(ones, zeros, ones, zeros, zeros, np.zeros(count, bool))

    def at(self, index: np.ndarray) -> "Meters":
        """−1 takes a meter as declared."""
        plain = Meters.as_declared(1)
        return Meters(
            *(np.append(getattr(self, f.name), getattr(plain, f.name))[index] for f in fields(self))
        )


@dataclass(frozen=True, eq=False)
class Lasting:
    """The variance of errors that no number of steps averages away."""

    voltage: np.ndarray  # (nodes,) per unit squared
    angle: np.ndarray  # (nodes,) radians squared
    power: np.ndarray  # (devices, 2) of P and Q
    source: float = 0.0  # per unit squared, where no voltage was metered
    steady_share: float = assumed.STEADY_SHARE  # of a voltage meter's declared variance, which is its gain
    current: np.ndarray = field(default_factory=lambda: np.zeros(0))  # amperes squared, of the first gauges
    # Radians squared, of the first nodes: the part of an angle's error that the other phases do not share.
    skew: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def of_moduli(self, feeder: Feeder) -> np.ndarray:
        """In volts squared across Supply.pairs, and then in amperes squared for Feeder.gauges."""
        pairs, skew = feeder.supply.pairs, np.pad(self.skew, (0, len(feeder.nodes) - len(self.skew)))
        first, second = pairs.ends.T
        # Between phases 120° apart, a radian between them moves the voltage by 1/√12 of itself.
        between = self.voltage[pairs.ends].mean(axis=1) + skew[pairs.ends].sum(axis=1) / 12
        per_unit = np.where(feeder.phase_nodes[second], between, self.voltage[first]) + self.source
        currents = np.pad(self.current, (0, len(feeder.gauges.element) - len(self.current)))
        return np.append(per_unit * pairs.nominal**2, currents)


@dataclass(frozen=True, eq=False)
class Prior:
    devices: Devices
    source: Source
    controls: Controls
    lasting: Lasting
    meters: Meters = field(default_factory=lambda: Meters.as_declared(0))
    independent: bool = False  # estimate each step alone, and as if the devices were uncorrelated

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Prior":
        devices, source = record["devices"], record["source"]
        processes = {name: Process(**devices[name]) for name in ("own_process", "factor_process")}
        return cls(
            Devices(**devices | processes),
            Source(**source | {"process": Process(**source["process"])}),
            Controls(**record["controls"]),
            Lasting(**record["lasting"]),
            Meters(**record["meters"]),
            record["independent"],
        )

    def validate(self, feeder: Feeder, channels: int) -> None:
        """Checks the sizes of a prior that came from a file."""
        devices, rank = len(feeder.devices), self.devices.factors.shape[1]
        shapes = [
            (self.devices.mean, (devices,)),
            (self.devices.by_clock, (CLOCK_FEATURES * bool(len(self.devices.by_clock)), devices)),
            (self.devices.factors, (devices, rank)),
            (self.devices.own, (devices, 3)),
            (self.source.mean, (SOURCE_VARIABLES,)),
            (self.source.variance, (SOURCE_VARIABLES, 2)),
            (self.lasting.voltage, (len(feeder.nodes),)),
            (self.lasting.angle, (len(feeder.nodes),)),
            (self.lasting.power, (devices, 2)),
            (self.lasting.skew, (min(self.lasting.skew.size, len(feeder.nodes)),)),
            (self.lasting.current, (min(self.lasting.current.size, len(feeder.gauges.element)),)),
        ]
        for part, size in (
            (self.devices.own_process, devices),
            (self.devices.factor_process, rank),
            (self.source.process, 1),
            (self.controls, len(feeder.controls)),
            (self.meters, channels),
        ):
            shapes += [(each, (size,)) for each in vars(part).values() if isinstance(each, np.ndarray)]
        if any(array.shape != shape for array, shape in shapes):
            raise ValueError("the prior does not fit its feeder")

    def extended_to(self, feeder: Feeder) -> "Prior":
        """For the same feeder with further controls, and the dead nodes that those bring."""
        known, nodes = len(self.controls.usual), len(feeder.nodes) - len(self.lasting.voltage)
        if known == len(feeder.controls):
            return self
        more = nominal_controls(feeder, live=False)
        controls = Controls(
            *(
                np.append(old, new[known:])
                for old, new in zip(*map(_arrays, (self.controls, more)), strict=True)
            )
        )
        voltage, angle = (np.pad(each, (0, nodes)) for each in (self.lasting.voltage, self.lasting.angle))
        return replace(self, controls=controls, lasting=replace(self.lasting, voltage=voltage, angle=angle))


def _arrays(controls: Controls) -> list[np.ndarray]:
    return list(vars(controls).values())


def zone_name(time: pd.DatetimeIndex) -> str:
    """A zone without a name is kept as its offset at the first stamp."""
    if time.tz is None:
        return ""
    if isinstance(time.tz, zoneinfo.ZoneInfo) and time.tz.key:
        return time.tz.key
    offset = time[0].strftime("%z")
    return "UTC" if offset == "+0000" else offset


def zone_named(name: str) -> datetime.tzinfo | None:
    return datetime.datetime.strptime(name, "%z").tzinfo if name[0] in "+-" else zoneinfo.ZoneInfo(name)


def clock_features(time: pd.DatetimeIndex) -> np.ndarray:
    """Four harmonics of the day, and the weekend with its own first harmonic. Each has a mean of zero."""
    days = time.tz_localize(None).as_unit("s").asi8 / 86_400
    waves = np.exp(2j * np.pi * (days % 1)[:, None] * np.arange(1, 5)).view(np.float64)
    weekend = (((days + 3) % 7 >= 5) - 2 / 7)[:, None]
    return np.hstack([waves, weekend, weekend * waves[:, :2]])


def combined(weights: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Real (steps, k) times complex (k, devices). Not by BLAS, whose threads would spin on the solver's cores."""
    if not len(terms):  # einsum would multiply by memory that was never written
        return np.zeros((len(weights), terms.shape[1]), complex)
    return np.einsum("tk,kd->td", weights, np.ascontiguousarray(terms).view(np.float64)).view(np.complex128)


def nominal_size(feeder: Feeder) -> np.ndarray:
    """Each device's kVA: its nameplate or nominal power, with room for one that the script sets to nothing."""
    size = np.fmax(np.abs(feeder.nominal_power), feeder.device_kva * (feeder.device_kind != "generator"))
    size = np.where(size > assumed.PLACEHOLDER_KVA, size, feeder.device_kva)
    given = size > assumed.PLACEHOLDER_KVA
    return np.where(given, size, 0.1 * np.median(size[given]) if given.any() else 1.0)


def supply_limit(feeder: Feeder) -> np.ndarray:
    """The kVA that each device's service transformer can carry, or else the feeder."""
    size = nominal_size(feeder)
    return np.maximum(size, np.nan_to_num(feeder.service_points.transformer_kva, nan=size.sum()))


def covariance_of(factors: np.ndarray) -> np.ndarray:
    """(devices, 3), from (devices, rank) complex loadings on independent standard normals."""
    return np.stack([factors.real**2, factors.real * factors.imag, factors.imag**2], axis=-1).sum(axis=1)


def rotated(covariance: np.ndarray, by: np.ndarray | complex) -> np.ndarray:
    """The covariance (..., 3) of a complex quantity, once it is multiplied by `by`."""
    rr, ri, ii = np.moveaxis(covariance, -1, 0)
    size = (rr + ii) * np.abs(by) ** 2
    shape = (rr - ii + 2j * ri) * np.square(by)
    return np.stack([size + shape.real, shape.imag, size - shape.real], axis=-1) / 2


def along_power_factor(covariance: np.ndarray, feeder: Feeder) -> np.ndarray:
    """From shares of each device's size, along its nominal power and across it, to P and Q."""
    return rotated(covariance, nominal_size(feeder) * np.exp(1j * np.angle(feeder.nominal_power)))


def kinds_of(feeder: Feeder) -> np.ndarray:
    """Masks (kinds, devices) of the devices that rise and fall together."""
    return np.unique(feeder.device_kind)[:, None] == feeder.device_kind


def nominal_devices(feeder: Feeder) -> Devices:
    """Nominal power, with one shared scale for each kind of device."""
    nominal, kinds = feeder.nominal_power, kinds_of(feeder)
    return Devices(
        mean=nominal,
        factors=(assumed.SHARED_SPREAD * nominal * kinds).T,
        own=along_power_factor(np.square([assumed.OWN_SPREAD, 0, assumed.POWER_FACTOR_SPREAD]), feeder),
        own_process=Process.assumed(len(nominal), assumed.WHITE_SHARE),
        factor_process=Process.assumed(len(kinds), 0),
        by_clock=np.zeros((0, len(nominal)), complex),
    )


def nominal_source(has_voltages: bool, has_angles: bool, angle_offset: float) -> Source:
    """What no meter sees stays at the script's value."""
    spread = np.full((SOURCE_VARIABLES, 2), assumed.UNBALANCE_SPREAD)
    spread[0] = assumed.SOURCE_SPREAD, assumed.ANGLE_SPREAD
    variance = (spread * [has_voltages, has_angles]) ** 2
    return Source(np.zeros(SOURCE_VARIABLES, complex), variance, Process.assumed(1, 0), angle_offset)


def nominal_controls(feeder: Feeder, live: bool) -> Controls:
    """`live=False` says that a control stays where the script has it, until it reports otherwise."""
    table = feeder.control_table
    regulated = (table.moved_by == "regcontrol") & live
    switched = (table.moved_by == "capcontrol") & live
    spread = assumed.TAP_SPREAD * regulated + assumed.OTHER_STATUS_PROBABILITY["capcontrol"] * switched
    change_hours = np.where(switched, assumed.CHANGE_HOURS[2], assumed.CHANGE_HOURS[1])
    return Controls(feeder.state, spread, change_hours, regulated)
