"""A small feeder as a utility has it, simulated by OpenDSS alone: SCADA at the head and smart meters at the customers."""

import numpy as np
import pandas as pd
from opendss_reference import write

HOUSES = [f"h{k}" for k in range(18)]


def script(extra=""):
    lines = [
        "clear",
        "new circuit.town basekv=12.47 pu=1.02 bus1=sub mvasc3=150 mvasc1=150",
        "new linecode.main nphases=3 r1=0.3 x1=0.6 r0=0.7 x0=1.8 units=km",
        "new line.head bus1=sub bus2=m0 linecode=main length=2 units=km",
        *(f"new line.m{k} bus1=m{k - 1} bus2=m{k} linecode=main length=1.5 units=km" for k in (1, 2, 3)),
        "new load.mill bus1=m3 kv=12.47 kw=900 pf=0.93 vminpu=0.6 vmaxpu=1.4",
    ]
    for k, house in enumerate(HOUSES):
        lines += [
            f"new transformer.{house} phases=1 buses=[m{k % 4}.{k % 3 + 1} t{k}.1] kvs=[7.2 0.24] kvas=[100 100] xhl=2 %loadloss=1",
            f"new line.{house} phases=1 bus1=t{k}.1 bus2={house}.1 r1=0.2 x1=0.1 r0=0.2 x0=0.1 length=0.03 units=km",
            f"new load.{house} phases=1 bus1={house}.1 kv=0.24 kw=40 pf=0.95 vminpu=0.6 vmaxpu=1.4",
        ]
    return "\n".join([*lines, extra, "set voltagebases=[12.47 0.416]", "calcvoltagebases", ""])


def wander(random, steps, memory, count):
    keep, series = np.exp(-1 / memory), random.standard_normal((steps, count))
    for step in range(1, steps):
        series[step] = keep * series[step - 1] + np.sqrt(1 - keep**2) * series[step]
    return series


class Field:
    """`errors` are commands by which the real feeder differs from the script at `path`. Steps are five minutes."""

    def __init__(self, folder, open_reference, steps=864, errors="", seed=0):
        random = np.random.default_rng(seed)
        self.path = write(folder / "town.dss", script())
        real = open_reference(write(folder / "real.dss", script(errors)))
        self.time = pd.date_range("2025-05-05 00:05", periods=steps, freq="5min", name="time")
        self.loads, self.nodes = [f"load.{name}" for name in ("mill", *HOUSES)], real.nodes
        day = 0.7 + 0.25 * np.sin(2 * np.pi * np.arange(steps) / 288)[:, None]
        kw = (
            np.array([900] + [40] * 18)
            * day
            * np.exp(0.2 * wander(random, steps, 24, 19) + 0.1 * wander(random, steps, 1, 19))
        )
        self.power = kw * (
            1 + 1j * random.uniform(0.2, 0.45, 19) * (1 + 0.15 * wander(random, steps, 12, 19))
        )
        volts, flows = [], []
        for power, level in zip(self.power, 1.02 + 0.005 * wander(random, steps, 60, 1)[:, 0], strict=True):
            real.set_power(self.loads, power)
            real.run(f"edit vsource.source pu={level}")
            real.solve()
            volts.append(np.abs(real.voltages(self.nodes)))
            flows.append(real.powers("line.head")[:3])
        self.volts, self.flows = pd.DataFrame(volts, self.time, self.nodes), np.array(flows)

        def read(values, gain, noise):
            return values * random.normal(1, gain, values.shape[1]) * random.normal(1, noise, values.shape)

        names = [f"{part}.{phase}" for part in ("p:line.head", "q:line.head", "v:sub") for phase in (1, 2, 3)]
        at_head = self.volts[["sub.1", "sub.2", "sub.3"]].to_numpy()
        columns = [
            read(self.flows.real, 0.005, 0.005),
            read(self.flows.imag, 0.005, 0.01),
            read(at_head, 0.001, 0.0003),
        ]
        self.scada = pd.DataFrame(np.hstack(columns).round(1), self.time, names)
        self._kw, self._at_meters = (
            read(kw[:, 1:], 0.003, 0),
            read(self.volts[[f"{h}.1" for h in HOUSES]].to_numpy(), 0.001, 0.0002),
        )

    def meters(self, minutes=15, houses=slice(None), steps=slice(None)):
        """A smart-meter export, with a row for each meter and interval."""
        span, names = minutes // 5, HOUSES[houses]
        kw, volts = (
            each[steps, houses].reshape(-1, span, len(names)).mean(axis=1)
            for each in (self._kw, self._at_meters)
        )
        ends = self.time[steps][span - 1 :: span]
        table = {"time": ends.repeat(len(names)), "meter": names * len(ends)}
        return pd.DataFrame(
            table | {"kwh": (kw * minutes / 60).round(3).ravel(), "v": volts.round(1).ravel()}
        )

    def errors(self, result):
        """|V|'s errors per unit, and in its sigmas."""
        error = np.abs(result.voltages) - self.volts.loc[result.time, list(result.nodes)].to_numpy()
        return np.abs(error) / result.feeder.base_volts, np.abs(error) / result.v_sigma
