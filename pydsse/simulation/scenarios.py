"""What each device and the source do at each step."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pydsse.errors import InputError, PydsseWarning, some_of
from pydsse.grid.feeder import Feeder
from pydsse.opendss import builtin
from pydsse.simulation.synthetic import HOUR, START, Customers, Sun
from pydsse.tables.cells import Source
from pydsse.tables.layout import Layout
from pydsse.tables.plausibility import check_plausible
from pydsse.tables.reader import read_readings

# The two papers' sizes.
SERIES_STEPS = 3580
UNIFORM_STEPS = 10_000
SYNTHETIC = "synthetic"  # in place of a profiles table


@dataclass(frozen=True)
class Scenario:
    origin: str
    time: pd.DatetimeIndex
    hours: float  # a step
    power: Callable[[slice], np.ndarray]  # (steps, devices) kVA; call it for consecutive slices of `time`


def uniform(feeder: Feeder, steps: int | None, random: np.random.Generator) -> Scenario:
    """Each load's P and Q are scaled independently in [0.8, 1.2]."""
    nominal = feeder.nominal_power.view(np.float64)
    half_range = 0.2 * nominal * feeder.loads.repeat(2)

    def power(part: slice) -> np.ndarray:
        draws = random.random((part.stop - part.start, len(nominal)))
        draws *= 2 * half_range
        draws += nominal - half_range
        return draws.view(np.complex128)

    return Scenario("uniform draws", _calendar(0, steps or UNIFORM_STEPS, 0.25), 0.25, power)


def series(
    feeder: Feeder,
    steps: int | None,
    start: int,
    profiles: Source | None,
    layout: Layout | None,
    pv: float,
    random: np.random.Generator,
    hours: float | None = None,
) -> Scenario:
    """From a profiles table, else the model's own shapes, else made up. `pv` adds rooftop PV behind the loads.

    `hours` is a step of made-up profiles. Raises InputError if the others have another.
    """
    if isinstance(profiles, str) and profiles == SYNTHETIC:
        given, follows = _flat(feeder, steps, start, hours or 0.25)
    elif profiles is not None:
        given, follows = _from_table(feeder, steps, start, profiles, layout)
    else:
        given, follows = _from_shapes(feeder, steps, start, hours or 0.25)
    if hours and not np.isclose(hours, given.hours):
        raise InputError(
            f"the steps of {given.origin} are {60 * given.hours:g} minutes; --step is for --profiles {SYNTHETIC}"
        )
    is_pv = feeder.device_kind == "pvsystem"
    # Beside shaped loads, OpenDSS keeps the others constant.
    made_up = feeder.loads & ~follows[feeder.loads].any()
    for_loads, for_sun = random.spawn(2)
    customers = Customers(feeder, given.hours, for_loads)
    sun = Sun(feeder, given.hours, for_sun)
    has_roof = feeder.loads
    if feeder.loads.sum() > 3:
        has_roof = has_roof & (np.random.default_rng(0).permutation(len(is_pv)) % 2 == 0)
    roofs = has_roof * np.maximum(feeder.nominal_power.real, 0)
    roofs *= pv * feeder.nominal_power.real[feeder.loads].sum() / (roofs.sum() or 1)

    def power(part: slice) -> np.ndarray:
        set_points = given.power(part)
        times = given.time[part].tz_localize(None).to_numpy()
        if made_up.any():
            p, q = customers(times)
            np.multiply(set_points.real, p, out=set_points.real, where=made_up)
            np.multiply(set_points.imag, q, out=set_points.imag, where=made_up)
        if pv or (is_pv & ~follows).any():
            irradiance = sun(times)
            np.multiply(set_points, irradiance, out=set_points, where=is_pv & ~follows)
            set_points.real -= roofs * irradiance
        return set_points

    return Scenario(given.origin, given.time, given.hours, power)


def with_generation(plan: Scenario, feeder: Feeder, kw: np.ndarray, random: np.random.Generator) -> Scenario:
    """With PV of this size behind each device's meter."""
    sun = Sun(feeder, plan.hours, random)

    def power(part: slice) -> np.ndarray:
        return plan.power(part) - kw * sun(plan.time[part].tz_localize(None).to_numpy())

    return replace(plan, power=power) if kw.any() else plan


def _calendar(start: int, steps: int, hours: float) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(
        START + np.arange(start, start + steps) * (HOUR * round(hours * 3.6e6) // 3_600_000)
    )


def _flat(feeder: Feeder, steps: int | None, start: int, hours: float) -> tuple[Scenario, np.ndarray]:
    """The nominal powers, for made-up profiles to scale."""
    time = _calendar(start, steps or SERIES_STEPS, hours)

    def power(part: slice) -> np.ndarray:
        return np.tile(feeder.nominal_power, (len(time[part]), 1)).copy()

    return Scenario("synthetic profiles", time, hours, power), np.zeros(len(feeder.devices), bool)


def _from_shapes(feeder: Feeder, steps: int | None, start: int, hours: float) -> tuple[Scenario, np.ndarray]:
    from pydsse.opendss.shapes import read_shapes

    shapes = None if feeder.script in builtin.NAMES else read_shapes(feeder)
    if shapes is None:
        return _flat(feeder, steps, start, hours)
    steps = steps or min(SERIES_STEPS, shapes.steps)
    if steps > shapes.steps:
        warnings.warn(
            f"the feeder's shapes repeat after {shapes.steps:,} steps, so the test split repeats the training data",
            PydsseWarning,
            stacklevel=2,
        )
    time = _calendar(start, steps, shapes.hours)
    own = Scenario(
        "the feeder's own shapes",
        time,
        shapes.hours,
        lambda part: shapes.power(np.arange(part.start, part.stop) + start),
    )
    return own, shapes.curve >= 0


def _from_table(
    feeder: Feeder, steps: int | None, start: int, source: Source, layout: Layout | None
) -> tuple[Scenario, np.ndarray]:
    table = read_readings(source, feeder, layout=layout)
    channels = table.sensors.channels
    available = len(table) - start
    if (not_of_devices := channels.place != "device").any():
        raise InputError(
            f"profiles give p: and q: of devices, such as p:{feeder.devices[0]}, not {some_of(channels[not_of_devices].names)}"
        )
    if len(set(channels.keys)) < len(channels):
        raise InputError("the profiles give both the power and the energy of one device")
    check_plausible(table, layout, "Convert the profiles")
    if available < (steps or 1):
        raise InputError(
            f"the profiles have {len(table):,} rows, too few for {steps or 1:,} steps from step {start:,}"
        )
    hours = float(np.median(np.diff(table.time.asi8))) / 3.6e9 if len(table) > 1 else 0.25
    table = table[start : start + (steps or min(SERIES_STEPS, available))]
    if (blank := np.argwhere(np.isnan(table.values))).size:
        raise InputError(
            f"the profile {channels.names[blank[0, 1]]} has no value at {table.time[blank[0, 0]]}; fill its gaps"
        )
    p, q = (np.flatnonzero(channels.of(part)) for part in "pq")
    follows = np.isin(np.arange(len(feeder.devices)), channels.index)
    if (left := feeder.loads & ~follows).any() and follows[feeder.loads].any():
        warnings.warn(
            f"{some_of(np.array(feeder.devices)[left])}: not in the profiles, so kept at nominal power",
            PydsseWarning,
            stacklevel=2,
        )
    nominal = feeder.nominal_power[channels.index[p]]
    peak = np.abs(table.values[:, p]).sum(axis=1).max()
    rated = np.abs(feeder.nominal_power).sum()
    if peak > 10 * rated:
        warnings.warn(
            f"the profiles reach {peak:,.0f} kW on a feeder of {rated:,.0f} kVA; check that their unit is kW",
            PydsseWarning,
            stacklevel=2,
        )
    kvar_per_kw = np.divide(nominal.imag, nominal.real, out=np.zeros(len(p)), where=nominal.real != 0)

    def power(part: slice) -> np.ndarray:
        values = table.values[part]
        set_points = np.tile(feeder.nominal_power, (len(values), 1)).copy()
        set_points[:, channels.index[p]] = values[:, p] * (1 + 1j * kvar_per_kw)
        set_points.imag[:, channels.index[q]] = values[:, q]
        return set_points

    return Scenario("a profiles table", table.time, hours, power), follows
