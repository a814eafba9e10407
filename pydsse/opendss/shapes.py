"""The load, generator and PV shapes that a model carries, as set points by step."""

import warnings
from dataclasses import dataclass

import numpy as np

from pydsse.errors import PydsseWarning, some_of
from pydsse.grid.feeder import Feeder
from pydsse.opendss.circuit import reopen_engine
from pydsse.opendss.devices import Device, read_devices
from pydsse.opendss.engine import Engine


@dataclass(frozen=True)
class Curve:
    values: np.ndarray
    hours: float  # between values

    def steps(self, hours: float) -> int:
        return max(1, round(len(self.values) * self.hours / hours))

    def at(self, steps: np.ndarray, hours: float) -> np.ndarray:
        """As in OpenDSS, step k ends at (k + 1) · hours and takes the nearest point, and the curve repeats."""
        return self.values[(np.round((steps + 1) * hours / self.hours).astype(int) - 1) % len(self.values)]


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
            names = [_shape_name(engine, device.name, kinds) for device in devices]
            shapes = {name: _Shape(engine, name) for name in set(names) - {""}}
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
            if device.name.startswith("pvsystem."):
                curve[k], scale[k] = len(curves), 1 + 1j
                curves.append(_pv_curve(engine, device, shapes[name].curve(hours)))
                continue
            if (name, device.fixed_q) not in known:
                known[name, device.fixed_q] = len(curves)
                own = shapes[name].curve(hours)
                curves.append(Curve(own.values.real + 1j, own.hours) if device.fixed_q else own)
            curve[k] = known[name, device.fixed_q]
            if shapes[name].actual:  # in kW and kvar; without kvar, the device's power factor holds
                sign = 1.0 if device.name.startswith("load.") else -1.0
                ratio = 1.0 if shapes[name].has_q else device.power.imag / (device.power.real or np.inf)
                scale[k] = complex(sign, device.power.imag if device.fixed_q else sign * ratio)
        return Shapes(hours, curves, curve, scale)


def _warn_of_other_shapes(engine: Engine) -> None:
    if others := [
        name
        for name in engine.elements("TPCClass")
        if name.startswith(("vsource.", "isource.", "storage."))
        and (engine.text("yearly") or engine.text("daily"))
    ]:
        warnings.warn(f"the shape of {some_of(others)} is not followed", PydsseWarning, stacklevel=2)


def _shape_name(engine: Engine, device: str, kinds: tuple[str, ...]) -> str:
    engine.activate(device)
    if device.startswith("storage.") or (
        not device.startswith("pvsystem.") and engine.text("status") == "fixed"
    ):
        return ""
    return next(filter(None, map(engine.text, kinds)), "")


class _Shape:
    def __init__(self, engine: Engine, name: str) -> None:
        shape = engine.dss.LoadShape
        shape.Name(name)
        p, q = np.array(shape.PMult()), np.array(shape.QMult())
        self.has_q, self.actual = len(q) == len(p) and (len(q) > 1 or bool(q[0])), shape.UseActual()
        self.values = p + 1j * (q if self.has_q else p)
        self.times = None if shape.HrInterval() else np.array(shape.TimeArray())
        self.hours = shape.HrInterval() or float(np.median(np.diff(shape.TimeArray(), prepend=0))) or 1.0
        self.varies = bool((self.values != self.values[0]).any())

    def curve(self, hours: float) -> Curve:
        """Unevenly spaced points are interpolated to steps of `hours`."""
        if self.times is None:
            return Curve(self.values, self.hours)
        ends = hours * np.arange(1, max(1, round(self.times[-1] / hours)) + 1)
        return Curve(np.interp(ends, self.times, self.values), hours)


def _pv_curve(engine: Engine, device: Device, sun: Curve) -> Curve:
    engine.activate(device.name)
    irradiance, degrees = (
        engine.number("irradiance"),
        Curve(np.array([engine.number("temperature")]), sun.hours),
    )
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
        pv.Name(name.split(".", 1)[1])
        output[k] = -complex(pv.kW(), pv.kvar())
    return output[case]
