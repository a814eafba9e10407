"""The load, generator and PV shapes that a model carries, as set points by step."""

import warnings
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np

from pydsse.errors import PydsseWarning, some_of
from pydsse.grid.devices import Device
from pydsse.grid.feeder import Feeder
from pydsse.opendss.circuit import reopen_engine, run_script
from pydsse.opendss.devices import read_devices
from pydsse.opendss.engine import Engine, empty_engine


@dataclass(frozen=True)
class Curve:
    values: np.ndarray
    hours: float  # between values
    holds: bool = False  # each value lasts until the next, as with interpolation=edge

    def steps(self, hours: float) -> int:
        return max(1, round(len(self.values) * self.hours / hours))

    def at(self, steps: np.ndarray, hours: float) -> np.ndarray:
        """As in OpenDSS, step k ends at (k + 1) · hours and takes the nearest point, and the curve repeats."""
        points = (steps + 1) * hours / self.hours
        point = np.floor(points.round(9)) if self.holds else np.round(points)
        return self.values[(point.astype(int) - 1) % len(self.values)]


@dataclass(frozen=True)
class Shapes:
    """Device k has the set point  scale[k].real · curve.real + j scale[k].imag · curve.imag."""

    hours: float  # a step
    curves: list[Curve]
    curve: np.ndarray  # by device; −1 where it has none
    scale: np.ndarray

    @property
    def steps(self) -> int:
        return max(curve.steps(self.hours) for curve in self.curves)

    def power(self, steps: np.ndarray) -> np.ndarray:
        """(steps, devices) kVA. A device without a shape keeps its nominal power."""
        table = np.stack(
            [*(curve.at(steps, self.hours) for curve in self.curves), np.full(len(steps), 1 + 1j)], axis=1
        )
        power = table.take(self.curve, axis=1)
        power.real *= self.scale.real
        power.imag *= self.scale.imag
        return power


def read_shapes(feeder: Feeder) -> Shapes | None:
    """None if nothing varies. Duty cycles, which are short and fine, count only where there is nothing else."""
    with reopen_engine(feeder) as engine:
        _warn_of_other_shapes(engine)
        devices = read_devices(engine)
        for kinds in (("yearly", "daily"), ("duty",)):
            names = [_shape_name(engine, device, kinds) for device in devices]
            shapes = _read_named(engine, feeder.script, set(names) - {""})
            if varying := [shape.hours for shape in shapes.values() if shape.varies]:
                break
        else:
            return None
        hours = min(varying)
        curves: list[Curve] = []
        known: dict[tuple[str, bool], int] = {}
        curve, scale = np.full(len(devices), -1), np.array([device.power for device in devices])
        for k, (device, name) in enumerate(zip(devices, names, strict=True)):
            if not name:
                continue
            if device.kind == "pvsystem":
                curve[k], scale[k] = len(curves), 1 + 1j
                curves.append(_pv_curve(engine, device, shapes[name].curve(hours)))
                continue
            if (name, device.fixed_q) not in known:
                known[name, device.fixed_q] = len(curves)
                own = shapes[name].curve(hours)
                curves.append(replace(own, values=own.values.real + 1j) if device.fixed_q else own)
            curve[k] = known[name, device.fixed_q]
            if shapes[name].actual:  # in kW and kvar; without kvar, the device's power factor holds
                sign = 1.0 if device.kind == "load" else -1.0
                ratio = 1.0 if shapes[name].has_q else device.power.imag / (device.power.real or np.inf)
                scale[k] = complex(sign, device.power.imag if device.fixed_q else sign * ratio)
        return Shapes(hours, curves, curve, scale)


def _warn_of_other_shapes(engine: Engine) -> None:
    unfollowed = engine.members("vsource", "isource", "storage", "indmach012")
    if others := [name for _, name in unfollowed if engine.text("yearly") or engine.text("daily")]:
        warnings.warn(f"the shape of {some_of(others)} is not followed", PydsseWarning, stacklevel=2)


def _shape_name(engine: Engine, device: Device, kinds: tuple[str, ...]) -> str:
    engine.activate(device.name)
    if device.kind != "pvsystem" and (
        device.kind not in ("load", "generator") or engine.text("status") == "fixed"
    ):
        return ""
    return next(filter(None, map(engine.text, kinds)), "")


def _read_named(engine: Engine, script: str, names: set[str]) -> dict[str, "_Shape"]:
    """OpenDSS hands out stray memory for the values of a mapped shape, so such a script is read again without mapping."""
    with ExitStack() as stack:
        if any(_shape_text(engine, name, "memorymapping") == "yes" for name in names):
            engine = stack.enter_context(empty_engine(script))
            run_script(engine, script, map_memory=False)
        return {name: _Shape(engine, name) for name in names}


def _shape_text(engine: Engine, name: str, key: str) -> str:
    engine.dss.Basic.SetActiveClass("loadshape")
    engine.dss.ActiveClass.Name(name)
    return engine.text(key)


class _Shape:
    def __init__(self, engine: Engine, name: str) -> None:
        shape = engine.dss.LoadShape
        shape.Name(name)
        p, q = np.array(shape.PMult()), np.array(shape.QMult())
        self.has_q = len(q) == len(p) and (len(q) > 1 or bool(q[0]))
        self.actual = shape.UseActual()
        self.values = p + 1j * (q if self.has_q else p)
        self.times = None if shape.HrInterval() else np.array(shape.TimeArray())
        self.hours = shape.HrInterval() or float(np.median(np.diff(shape.TimeArray(), prepend=0))) or 1.0
        self.varies = bool((self.values != self.values[0]).any())
        self.holds = _shape_text(engine, name, "interpolation") == "edge"

    def curve(self, hours: float) -> Curve:
        """Unevenly spaced points are held or interpolated to steps of `hours`."""
        if self.times is None:
            return Curve(self.values, self.hours, self.holds)
        ends = hours * np.arange(1, max(1, round(self.times[-1] / hours)) + 1)
        if self.holds:
            latest = np.searchsorted(self.times, ends.round(9), side="right") - 1
            return Curve(np.where(latest >= 0, self.values[latest], 0), hours)
        return Curve(np.interp(ends, self.times, self.values), hours)


def _pv_curve(engine: Engine, device: Device, sun: Curve) -> Curve:
    engine.activate(device.name)
    irradiance = engine.number("irradiance")
    degrees = Curve(np.array([engine.number("temperature")]), sun.hours)
    if engine.text("p-tcurve") and (name := engine.text("tyearly") or engine.text("tdaily")):
        engine.dss.Basic.SetActiveClass("tshape")
        engine.dss.ActiveClass.Name(name)
        degrees = Curve(np.array(engine.numbers("temp")), engine.number("interval") or sun.hours)
    hours = min(sun.hours, degrees.hours)
    steps = np.arange(max(sun.steps(hours), degrees.steps(hours)))
    output = pv_output(engine, device.name, irradiance * sun.at(steps, hours).real, degrees.at(steps, hours))
    return Curve(output, hours)


def pv_output(engine: Engine, name: str, irradiance: np.ndarray, degrees: np.ndarray | float) -> np.ndarray:
    """kVA consumed. The engine applies the efficiency, cut-in and limits."""
    cases, case = np.unique(irradiance + 1j * degrees, return_inverse=True)
    output, pv = np.zeros(len(cases), np.complex128), engine.dss.PVsystems
    for k, each in enumerate(cases.tolist()):
        engine.run(f"edit {name} irradiance={each.real!r} temperature={each.imag!r}")
        pv.Name(name.removeprefix("pvsystem."))
        output[k] = -complex(pv.kW(), pv.kvar())
    return output[case]
