"""The load, generator and PV shapes that a model carries, as set points by step."""

from dataclasses import dataclass

import numpy as np

from pydsse.grid.devices import Device, read_devices
from pydsse.grid.engine import Engine, open_engine
from pydsse.grid.feeder import Feeder


@dataclass(frozen=True)
class Shapes:
    """Device k has the set point  scale[k].real · curve.real + j scale[k].imag · curve.imag,  and curves repeat."""

    hours: float  # a step
    curves: list[np.ndarray]
    curve: np.ndarray  # by device; −1 where it has none
    scale: np.ndarray

    @property
    def steps(self) -> int:
        return max(map(len, self.curves))

    def power(self, steps: np.ndarray) -> np.ndarray:
        """(steps, devices) kVA. A device without a shape keeps its nominal power."""
        table = np.stack(
            [*(curve[steps % len(curve)] for curve in self.curves), np.full(len(steps), 1 + 1j)], axis=1
        )
        power = table.take(self.curve, axis=1)
        power.real *= self.scale.real
        power.imag *= self.scale.imag
        return power


def read_shapes(feeder: Feeder) -> Shapes | None:
    with open_engine(feeder.script) as engine:
        devices = read_devices(engine)
        names = [_shape_name(engine, device.name) for device in devices]
        if not any(names):
            return None
        shapes = {name: _Shape(engine, name) for name in set(names) - {""}}
        hours = min(shape.hours for shape in shapes.values())
        curves: list[np.ndarray] = []
        known: dict[tuple[str, bool], int] = {}
        curve, scale = np.full(len(devices), -1), np.array([device.power for device in devices])
        for k, (device, name) in enumerate(zip(devices, names, strict=True)):
            if not name:
                continue
            if device.name.startswith("pvsystem."):
                curve[k], scale[k] = len(curves), 1 + 1j
                curves.append(_pv_curve(engine, device, shapes[name].sampled(hours).real, hours))
                continue
            if (name, device.fixed_q) not in known:
                known[name, device.fixed_q] = len(curves)
                sampled = shapes[name].sampled(hours)
                curves.append(sampled.real + 1j if device.fixed_q else sampled)
            curve[k] = known[name, device.fixed_q]
            if shapes[name].actual:  # in kW and kvar; without kvar, the device's power factor holds
                sign = 1.0 if device.name.startswith("load.") else -1.0
                ratio = 1.0 if shapes[name].has_q else device.power.imag / (device.power.real or np.inf)
                scale[k] = complex(sign, device.power.imag if device.fixed_q else sign * ratio)
        return Shapes(hours, curves, curve, scale)


def _shape_name(engine: Engine, device: str) -> str:
    engine.activate(device)
    if device.startswith("storage.") or (
        not device.startswith("pvsystem.") and engine.text("status") == "fixed"
    ):
        return ""
    return engine.text("yearly") or engine.text("daily") or engine.text("duty")


class _Shape:
    def __init__(self, engine: Engine, name: str) -> None:
        shape = engine.dss.LoadShape
        shape.Name(name)
        p, q = np.array(shape.PMult()), np.array(shape.QMult())
        self.has_q, self.actual = len(q) == len(p) and (len(q) > 1 or bool(q[0])), shape.UseActual()
        self.values = p + 1j * (q if self.has_q else p)
        self.times = None if shape.HrInterval() else np.array(shape.TimeArray())
        self.hours = shape.HrInterval() or float(np.median(np.diff(shape.TimeArray(), prepend=0))) or 1.0

    def sampled(self, hours: float) -> np.ndarray:
        if self.times is None:
            return _resampled(self.values, self.hours, hours)
        return np.interp(
            hours * np.arange(1, max(1, round(self.times[-1] / hours)) + 1), self.times, self.values
        )


def _resampled(values: np.ndarray, interval: float, hours: float) -> np.ndarray:
    """As in OpenDSS, step k ends at (k + 1) · hours and takes the nearest point."""
    ends = hours * np.arange(1, max(1, round(len(values) * interval / hours)) + 1)
    return values[(np.round(ends / interval).astype(int) - 1) % len(values)]


def _pv_curve(engine: Engine, device: Device, sun: np.ndarray, hours: float) -> np.ndarray:
    engine.activate(device.name)
    irradiance, degrees = engine.number("irradiance") * sun, np.full(len(sun), engine.number("temperature"))
    if engine.text("p-tcurve") and (name := engine.text("tyearly") or engine.text("tdaily")):
        engine.dss.Basic.SetActiveClass("tshape")
        engine.dss.ActiveClass.Name(name)
        degrees = np.resize(
            _resampled(np.array(engine.numbers("temp")), engine.number("interval") or hours, hours), len(sun)
        )
    return pv_output(engine, device.name, irradiance, degrees)


def pv_output(engine: Engine, name: str, irradiance: np.ndarray, degrees: np.ndarray | float) -> np.ndarray:
    """kVA consumed. The engine applies the efficiency, cut-in and limits."""
    cases, case = np.unique(irradiance + 1j * degrees, return_inverse=True)
    output, pv = np.zeros(len(cases), np.complex128), engine.dss.PVsystems
    for k, each in enumerate(cases.tolist()):
        engine.run(f"edit {name} irradiance={each.real!r} temperature={each.imag!r}")
        pv.Name(name.split(".", 1)[1])
        output[k] = -complex(pv.kW(), pv.kvar())
    return output[case]
