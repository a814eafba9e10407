"""Small feeders whose real state differs from their script, and their meters' readings, made by plain OpenDSS."""

from pathlib import Path

import numpy as np
import opendssdirect
import pandas as pd

START, PER_DAY = pd.Timestamp("2025-06-02"), 96
POLES = 6


def suburb():
    """A trunk with a regulator and a bank, a branch with an open tie, and twelve split-phase transformers of three homes."""
    lines = [
        "clear",
        "set defaultbasefrequency=60",
        "new circuit.suburb basekv=12.47 pu=1.02 bus1=sub r1=0.2 x1=1.2 r0=0.2 x0=1.2",
        "new linecode.main nphases=3 r1=0.6 x1=0.7 r0=1.4 x0=2 c1=9 c0=4 units=km",
        "new linecode.tap nphases=1 rmatrix=[1.1] xmatrix=[0.9] cmatrix=[6] units=km",
        "new linecode.triplex nphases=2 rmatrix=[1.3|0.4 1.3] xmatrix=[0.5|0.4 0.5] cmatrix=[0|0 0] units=km",
        "new line.head bus1=sub bus2=b0 linecode=main length=2 units=km",
        "new line.m1 bus1=b0 bus2=b1 linecode=main length=2 units=km",
        "new line.m2 bus1=b1 bus2=b2 linecode=main length=2 units=km",
        "new transformer.reg phases=3 buses=[b2 b2r] kvs=[12.47 12.47] kvas=[5000 5000] xhl=0.01 %loadloss=0.001",
        "new regcontrol.reg transformer=reg winding=2 vreg=122 band=2 ptratio=60",
        "new line.m3 bus1=b2r bus2=b3 linecode=main length=2 units=km",
        "new line.section bus1=b3 bus2=b3s switch=yes",
        "new line.m4 bus1=b3s bus2=b4 linecode=main length=2 units=km",
        "new line.m5 bus1=b4 bus2=b5 linecode=main length=2 units=km",
        "new line.branch bus1=b0 bus2=spur linecode=main length=3 units=km",
        "new line.tie bus1=spur bus2=b5 switch=yes",
        "open line.tie 2",
        "new capacitor.bank bus1=b4 kv=12.47 kvar=300",
        "new line.lateral bus1=b1.1 bus2=lane.1 linecode=tap length=1 units=km",
    ]
    for k in range(2 * POLES):
        primary = "lane.1" if k in (2, 3) else f"b{k // 2}.{k % 3 + 1}"
        lines.append(
            f"new transformer.t{k} phases=1 windings=3 buses=[{primary} x{k}.1.0 x{k}.0.2] kvs=[7.2 0.12 0.12] "
            "kvas=[25 25 25] %rs=[0.6 1.2 1.2] xhl=2 xht=2 xlt=1.4 %noloadloss=0.2 %imag=0.5"
        )
        for home in (f"{k}{letter}" for letter in "abc"):
            lines.append(
                f"new line.s{home} bus1=x{k}.1.2 bus2=h{home}.1.2 linecode=triplex length=0.02 units=km"
            )
            lines.append(f"new load.h{home} bus1=h{home}.1.2 phases=1 kv=0.24 kw=4 pf=0.95")
    for pole in (1, 3, 5):
        for phase in (1, 2, 3):
            lines.append(f"new load.farm{pole}{phase} bus1=b{pole}.{phase} phases=1 kv=7.2 kw=80 pf=0.95")
    return [*lines, "set voltagebases=[12.47 0.208]", "calcvoltagebases"]


def village():
    """A four-wire cable at 400 V, with one-phase homes between a phase and the neutral."""
    lines = [
        "clear",
        "set defaultbasefrequency=50",
        "new circuit.village basekv=11 bus1=grid",
        "new transformer.kiosk buses=[grid sub.1.2.3.4] conns=[delta wye] kvs=[11 0.4] kvas=[250 250] xhl=4 %loadloss=1",
        "new reactor.earth phases=1 bus1=sub.4 r=0.5 x=0",
        "new linecode.cable nphases=4 units=km rmatrix=[0.37|0.05 0.37|0.05 0.05 0.37|0.05 0.05 0.05 0.37] "
        "xmatrix=[0.78|0.7 0.78|0.7 0.7 0.78|0.7 0.7 0.7 0.78] cmatrix=[0|0 0|0 0 0|0 0 0 0]",
    ]
    for k, (name, start) in enumerate((("head", "sub"), ("m1", "b0"), ("m2", "b1"))):
        lines.append(
            f"new line.{name} bus1={start}.1.2.3.4 bus2=b{k}.1.2.3.4 linecode=cable length=0.15 units=km"
        )
        for home in range(6):
            lines.append(f"new load.h{k}{home} bus1=b{k}.{home % 3 + 1}.4 phases=1 kv=0.23 kw=3 pf=0.95")
    return [*lines, "set voltagebases=[11 0.4]", "calcvoltagebases"]


def wander(rng, steps, memory, count):
    keep, series = np.exp(-1 / memory), rng.standard_normal((steps, count))
    for k in range(1, steps):
        series[k] = keep * series[k - 1] + np.sqrt(1 - keep**2) * series[k]
    return series


def solved(commands):
    dss = opendssdirect.dss.NewContext()
    for command in [*commands, "set tolerance=1e-8 maxiterations=100 maxcontroliter=100", "solve"]:
        dss.Text.Command(command)
    return dss


def meter_volts(dss, load):
    dss.Circuit.SetActiveElement(f"load.{load}")
    volts = np.array(dss.CktElement.Voltages()).view(complex)
    return volts[0] - volts[1]


def readings(script, edits=(), later=None, solar=None, kvar=False, days=7, seed=0):
    """A table of every load's kW and volts and of the head's flows, each quarter of an hour, from `script` plus `edits`.

    `later` maps a day to a command that is given then, and `solar` a load to the kW of its panels.
    """
    rng, steps = np.random.default_rng(seed), days * PER_DAY
    dss = solved([*script, *edits, "batchedit load..* vminpu=0.6 vmaxpu=1.4"])
    loads, hour = dss.Loads.AllNames(), np.arange(steps) % PER_DAY / 4
    sizes = np.array([dss.Loads.Name(load) or dss.Loads.kW() for load in loads])
    habits = 0.3 * (wander(rng, steps, 12, len(loads)) + wander(rng, steps, 1, len(loads)))
    kw = sizes * (0.6 + 0.2 * np.sin((hour[:, None] - 12) * np.pi / 12)) * np.exp(habits)
    reactive = kw * rng.uniform(0.25, 0.4, len(loads)) * (1 + 0.15 * wander(rng, steps, 6, len(loads)))
    sun = np.maximum(np.sin((hour - 6) * np.pi / 13), 0) * (
        0.8 + 0.2 * np.tanh(wander(rng, steps, 2, 1)[:, 0])
    )
    for load, size in (solar or {}).items():
        kw[:, loads.index(load)] -= size * sun
    source, rows = dss.Vsources.PU() * (1 + 0.005 * wander(rng, steps, 12, 1)[:, 0]), []
    for step in range(steps):
        if later and step / PER_DAY in later:
            dss.Text.Command(later[step / PER_DAY])
        for load, p, q in zip(loads, kw[step], reactive[step], strict=True):
            dss.Loads.Name(load)
            dss.Loads.kW(p)
            dss.Loads.kvar(q)
        dss.Vsources.PU(source[step])
        dss.Solution.Solve()
        row = {f"v:load.{load}": abs(meter_volts(dss, load)) for load in loads}
        dss.Circuit.SetActiveElement("line.head")
        flows, volts = dss.CktElement.Powers(), dss.CktElement.VoltagesMagAng()
        for k in range(3):
            row |= {f"p:line.head.{k + 1}": flows[2 * k], f"q:line.head.{k + 1}": flows[2 * k + 1]}
            row[f"v:sub.{k + 1}"] = volts[2 * k]
        rows.append(row)
    table = pd.DataFrame(rows, pd.date_range(START, periods=steps, freq="15min", name="time"))
    table = table.join(pd.DataFrame(kw, table.index, [f"p:load.{load}" for load in loads]))
    if kvar:
        table = table.join(pd.DataFrame(reactive, table.index, [f"q:load.{load}" for load in loads]))
    is_voltage = table.columns.str.startswith("v:")
    table *= rng.normal(1, np.where(is_voltage, 0.001, 0.003))
    return table * rng.normal(1, np.where(is_voltage, 0.0002, 0.003), table.shape)


def saved(script, name="feeder.dss"):
    Path(name).write_text("\n".join([*script, ""]), encoding="utf-8")
    return Path(name).absolute()
