"""Channels at customers, totals and further controls, from their names to an estimate."""

import numpy as np
import pandas as pd
import pytest
from opendss_reference import small

import pydsse
from pydsse.metering.channels import parse_channels
from pydsse.metering.measure import base_case, measure

SERVICES = """new transformer.pole phases=1 windings=3 buses=[b.2 h.1.0 h.0.2] kvs=[7.2 0.12 0.12] kvas=[50 50 50]
new load.across phases=1 bus1=h.1.2 kv=0.24 kw=6
new load.leg phases=1 bus1=h.0.2 kv=0.12 kw=2
new transformer.yard buses=[b y.1.2.3.4] conns=[delta wye] kvs=[12.47 0.48] kvas=[500 500] wdg=2 rneut=0.5
new load.wye bus1=y.2.3.1.4 kv=0.48 kw=200
new load.lamp phases=1 bus1=y.1.4 kv=0.277 kw=20
new load.delta bus1=b.3.1.2 conn=delta kv=12.47 kw=900
"""
TIES = """new line.tie bus1=src bus2=b linecode=wire length=1 units=km enabled=no
new line.stub bus1=b bus2=far linecode=wire enabled=no
new line.twin bus1=a bus2=b linecode=wire length=1.5 units=km
new line.spur bus1=a bus2=end linecode=wire
new load.end bus1=end kv=12.47 kw=200
"""


def read(feeder, *names):
    return measure(parse_channels(feeder, names), base_case(feeder))[0]


def test_a_customers_meter_reads_across_its_own_terminals(reference):
    path = small(SERVICES)
    feeder, oracle = pydsse.load_feeder(path), reference(path)
    between = {
        "across": ["h.1", "h.2"],
        "leg": ["h.2"],
        "wye": ["y.2", "y.4"],
        "lamp": ["y.1", "y.4"],
        "delta": ["b.3"],
    }
    expected = [abs(np.subtract.reduce(oracle.voltages(nodes))) for nodes in between.values()]
    np.testing.assert_allclose(read(feeder, *(f"v:Load.{name}" for name in between)), expected, rtol=1e-8)


@pytest.mark.parametrize("element", ["Line.two", "Transformer.yard", "Transformer.pole"])
def test_a_total_is_all_that_flows_into_the_first_terminal(reference, element):
    path = small(SERVICES)
    feeder, total = pydsse.load_feeder(path), reference(path).powers(element)
    total = total[: feeder.elements[element].nodes.shape[1]].sum()
    np.testing.assert_allclose(
        read(feeder, f"p:{element}", f"kvarh:{element}"), [total.real, total.imag], rtol=1e-7
    )
    channels = parse_channels(feeder, [f"q:{element}"])
    names = [feeder.terminals.names[row] for row in channels.terminal_rows(0)]
    assert channels.place[0] == "element"
    assert names == [name for name in feeder.terminals.names if name.startswith(f"{element.lower()}.")]


def test_a_mistyped_control_names_the_nearest(opendss):
    with pytest.raises(
        pydsse.InputError, match=r"no control for channel status:line\.twp; the nearest is status:line\.two"
    ):
        parse_channels(pydsse.load_feeder(small()), ["status:Line.twp"])


@pytest.mark.parametrize("how", ["bare", "trained with it", "trained without it"])
@pytest.mark.parametrize(
    ("channel", "value", "edit"),
    [
        ("status:Line.tie", "closed", "enable line.tie"),
        ("status:Line.stub", "closed", "enable line.stub"),
        ("status:Line.twin", "open", "open line.twin 1"),
        ("status:Line.spur", "open", "open line.spur 1"),
        ("tap:Transformer.yard", 1.05, "edit transformer.yard taps=[1 1.05]"),
    ],
)
def test_any_reported_tap_or_status_reaches_the_estimate(cli, reference, how, channel, value, edit):
    def table(oracle, name, **more):
        row = {f"v:{node}": abs(oracle.voltages([node])[0]) for node in ("src.1", "src.2", "src.3")}
        for load in oracle.dss.Loads.AllNames():
            kva = oracle.powers(f"load.{load}").sum()
            row |= {f"p:load.{load}": kva.real, f"q:load.{load}": kva.imag}
        time = pd.date_range("2024-06-01", periods=30, freq="h", name="time")
        pd.DataFrame(row | more, time).to_csv(name)

    oracle = reference(small(SERVICES + TIES, edit))
    table(oracle, "now.csv", **{channel: value})
    subject = small(SERVICES + TIES)
    table(reference(subject), "before.csv")
    if how != "bare":
        history = "now.csv" if how == "trained with it" else "before.csv"
        status, _, error = cli(
            "train", "--model", "bayes", "--feeder", subject, "--readings", history, "--out", "model"
        )
        assert status == 0, error
        subject = "model"
    status, _, error = cli(
        "estimate", subject, "now.csv", "--out", "v.csv", "--lines", "i.csv", "--report", "r.html"
    )
    assert status == 0, error
    found = pydsse.estimate(subject, "now.csv")
    shown = [node in oracle.nodes for node in found.nodes]
    error = (
        np.abs(found.voltages[:, shown] - oracle.voltages(np.array(found.nodes)[shown]))
        / found.feeder.base_volts[shown]
    )
    assert sum(shown) == len(oracle.nodes)
    assert error.max() < 3e-4
    assert set(found.status) == {"ok"}
