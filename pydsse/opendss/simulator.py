"""Steps OpenDSS through snapshots: to move the controls, and for devices that only it models."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from pydsse.errors import FeederError
from pydsse.grid.feeder import Feeder
from pydsse.opendss.circuit import reopen_engine
from pydsse.opendss.controls import controlled_element, find_controls
from pydsse.opendss.devices import Device, read_device, read_devices
from pydsse.opendss.engine import OWN_PREFIX, Engine
from pydsse.opendss.reader import read_drawn_power
from pydsse.opendss.shapes import pv_output

# A simulated overload must not black out the series.
_PROTECTION = ("fuse", "relay", "recloser", "swtcontrol")
_FLAT = f"{OWN_PREFIX}flat"
_UNLIMITED_PV = (
    f"irradiance=1 effcurve={_FLAT} p-tcurve={_FLAT} kva=1e9 kvarmax=1e9 kvarmaxabs=1e9 "
    "%pmpp=100 %cutin=0 %cutout=0 %pminnovars=0 %pminkvarmax=0"
)


class Simulator:
    """The controls keep their positions from one snapshot to the next, as on a real feeder."""

    def __init__(self, engine: Engine, feeder: Feeder, live: bool) -> None:
        self._engine, self._feeder = engine, feeder
        self._controls = find_controls(engine)
        self._injectors = list(engine.elements("TPCClass"))
        self._source_pu = {
            name: engine.number("pu") for name in engine.elements("TPCClass") if name.startswith("vsource.")
        }
        self._source, self._order = 1.0, np.argsort(feeder.nodes)
        self._moving: list[int] = []
        self.device_controls: list[str] = []  # inverter and dispatch controls, which change set points
        if live and engine.dss.Solution.ControlMode() != -1:
            self._free_controls()
        else:
            engine.run("set controlmode=off")
        if not (feeder.unmodelled or self.device_controls):
            engine.run("set tolerance=1e-7")  # only the states are wanted
        # From here on, a device's kW and kvar are its set point.
        engine.run("set loadmult=1 genmult=1 year=0")
        engine.run("batchedit generator..* dispmode=default dispvalue=0")
        engine.run(f"new xycurve.{_FLAT} npts=2 xarray=[0 1] yarray=[1 1]")
        devices = read_devices(engine)
        self._last_power = [device.power for device in devices]
        self._setters = [self._setter(device) for device in devices]

    def _free_controls(self) -> None:
        engine, index = self._engine, {control.element: k for k, control in enumerate(self._controls)}
        for name in list(engine.elements("TControlClass")):
            if name.split(".")[0] in _PROTECTION:
                engine.run(f"disable {name}")
            elif element := controlled_element(engine, name):
                if element not in index:
                    raise FeederError(
                        f"the state that {name} controls is not a single tap or status; use frozen controls"
                    )
                self._moving.append(index[element])
            else:
                self.device_controls.append(name)

    @property
    def has_moving_controls(self) -> bool:
        return bool(self._moving or self.device_controls)

    def _setter(self, device: Device) -> Callable[[complex], None]:
        engine, (kind, short) = self._engine, device.name.split(".", 1)
        if kind in ("load", "generator"):
            interface, sign = (engine.dss.Loads, 1) if kind == "load" else (engine.dss.Generators, -1)
            interface.Name(short)
            number = interface.Idx()

            def set_power(power: complex) -> None:
                interface.Idx(number)
                interface.kW(sign * power.real)  # this rescales kvar, so it goes first
                interface.kvar(sign * power.imag)

            return set_power
        if kind == "storage":
            return lambda power: engine.run(f"edit {device.name} kw={-power.real!r} kvar={-power.imag!r}")
        if not self.device_controls:

            def set_output(power: complex) -> None:
                engine.run(f"edit {device.name} {_UNLIMITED_PV} pmpp={-power.real!r} kvar={-power.imag!r}")

            return set_output
        # An inverter control needs the real ratings, so it is the sun that is set.
        engine.activate(device.name)
        sun, nominal_sun = np.linspace(0, 1.5, 301), engine.number("irradiance")
        kilowatts, first = np.unique(
            -pv_output(engine, device.name, sun, engine.number("temperature")).real, return_index=True
        )
        engine.run(f"edit {device.name} irradiance={nominal_sun!r}")
        return lambda power: engine.run(
            f"edit {device.name} irradiance={np.interp(-power.real, kilowatts, sun[first])}"
        )

    def solve(self, power: np.ndarray, source: float = 1.0) -> bool:
        before, self._last_power = self._last_power, power.tolist()
        for setter, last, set_point in zip(self._setters, before, self._last_power, strict=True):
            if set_point != last:
                setter(set_point)
        if source != self._source:
            self._source = source
            for name, per_unit in self._source_pu.items():
                self._engine.run(f"edit {name} pu={float(per_unit * source)!r}")
        return self._engine.solve()

    def set_points(self) -> np.ndarray:
        """The last snapshot's, after the inverter and dispatch controls have moved them."""
        power = np.array(self._last_power)
        for k in np.flatnonzero(~self._feeder.loads) if self.device_controls else ():
            power[k] = read_device(self._engine, self._feeder.devices[k]).power
        return power

    def state(self) -> np.ndarray:
        state = self._feeder.state.copy()
        state[self._moving] = [self._controls[k].read(self._engine) for k in self._moving]
        return state

    def results(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The voltages, the currents injected at the ports, and the power that each device draws."""
        engine, feeder = self._engine, self._feeder
        position = np.empty(len(feeder.nodes), np.int64)  # an edit can renumber the engine's nodes
        position[self._order] = np.argsort(engine.nodes())
        voltages, injected = engine.voltages(), np.zeros(len(position) + 1, np.complex128)
        for name in self._injectors:
            engine.activate(name)
            np.subtract.at(injected, engine.conductors(), engine.currents())
        return (
            voltages[position],
            injected[position[feeder.ports]],
            read_drawn_power(engine, feeder.devices, voltages),
        )


@contextmanager
def open_simulator(feeder: Feeder, live: bool) -> Iterator[Simulator]:
    with reopen_engine(feeder) as engine:
        yield Simulator(engine, feeder, live)
