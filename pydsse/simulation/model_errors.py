"""The ways in which a real feeder differs from its script, drawn at random."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
import pandas as pd

from pydsse.errors import InputError, PydsseWarning, nearest
from pydsse.grid.feeder import Feeder
from pydsse.grid.topology import LOW_VOLTAGE_KV
from pydsse.metering.channels import Channels
from pydsse.opendss import edits
from pydsse.simulation.miswiring import Connection, Wiring

Wanted: TypeAlias = str | Sequence[str] | Mapping[str, float] | None
_Item = TypeVar("_Item")

# By kind: the share of its places that have the error, and what those places are.
KINDS = {
    "phase": (0.08, "one-phase taps or loads"),
    "transformer": (0.03, "services with a like transformer to move to"),
    "impedance": (1.0, "lines or service transformers"),
    "capacitor": (0.2, "capacitor banks in service"),
    "generation": (0.1, "loads in a time series"),
    "under-recording": (0.01, "loads with a power meter"),
}
# Standard deviations of the logarithm of an impedance.
PRIMARY_SPREAD = 0.1
SERVICE_SPREAD = 0.3
TRANSFORMER_SPREAD = 0.15
PV_SIZES = (0.4, 1.2)  # times the load's nominal kW
RECORDED = (0.3, 0.7)  # the share of its power that such a meter records


class Error(NamedTuple):
    kind: str
    element: str
    model: object
    real: object
    loads: str = ""  # that are on another phase or transformer, between spaces


@dataclass
class Differences:
    pv_kw: np.ndarray  # by device
    recorded: np.ndarray  # by device
    commands: list[str] = field(default_factory=list)  # that make the script the real feeder
    errors: list[Error] = field(default_factory=list)

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self.errors, columns=Error._fields)


def shares_of(wanted: Wanted) -> dict[str, float]:
    """From "phase,generation=0.3", a list of such words, or a mapping. It may hold "all"."""
    if not isinstance(wanted, Mapping):
        words = wanted.split(",") if isinstance(wanted, str) else wanted or ()
        return _checked({word.partition("=")[0].strip().lower(): word.partition("=")[2] for word in words})
    return _checked(wanted)


def _checked(given: Mapping[str, str | float]) -> dict[str, float]:
    shares = {}
    for kind, text in given.items():
        if kind not in (*KINDS, "all", "none", ""):
            raise InputError(
                f"the errors are all or some of {', '.join(KINDS)}, not {kind!r}{nearest(kind, KINDS)}"
            )
        if kind in KINDS:
            share = (
                KINDS[kind][0] if text == "" else pd.to_numeric(str(text).removesuffix("%"), errors="coerce")
            )
            shares[kind] = float(share) / (100 if str(text).endswith("%") else 1)
            if not 0 <= shares[kind] <= 1:
                raise InputError(f"an error's share is between 0 and 1, as in {kind}=0.1, not {text!r}")
    return shares | ({"all": 1.0} if "all" in given else {})


def draw_errors(
    feeder: Feeder,
    shares: Mapping[str, float],
    channels: Channels,
    is_series: bool,
    random: np.random.Generator,
) -> Differences:
    """Each kind has its own random numbers. Raises InputError for one that is named and has no place in the feeder."""
    drawing = _Drawing(feeder, channels, is_series)
    without = []
    for (kind, (usual, places)), own in zip(KINDS.items(), random.spawn(len(KINDS)), strict=True):
        if not (share := shares.get(kind, usual * ("all" in shares))):
            continue
        before = len(drawing.found.errors)
        getattr(drawing, kind.replace("-", "_"))(share, own)
        if len(drawing.found.errors) > before:
            continue
        if kind in shares:
            raise InputError(f"{feeder.name} has no {places}, so it can have no {kind} errors")
        without.append(f"no {kind} errors, for want of {places}")
    if without:
        warnings.warn(f"{feeder.name} gets {'; '.join(without)}", PydsseWarning, stacklevel=3)
    return drawing.found


def _some(items: Sequence[_Item], share: float, random: np.random.Generator) -> list[_Item]:
    """At least one."""
    chosen = random.permutation(len(items))[: max(1, round(share * len(items)))]
    return [items[k] for k in np.sort(chosen)]


class _Drawing:
    """A method for each kind."""

    def __init__(self, feeder: Feeder, channels: Channels, is_series: bool) -> None:
        self._feeder = feeder
        self._channels = channels
        self._is_series = is_series
        self._loads = np.flatnonzero(feeder.loads & feeder.live_devices & (feeder.nominal_power.real > 0))
        self._rephased = np.zeros(len(feeder.devices), bool)
        self.found = Differences(np.zeros(len(feeder.devices)), np.ones(len(feeder.devices)))

    @cached_property
    def _wiring(self) -> Wiring:
        return Wiring(self._feeder)

    def phase(self, share: float, random: np.random.Generator) -> None:
        for tap in _some(self._wiring.taps(), share, random):
            if not self._rephased[tap.loads].any():
                nodes = self._wiring.rotated(tap, int(random.integers(1, 3)))
                moved = tap.nodes != nodes
                model, real = (
                    ".".join(map(str, self._feeder.phase[each[moved]])) for each in (tap.nodes, nodes)
                )
                self._reconnect("phase", tap, nodes, model, real)
                self._rephased[tap.loads] = True

    def transformer(self, share: float, random: np.random.Generator) -> None:
        """Neither the customer nor its new transformer is on another phase, so that each error can be scored alone."""
        feeder, services = self._feeder, self._wiring.services()
        transformers = feeder.service_points.transformer
        rephased = set(transformers[self._rephased].tolist())
        left = max(1, round(share * len(services)))
        for service in (services[k] for k in random.permutation(len(services))):
            if not left or (own := transformers[service.loads[0]]) in rephased:
                continue
            for other, nodes in self._wiring.neighbours(service):
                if other not in rephased:
                    names = feeder.elements.names
                    self._reconnect("transformer", service, nodes, names[own], names[other])
                    left -= 1
                    break

    def impedance(self, share: float, random: np.random.Generator) -> None:
        feeder, elements = self._feeder, self._feeder.elements
        volts = np.append(feeder.base_volts, 0)[elements.node.clip(max=len(feeder.nodes))]
        is_low = np.maximum.reduceat(volts, elements.first_conductor[:-1]) < 1000 * LOW_VOLTAGE_KV
        is_line = (elements.kind == "line") & ~elements.is_switch & (elements.status > 0)
        spread = is_line * np.where(is_low, SERVICE_SPREAD, PRIMARY_SPREAD)
        served = feeder.service_points.transformer
        spread[served[served >= 0]] = TRANSFORMER_SPREAD
        spread[elements.kind == "autotrans"] = 0
        factors = {
            elements.names[k]: round(float(random.lognormal(0, spread[k])), 4)
            for k in _some(np.flatnonzero(spread).tolist(), share, random)
        }
        self.found.commands += edits.scaling(feeder, factors)
        self.found.errors += [Error("impedance", name, 1, factor) for name, factor in factors.items()]

    def capacitor(self, share: float, random: np.random.Generator) -> None:
        elements = self._feeder.elements
        banks = np.flatnonzero((elements.kind == "capacitor") & (elements.status > 0)).tolist()
        banks = banks or sorted({each.element for each in self._feeder.capacitor_controls if each.active})
        in_shunt = [
            k for k in banks if not np.append(self._feeder.phase_nodes, False)[elements[k].nodes[1:]].any()
        ]
        for k in _some(in_shunt, share, random):
            self.found.commands += edits.removing(self._feeder, k)
            self.found.errors.append(Error("capacitor", elements.names[k], "in service", "out of service"))

    def generation(self, share: float, random: np.random.Generator) -> None:
        for k in _some(self._loads.tolist() if self._is_series else [], share, random):
            kw = float(f"{self._feeder.nominal_power[k].real * random.uniform(*PV_SIZES):.3g}")
            self.found.pv_kw[k] = kw
            self.found.errors.append(Error("generation", self._feeder.devices[k], 0, kw))

    def under_recording(self, share: float, random: np.random.Generator) -> None:
        metered = self._channels.index[self._channels.of("p") & (self._channels.place == "device")]
        for k in _some(np.intersect1d(self._loads, metered).tolist(), share, random):
            self.found.recorded[k] = recorded = round(random.uniform(*RECORDED), 2)
            self.found.errors.append(Error("under-recording", self._feeder.devices[k], 1, recorded))

    def _reconnect(self, kind: str, moved: Connection, nodes: np.ndarray, model: str, real: str) -> None:
        loads = " ".join(self._feeder.devices[k] for k in moved.loads)
        self.found.commands.append(edits.reconnecting(self._feeder, moved.name, moved.terminal, nodes))
        self.found.errors.append(Error(kind, moved.name, model, real, loads))
