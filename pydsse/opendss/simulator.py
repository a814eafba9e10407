"""Steps OpenDSS through snapshots: to move the controls, and for devices that only it models."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from pydsse.errors import FeederError
from pydsse.grid.devices import Device
from pydsse.grid.feeder import Feeder
from pydsse.grid.matrices import GROUND
from pydsse.opendss.circuit import reopen_engine
from pydsse.opendss.controls import SWITCHGEAR, read_state
from pydsse.opendss.devices import MEASURED_KINDS, read_device, read_devices, read_drawn_power
from pydsse.opendss.engine import OWN_PREFIX, Engine
from pydsse.opendss.shapes import pv_output

_FLAT = f"{OWN_PREFIX}flat"
_UNLIMITED_PV = (
    f"irradiance=1 effcurve={_FLAT} p-tcurve={_FLAT} kva=1e9 kvarmax=1e9 kvarmaxabs=1e9 "
    "%pmpp=100 %cutin=0 %cutout=0 %pminnovars=0 %pminkvarmax=0"
)


class Simulator:
    """The controls keep their positions from one snapshot to the next, as on a real feeder."""

    def __init__(self, engine: Engine, feeder: Feeder, live: bool) -> None:
        self._engine = engine
        self._feeder = feeder
        self._injectors = [name for _, name in engine.members(*engine.kinds("TPCClass"))]
        self._source_pu = {name: engine.number("pu") for _, name in engine.members("vsource")}
        self._source = 1.0
        self._moving: list[int] = []
        self.device_controls: list[str] = []  # inverter and dispatch controls, which change set points
        if live and not engine.controls_are_off():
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
        engine, feeder = self._engine, self._feeder
        moves = {relay.name: relay.control for relay in feeder.relays}
        for kind, name in engine.members(*engine.kinds("TControlClass")):
            if kind in SWITCHGEAR:  # a simulated overload must not black out the series
                engine.set_enabled(name, False)
            elif name not in moves:
                self.device_controls.append(name)
            elif moves[name] >= 0:
                self._moving.append(moves[name])
            else:
                raise FeederError(
                    f"the state that {name} controls is not a single tap or status; use frozen controls"
                )

    @property
    def has_moving_controls(self) -> bool:
        return bool(self._moving or self.device_controls)

    def _setter(self, device: Device) -> Callable[[complex], None]:
        engine, kind = self._engine, device.kind
        if kind in MEASURED_KINDS:  # it keeps the script's settings
            return lambda power: None
        if kind in ("load", "generator"):
            interface, sign = (engine.dss.Loads, 1) if kind == "load" else (engine.dss.Generators, -1)
            interface.Name(device.name.removeprefix(f"{kind}."))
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
        power, feeder = np.array(self._last_power), self._feeder
        moved = ~feeder.loads if self.device_controls else np.isin(feeder.device_kind, MEASURED_KINDS)
        for k in np.flatnonzero(moved):
            self._engine.activate(feeder.devices[k])
            power[k] = read_device(self._engine, feeder.device_kind[k], feeder.devices[k]).power
        return power

    def state(self) -> np.ndarray:
        feeder, state = self._feeder, self._feeder.state.copy()
        for k in self._moving:
            control = feeder.controlled[k]
            kind, name = feeder.elements.kind.item(control.element), feeder.elements.names[control.element]
            state[k] = read_state(self._engine, kind, name, control.winding)
        return state

    def results(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The voltages, the currents injected at the ports, and the power that each device draws."""
        engine, feeder = self._engine, self._feeder
        solved = engine.voltages()
        node = np.array([*map(feeder.node_index.get, engine.nodes()), GROUND])  # an edit can renumber them
        voltages, injected = np.zeros((2, len(feeder.nodes) + 1), np.complex128)
        voltages[node[:-1]] = solved
        for name in self._injectors:
            engine.activate(name)
            np.subtract.at(injected, node[engine.conductors()], engine.currents())
        drawn, _ = read_drawn_power(engine, feeder.devices, solved)
        return voltages[:-1], injected[feeder.ports], drawn


@contextmanager
def open_simulator(feeder: Feeder, live: bool) -> Iterator[Simulator]:
    with reopen_engine(feeder) as engine:
        yield Simulator(engine, feeder, live)
