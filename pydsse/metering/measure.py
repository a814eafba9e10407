"""The measurement function: what each channel reads, without noise, in a known state."""

from dataclasses import dataclass, fields

import numpy as np

from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import Channels
from pydsse.metering.quantities import QUANTITY
from pydsse.physics.native import Product


@dataclass(frozen=True)
class Snapshots:
    """States of a feeder, one a row."""

    voltages: np.ndarray  # (steps, nodes)
    currents: np.ndarray  # (steps, ports), injected into the network
    power: np.ndarray  # (steps, devices), kVA set points
    drawn: np.ndarray  # (steps, devices), kVA
    state: np.ndarray  # (steps, controls)
    source: np.ndarray  # (steps,), as a multiple of the script's source voltage

    def __len__(self) -> int:
        return len(self.voltages)

    def __getitem__(self, steps: slice | np.ndarray) -> "Snapshots":
        return Snapshots(*(getattr(self, field.name)[steps] for field in fields(self)))

    def injections(self, feeder: Feeder) -> np.ndarray:
        """The I of Y·V = I, as (steps, nodes)."""
        injected = np.zeros(self.voltages.shape, np.complex128)
        injected[:, feeder.ports] = self.currents
        return injected


def measure(channels: Channels, snapshots: Snapshots) -> np.ndarray:
    """(steps, channels), stored column by column."""
    feeder, voltages = channels.feeder, snapshots.voltages
    values = np.zeros((len(channels), len(snapshots))).T
    port = np.full(len(feeder.nodes), -1)
    port[feeder.ports] = np.arange(len(feeder.ports))
    if np.isin(channels.place, ("terminal", "element")).any():
        flows = Product(feeder.terminals.current, feeder.state)(voltages, snapshots.state)
    if (channels.of("p", "q") & (channels.place == "node")).any():
        at_ports = voltages.take(feeder.ports, axis=1) * snapshots.currents.conj() / -1000

    def kva_into(rows: np.ndarray) -> np.ndarray:
        return voltages[:, feeder.terminals.node[rows]] * flows[:, rows].conj() / 1000

    for quantity, place in sorted(set(zip(channels.quantity, channels.place, strict=True))):
        columns = np.flatnonzero((channels.quantity == quantity) & (channels.place == place))
        index, is_power = channels.index[columns], quantity in ("p", "q")
        if place == "control":
            phasor = snapshots.state[:, index]
        elif place == "device":
            phasor = snapshots.drawn[:, index]
        elif place == "terminal":
            phasor = kva_into(index) if is_power else flows[:, index]
        elif place == "element":
            phasor = np.column_stack(
                [kva_into(channels.terminal_rows(k)).sum(axis=1) for k in columns.tolist()]
            )
        elif is_power:
            columns, index = columns[port[index] >= 0], index[port[index] >= 0]
            phasor = at_ports[:, port[index]]
        else:
            phasor = voltages[:, index] - (voltages[:, channels.other[columns]] if place == "pair" else 0)
        values[:, columns] = QUANTITY[quantity].read(phasor)
    return values


def base_case(feeder: Feeder) -> Snapshots:
    """The feeder's own solution, as one step."""
    return Snapshots(
        voltages=feeder.voltages[None],
        currents=(feeder.admittance @ feeder.voltages)[None, feeder.ports],
        power=feeder.nominal_power[None],
        drawn=feeder.drawn_power[None],
        state=feeder.state[None],
        source=np.ones(1),
    )


def wrapped(degrees: np.ndarray) -> np.ndarray:
    return (degrees + 180) % 360 - 180
