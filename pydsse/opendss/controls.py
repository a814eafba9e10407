"""Regulator taps, capacitor steps and switches: their states, and what each state does to Y."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from pydsse.opendss.engine import Engine

# The columns of Feeder.regulators, which has a row for each RegControl that is free to move a tap.
# It holds |v / ptratio + compensator · i| within band / 2 of vreg, where v is the voltage between two
# nodes (len(nodes) is the ground) and i the current into the transformer at the first of them.
REGULATOR_COLUMNS = (
    "control",
    "node",
    "return_node",
    "ptratio",
    "vreg",
    "band",
    "r",
    "x",
    "step",
    "lowest",
    "highest",
)


@dataclass(frozen=True)
class Control:
    element: str
    winding: int = 0  # of a tap
    steps: int = 1  # of a status

    @property
    def name(self) -> str:
        return f"{'tap' if self.winding else 'status'}:{self.element}"

    def read(self, engine: Engine) -> float:
        kind, short = self.element.split(".", 1)
        if self.winding:
            engine.dss.Transformers.Name(short)
            engine.dss.Transformers.Wdg(self.winding)
            return engine.dss.Transformers.Tap()
        engine.activate(self.element)
        if engine.open_phases().any():
            return 0.0
        return sum(engine.numbers("states")) if kind == "capacitor" else 1.0

    def write(self, engine: Engine, state: float) -> None:
        if self.winding:
            engine.run(f"edit {self.element} wdg={self.winding} mintap=0.1 maxtap=10 tap={state!r}")
        elif self.element.startswith("capacitor."):
            engine.run(f"close {self.element} 1")
            states = " ".join(str(int(k < state)) for k in range(self.steps))
            engine.run(f"edit {self.element} states=[{states}]")
        elif state:
            engine.run(f"close {self.element} 1")
            engine.run(f"close {self.element} 2")
        elif self.read(engine):
            engine.run(f"open {self.element} 1")


def controlled_element(engine: Engine, name: str) -> str:
    """What a RegControl or a CapControl moves. Empty for other controls."""
    engine.activate(name)
    kind = {"regcontrol": "transformer", "capcontrol": "capacitor"}.get(name.split(".")[0])
    return f"{kind}.{engine.text(kind)}" if kind else ""


def find_controls(engine: Engine) -> list[Control]:
    """Whatever one number can describe. Anything else is part of the fixed network."""
    windings: dict[str, set[int]] = defaultdict(set)
    switched = set()
    for name in engine.elements("TControlClass", enabled=False):
        if name.startswith("regcontrol."):
            windings[controlled_element(engine, name)].add(int(engine.number("tapwinding")))
        elif name.startswith("swtcontrol."):
            switched.add(engine.text("switchedobj"))

    taps, statuses = [], []
    for name in engine.elements("TPDClass"):
        if len(windings.get(name, ())) == 1:
            taps.append(Control(name, winding=min(windings[name])))
        elif name.startswith("capacitor."):
            states = engine.numbers("states")
            if _ganged(engine) and states == sorted(states, reverse=True):
                statuses.append(Control(name, steps=len(states)))
        elif name.startswith("line."):
            opened = engine.dss.CktElement.IsOpen(1, 0) or engine.dss.CktElement.IsOpen(2, 0)
            if (opened or name in switched or engine.text("switch") == "yes") and _ganged(engine):
                statuses.append(Control(name))
    return taps + statuses


def _ganged(engine: Engine) -> bool:
    opened = engine.open_phases()
    return bool(opened.all(axis=1).any() or not opened.any())


def read_regulators(engine: Engine, controls: list[Control], node_count: int) -> np.ndarray:
    index = {control.element: k for k, control in enumerate(controls)}
    rows = []
    for name in engine.elements("TControlClass") if engine.dss.Solution.ControlMode() != -1 else ():
        transformer = controlled_element(engine, name) if name.startswith("regcontrol.") else ""
        if transformer not in index or engine.text("bus") or not engine.number("maxtapchange"):
            continue
        winding, phase = int(engine.number("winding")), engine.text("ptphase")
        setting = [engine.number(key) for key in ("ptratio", "vreg", "band")]
        compensator = [engine.number(key) / engine.number("ctprim") for key in ("r", "x")]
        taps = engine.dss.Transformers
        taps.Name(transformer.split(".", 1)[1])
        taps.Wdg(winding)
        nodes = engine.conductors().reshape(taps.NumWindings(), -1)[winding - 1] % (node_count + 1)
        k, phases = int(phase) - 1 if phase.isdigit() else 0, len(nodes) - 1
        other = nodes[(k + 1) % phases] if taps.IsDelta() and phases > 1 else nodes[-1]
        taps.Wdg(controls[index[transformer]].winding)
        travel = [(taps.MaxTap() - taps.MinTap()) / taps.NumTaps(), taps.MinTap(), taps.MaxTap()]
        rows.append([index[transformer], nodes[k], other, *setting, *compensator, *travel])
    return np.array(rows, dtype=np.float64).reshape(-1, len(REGULATOR_COLUMNS))


def sample_terms(
    engine: Engine, controls: list[Control], state: np.ndarray
) -> list[tuple[int, int, np.ndarray]]:
    """Each term as (control, order, primitive matrix); see SwitchedMatrix. This spoils the engine's circuit."""
    samples: list[list[np.ndarray]] = [[] for _ in controls]
    visits = [
        [base, base / 2, 2 * base] if control.winding else list(range(control.steps + 1))
        for control, base in zip(controls, state.tolist(), strict=True)
    ]
    for turn in range(max(map(len, visits), default=0)):
        due = [k for k, states in enumerate(visits) if turn < len(states)]
        for k in due:
            controls[k].write(engine, visits[k][turn])
        engine.dss.Solution.BuildYMatrix(2, False)
        for k in due:
            engine.activate(controls[k].element)
            samples[k].append(engine.primitive())

    terms = []
    for k, control in enumerate(controls):
        if control.winding:  # every entry is a quadratic in 1 / tap
            fit = np.linalg.inv(np.vander(1 / np.array(visits[k]), increasing=True))
            _, linear, square = np.tensordot(fit, np.array(samples[k]), axes=1)
            noise = 1e-13 * np.abs(samples[k][0])
            terms += [
                (k, order, np.where(np.abs(term) > noise, term, 0))
                for order, term in ((-1, linear), (-2, square))
            ]
        else:
            terms += [(k, step + 1, term) for step, term in enumerate(np.diff(samples[k], axis=0))]
    return terms
