"""The tests' oracle: OpenDSS driven directly, through its own Redirect, with none of pydsse's code."""

from pathlib import Path

import numpy as np

TRUNK = """clear
set defaultbasefrequency=60
new circuit.small basekv=12.47 pu=1.02 bus1=src mvasc3=200 mvasc1=180
new linecode.wire nphases=3 r1=0.3 x1=0.6 r0=0.7 x0=1.9 c1=10 c0=5 units=km
new line.one bus1=src bus2=a linecode=wire length=1 units=km
new line.two bus1=a bus2=b linecode=wire length=1.5 units=km
new load.base bus1=a kv=12.47 kw=300 kvar=100
"""
BASES = "set voltagebases=[69 12.47 4.16 0.48 0.208]\ncalcvoltagebases\n"

PUBLIC = {
    "ieee13": "ieee/13Bus/IEEE13Nodeckt.dss",
    "ieee34": "ieee/34Bus/ieee34Mod1.dss",
    "ieee37": "ieee/37Bus/ieee37.dss",
    "ieee123": "ieee/123Bus/IEEE123Master.dss",
    "switches": "ieee/123Bus/IEEE123Switches.dss",
    "ieee8500": "ieee/8500-Node/Master-unbal.dss",
    "low-voltage": "ieee/LVTestCase/Master.dss",
    "neutrals": "ieee/NEVTestCase/NEVMASTER.DSS",
    "open-delta": "ieee/4Bus-OYOD-UnBal/4bus-OYOD-UnBal.dss",
    "delta-wye": "ieee/4Bus-DY-Bal/4Bus-DY-Bal.DSS",
    "wye-delta": "ieee/4Bus-YD-Bal/4Bus-YD-Bal.DSS",
    "smartds": "smartds-p1u/Master.dss",
    "iowa240": "iowa240/Master.dss",
    "ieee123-pv": "ieee123-pv/master.dss",
}


def write(name, text):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="")
    return path


def small(extra="", after=""):
    """A script of two lines and a load, plus `extra`, in the working directory."""
    return write("small.dss", f"{TRUNK}{extra}\n{BASES}{after}\n")


def worst_pu(feeder, voltages, expected):
    return (np.abs(voltages - expected) / feeder.base_volts).max()


def round_off(feeder):
    """The amperes by which Y·V can miss I in double precision."""
    return 100 * np.finfo(float).eps * (abs(feeder.admittance) @ np.abs(feeder.voltages)).max()


def _complex(pairs):
    return np.array(pairs, dtype=float).view(complex)


class Reference:
    def __init__(self, path, scratch):
        from opendssdirect import dss

        dss.Basic.AllowChangeDir(False)
        self.dss = dss.NewContext()
        self.dss.Basic.AllowEditor(False)
        self.dss.Basic.AllowForms(False)
        self.dss.Basic.DataPath(str(scratch))
        self.run(f'redirect "{path}"')
        self.run("set mode=snap tolerance=1e-10 maxiterations=300 maxcontroliter=200")
        self.solve()

    def run(self, *commands):
        for command in commands:
            self.dss.Text.Command(command)

    def solve(self):
        self.dss.Solution.Solve()
        if not self.dss.Solution.Converged():  # round-off in a floating system
            self.run("set tolerance=1e-8", "solve")
        assert self.dss.Solution.Converged()

    @property
    def nodes(self):
        return [name.lower() for name in self.dss.Circuit.YNodeOrder()]

    def voltages(self, nodes):
        by_name = dict(zip(self.nodes, _complex(self.dss.Circuit.YNodeVArray()), strict=True))
        return np.array([by_name[node] for node in nodes])

    def set_power(self, devices, power):
        """Of loads and generators."""
        for name, kva in zip(devices, power.tolist(), strict=True):
            kind, short = name.split(".", 1)
            if kind in ("load", "generator"):
                interface, sign = (self.dss.Loads, 1) if kind == "load" else (self.dss.Generators, -1)
                interface.Name(short)
                interface.kW(sign * kva.real)
                interface.kvar(sign * kva.imag)

    def tap(self, transformer):
        self.dss.Transformers.Name(transformer)
        self.dss.Transformers.Wdg(2)
        return self.dss.Transformers.Tap()

    def element(self, name):
        assert self.dss.Circuit.SetActiveElement(name) >= 0
        return self.dss.CktElement

    def powers(self, name):
        return _complex(self.element(name).Powers())

    def currents(self, name):
        return _complex(self.element(name).Currents())

    def admittance(self, nodes):
        """OpenDSS's system matrix, less its loads and sources."""
        order = self.nodes
        matrix = _complex(self.dss.Circuit.SystemY()).reshape(len(order), -1).T
        for name in self.dss.Circuit.AllElementNames():
            element = self.element(name)
            if name.lower().startswith(("load.", "vsource.", "generator.")) and element.Enabled():
                at = np.array(element.NodeRef()) - 1
                block = _complex(element.YPrim()).reshape(len(at), -1).T
                matrix[np.ix_(at[at >= 0], at[at >= 0])] -= block[np.ix_(at >= 0, at >= 0)]
        index = [order.index(node) for node in nodes]
        return matrix[np.ix_(index, index)]
