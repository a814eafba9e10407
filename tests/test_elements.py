"""Typed elements: what they keep, and that changing one gives what the same edit gives in OpenDSS."""

import numpy as np
import pytest
from opendss_reference import small, worst_pu

import pydsse
from pydsse.grid import changes
from pydsse.physics.base_case import with_base_case_solved
from pydsse.physics.native import Product

PLANT = """new line.spur phases=1 bus1=b.2 bus2=s.2 r1=0.5 x1=0.4 r0=0.5 x0=0.4 length=2 units=km normamps=90
new transformer.pole phases=1 windings=3 buses=[s.2 h.1.0 h.0.2] kvs=[7.2 0.12 0.12] kvas=[25 25 25]
~ xhl=2 xht=2 xlt=1.4 %rs=[0.6 1.2 1.2] %imag=0.5 %noloadloss=0.2
new line.drop phases=2 bus1=h.1.2 bus2=house.1.2 r1=0.02 x1=0.005 r0=0.03 x0=0.01 c1=0 c0=0
new load.house phases=1 bus1=house.1.2 kv=0.24 kw=6
new transformer.yard buses=[b y.1.2.3.4] conns=[delta wye] kvs=[12.47 0.48] kvas=[500 500] xhl=4 %rs=[0.5 0.5]
~ %imag=1 %noloadloss=0.3 wdg=2 rneut=0.5
new load.shop bus1=y.1.2.3.4 kv=0.48 kw=200
new load.lamp phases=1 bus1=y.1.4 kv=0.277 kw=20
new pvsystem.roof bus1=y.1.2.3.4 kv=0.48 pmpp=50 kva=60
new autotrans.step buses=[a m] conns=[s w] kvs=[12.47 4.16] kvas=[3000 3000] xhx=2 %rs=[0.2 0.2] %imag=1
new load.mill bus1=m kv=4.16 kw=400
new capacitor.bank bus1=b kv=12.47 numsteps=3 kvar=[200 200 200] states=[1 1 0]
new capacitor.spare bus1=a kv=12.47 kvar=150 enabled=no
new reactor.coil bus1=a kv=12.47 kvar=50
new line.loop bus1=src bus2=b linecode=wire length=4 units=km
new line.tie bus1=src.3.1.2 bus2=b.3.1.2 linecode=wire length=3 units=km enabled=no
new line.blown bus1=src bus2=a linecode=wire length=5 units=km
new fuse.f monitoredobj=line.spur ratedcurrent=40
"""
OPENED = "open line.loop 2\nopen line.blown 1 2\n"

EDITS = {
    "a line's impedance": (
        lambda f: changes.with_impedance(f, "Line.spur", 1.5),
        "edit line.spur r1=0.75 x1=0.6 r0=0.75 x0=0.6 length=2 units=km",
    ),
    "the impedance of a line with an open phase": (
        lambda f: changes.with_impedance(f, "line.blown", 2),
        "new linecode.x r1=0.6 x1=1.2 r0=1.4 x0=3.8 c1=10 c0=5 units=km\nedit line.blown linecode=x",
    ),
    "a centre-tapped unit's impedance": (
        lambda f: changes.with_impedance(f, "transformer.pole", 2),
        "edit transformer.pole xhl=4 xht=4 xlt=2.8 %rs=[1.2 2.4 2.4]",
    ),
    "a delta-wye unit's impedance": (
        lambda f: changes.with_impedance(f, "transformer.yard", 0.5),
        "edit transformer.yard xhl=2 %rs=[0.25 0.25]",
    ),
    "an autotransformer's impedance": (
        lambda f: changes.with_impedance(f, "autotrans.step", 2),
        "edit autotrans.step xhx=4 %rs=[0.4 0.4]",
    ),
    "a secondary tap": (
        lambda f: changes.with_tap(f, "transformer.yard", 1.05),
        "edit transformer.yard taps=[1 1.05]",
    ),
    "a delta's tap": (
        lambda f: changes.with_tap(f, "transformer.yard", 0.95, 1),
        "edit transformer.yard taps=[0.95 1]",
    ),
    "a centre-tapped unit's tap": (
        lambda f: changes.with_tap(f, "transformer.pole", 0.975),
        "edit transformer.pole taps=[0.975 1 1]",
    ),
    "an autotransformer's tap": (
        lambda f: changes.with_tap(f, "autotrans.step", 1.04),
        "edit autotrans.step taps=[1 1.04]",
    ),
    "a line opened": (lambda f: changes.with_status(f, "line.one", 0), "open line.one 1"),
    "a line closed": (lambda f: changes.with_status(f, "line.loop", 1), "close line.loop 2"),
    "a disabled line closed": (lambda f: changes.with_status(f, "line.tie", 1), "enable line.tie"),
    "one conductor opened": (
        lambda f: changes.with_elements(f, [f.elements["line.one"].with_open_conductor(2, 3)]),
        "open line.one 2 3",
    ),
    "a capacitor's step": (
        lambda f: changes.with_status(f, "capacitor.bank", 3),
        "edit capacitor.bank states=[1 1 1]",
    ),
    "a capacitor off": (
        lambda f: changes.with_status(f, "capacitor.bank", 0),
        "edit capacitor.bank states=[0 0 0]",
    ),
    "a disabled capacitor on": (
        lambda f: changes.with_status(f, "capacitor.spare", 1),
        "enable capacitor.spare",
    ),
    "a lateral's phase": (
        lambda f: changes.with_connection(f, "line.spur", {"b.2": "b.3"}),
        "edit line.spur bus1=b.3",
    ),
    "a load's phase": (
        lambda f: changes.with_connection(f, "Load.lamp", {"y.1": "y.2"}),
        "edit load.lamp bus1=y.2.4",
    ),
}


@pytest.fixture
def feeder(opendss):
    return pydsse.load_feeder(small(PLANT, OPENED))


def test_elements_keep_their_kind_phases_and_ratings(feeder):
    spur, pole, bank = (feeder.elements[name] for name in ("Line.Spur", "transformer.pole", "capacitor.bank"))
    assert (spur.kind, spur.phases, spur.km, spur.rated_amps) == ("line", 1, 2, 90)
    assert [feeder.nodes[k] for k in spur.nodes.ravel()] == ["b.2", "s.2"]
    assert (pole.rated_kva, [winding.kv for winding in pole.windings]) == (25, [7.2, 0.12, 0.12])
    assert (bank.rated_kva, bank.status, bank.steps) == (600, 2, 3)
    assert [feeder.elements[f"line.{name}"].status for name in ("loop", "tie", "blown")] == [0, 0, 1]
    assert feeder.phase.tolist() == [int(node.split(".")[1]) for node in feeder.nodes]
    (fuse,) = feeder.switchgear
    assert (fuse.kind, feeder.elements.names[fuse.element], fuse.amps) == ("fuse", "line.spur", 40)
    assert [source.name for source in feeder.sources.each] == ["vsource.source"]
    with pytest.raises(pydsse.InputError, match=r"no element line\.spar; the nearest is line\.spur"):
        feeder.elements["line.spar"]


def test_each_device_knows_its_kind_meter_and_service_transformer(feeder):
    points, nodes = feeder.service_points, (*feeder.nodes, "ground")
    found = {
        name: (
            feeder.device_kind[k],
            *(nodes[end] for end in points.ends[k]),
            round(points.rated_volts[k]),
            points.transformer[k] >= 0
            and (feeder.elements.names[points.transformer[k]], points.transformer_kva[k]),
        )
        for k, name in enumerate(feeder.devices)
    }
    assert found == {
        "load.base": ("load", "a.1", "ground", 7200, False),
        "load.house": ("load", "house.1", "house.2", 240, ("transformer.pole", 25)),
        "load.shop": ("load", "y.1", "y.4", 277, ("transformer.yard", 500)),
        "load.lamp": ("load", "y.1", "y.4", 277, ("transformer.yard", 500)),
        "load.mill": ("load", "m.1", "ground", 2402, False),
        "pvsystem.roof": ("pvsystem", "y.1", "y.4", 277, ("transformer.yard", 500)),
    }
    assert feeder.device_kva[-1] == 60


def test_a_bank_of_single_phase_units_serves_each_customer_with_those_on_its_phases(opendss):
    units = "".join(
        f"new transformer.u{k} phases=1 buses=[b.{k} x.{k}] kvs=[7.2 0.277] kvas=[{kva} {kva}]\n"
        for k, kva in ((1, 25), (2, 50), (3, 10))
    )
    loads = "new load.all bus1=x kv=0.48 kw=9\nnew load.one phases=1 bus1=x.3 kv=0.277 kw=2"
    feeder = pydsse.load_feeder(small(units + loads))
    assert feeder.service_points.transformer_kva[1:].tolist() == [85, 10]
    assert [feeder.elements.names[k] for k in feeder.service_points.transformer[1:]] == [
        "transformer.u2",
        "transformer.u3",
    ]


@pytest.mark.parametrize("name", EDITS)
def test_a_change_gives_what_the_same_edit_gives_in_opendss(feeder, reference, name):
    change, edit = EDITS[name]
    changed, oracle = with_base_case_solved(change(feeder)), reference(small(PLANT, OPENED + edit))
    assert worst_pu(feeder, changed.voltages, oracle.voltages(feeder.nodes)) < 1e-7
    assert worst_pu(feeder, changed.voltages, feeder.voltages) > 1e-5
    terminals = changed.terminals
    amps = terminals.current.at_base() @ changed.voltages
    for element in ("line.one", "transformer.yard", "autotrans.step"):
        rows = terminals.of_element(changed.elements.index(element))
        np.testing.assert_allclose(amps[rows], oracle.currents(element)[:3], atol=1e-4)


@pytest.mark.parametrize(
    ("control", "state", "edit"),
    [
        ("status:line.one", 0, "open line.one 1"),
        ("status:line.tie", 1, "enable line.tie"),
        ("status:capacitor.spare", 1, "enable capacitor.spare"),
        ("status:reactor.coil", 0, "disable reactor.coil"),
        ("tap:transformer.yard", 1.05, "edit transformer.yard taps=[1 1.05]"),
        ("tap:transformer.yard.1", 1.05, "edit transformer.yard taps=[1.05 1]"),
        ("tap:autotrans.step", 0.97, "edit autotrans.step taps=[1 0.97]"),
    ],
)
def test_any_tap_or_status_can_become_a_control(feeder, reference, control, state, edit):
    wider = feeder.with_controls([control.upper()])
    assert feeder.controls == ("status:line.loop", "status:capacitor.bank")
    assert wider.controls == (*feeder.controls, control)
    assert wider.terminals.names[: len(feeder.terminals.names)] == feeder.terminals.names
    assert wider.with_controls([control]) is wider
    assert worst_pu(feeder, pydsse.power_flow(wider, feeder.nominal_power), feeder.voltages) < 1e-7
    solved = pydsse.power_flow(wider, feeder.nominal_power, state=[*feeder.state, state])
    assert worst_pu(feeder, solved, reference(small(PLANT, OPENED + edit)).voltages(feeder.nodes)) < 1e-7


def test_disabled_lines_bring_the_nodes_that_only_they_touch(reference):
    tie = "new line.x bus1=src bus2=mid switch=yes enabled=no\nnew line.y bus1=mid bus2=b linecode=wire enabled=no\n"
    tie += "new line.stub phases=1 bus1=b.2 bus2=far.2 enabled=no"
    feeder = pydsse.load_feeder(small(tie))
    wider = feeder.with_controls(["status:line.stub"]).with_controls(["status:line.x", "status:line.y"])
    assert len(feeder.nodes) == 9
    assert wider.nodes == (*feeder.nodes, "far.2", "mid.1", "mid.2", "mid.3")
    np.testing.assert_allclose(wider.base_volts, feeder.base_volts[0])
    opened, closed = pydsse.power_flow(
        wider, np.tile(feeder.nominal_power, (2, 1)), state=[[0, 0, 0], [1, 1, 1]]
    )
    assert worst_pu(wider, opened, np.pad(feeder.voltages, (0, 4))) < 1e-7
    oracle = reference(small(tie, "enable line.x\nenable line.y\nenable line.stub"))
    assert worst_pu(wider, closed, oracle.voltages(wider.nodes)) < 1e-7


def test_the_control_table_gives_each_kind_range_and_mover(opendss):
    extra = """new regcontrol.r transformer=step winding=2 vreg=120 ptratio=20
    edit autotrans.step wdg=2 mintap=0.95 maxtap=1.05 numtaps=8
    new capcontrol.c capacitor=bank element=line.two type=voltage on=100 off=140"""
    feeder = pydsse.load_feeder(small(PLANT + extra, OPENED)).with_controls(
        ["status:line.spur", "tap:transformer.yard"]
    )
    table = feeder.control_table
    rows = zip(table.kind, table.lowest, table.highest, table.step.round(9), table.moved_by, strict=True)
    assert dict(zip(feeder.controls, rows, strict=True)) == {
        "tap:autotrans.step": ("tap", 0.95, 1.05, 0.0125, "regcontrol"),
        "status:line.loop": ("switch", 0, 1, 1, ""),
        "status:capacitor.bank": ("capacitor", 0, 3, 1, "capcontrol"),
        "status:line.spur": ("switch", 0, 1, 1, "fuse"),
        "tap:transformer.yard": ("tap", 0.9, 1.1, 0.00625, ""),
    }


def test_derivatives_equal_finite_differences(feeder):
    def central(change, at, step=1e-5):
        return (change(at + step).admittance - change(at - step).admittance).toarray() / (2 * step)

    def check(found, expected):
        np.testing.assert_allclose(
            found.toarray(), expected, rtol=1e-6, atol=1e-7 * np.abs(expected).max() + 1e-8
        )

    by_impedance = changes.by_impedance(feeder, feeder.elements.names)
    for k, name in enumerate(feeder.elements.names):
        check(
            by_impedance.matrix(k), central(lambda x, name=name: changes.with_impedance(feeder, name, x), 1)
        )
    for name in ("transformer.pole", "transformer.yard", "autotrans.step"):
        for winding in (1, 2):
            tapped = changes.with_tap(feeder, name, 1.03, winding)
            expected = central(
                lambda x, name=name, winding=winding: changes.with_tap(feeder, name, x, winding), 1.03
            )
            check(changes.by_tap(tapped, [name], winding).matrix(), expected)
    for name in ("line.one", "line.loop", "line.tie", "capacitor.spare"):
        closed, opened = (changes.with_status(feeder, name, status).admittance for status in (1, 0))
        check(changes.by_status(feeder, [name]).matrix(), (closed - opened).toarray())
    moves = "line.spur", {"b.2": "b.1"}
    expected = changes.with_connection(feeder, *moves).admittance - feeder.admittance
    check(changes.by_connection(feeder, [moves]).matrix(), expected.toarray())

    left, right = np.random.default_rng(0).normal(size=(2, 4, 2 * len(feeder.nodes))).view(complex)
    dense = np.array([by_impedance.matrix(k).toarray() for k in range(by_impedance.count)])
    np.testing.assert_allclose(
        by_impedance.scores(left, right), np.einsum("ti,kij,tj->tk", left, dense, right), atol=1e-9
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.with_controls(["tap:line.one"]), r"no control tap:line\.one"),
        (lambda f: f.with_controls(["tap:transformer.yard", "status:transformer.yard"]), "only one control"),
        (lambda f: changes.with_tap(f, "line.one", 1.02), "has no tap"),
        (lambda f: changes.with_tap(f, "transformer.yard", 1.02, 3), "no winding 3"),
        (lambda f: changes.with_status(f, "capacitor.bank", 4), "from 0 to 3"),
        (lambda f: changes.with_impedance(f, "line.one", 0), "not 0"),
        (lambda f: changes.with_connection(f, "line.spur", {"b.1": "b.3"}), r"not connected to b\.1"),
        (
            lambda f: pydsse.generate(changes.with_status(f, "line.tie", 1), steps=2),
            "no script has the changes",
        ),
    ],
)
def test_an_impossible_change_names_its_cause(feeder, change, message):
    with pytest.raises(pydsse.InputError, match=message):
        change(feeder)


REGULATED = {
    "wye": "transformer.r buses=[b c] kvs=[12.47 12.47]",
    "delta": "transformer.r buses=[b c] conns=[delta delta] kvs=[12.47 12.47]",
    "lagging delta": "transformer.r buses=[b c] conns=[wye delta] kvs=[12.47 4.16]",
    "leading delta": "transformer.r buses=[b c] conns=[wye delta] kvs=[12.47 4.16] leadlag=lead",
    "high delta": "transformer.r buses=[b c] conns=[wye delta] kvs=[12.47 25]",
    "auto": "autotrans.r buses=[b c] conns=[s w] kvs=[12.47 6] xhx=1 wdg=2 maxtap=1.3",
}


@pytest.mark.parametrize("name", REGULATED)
def test_a_regulator_senses_what_it_does_in_opendss(reference, name):
    kv = float(REGULATED[name].split("kvs=[12.47 ")[1].split("]")[0])
    ptratio = 1000 * kv / 120 / (1 if "delta" in name else 3**0.5)
    path = small(
        f"new {REGULATED[name]} kvas=[5000 5000] wdg=2 numtaps=400\n"
        f"new regcontrol.r transformer=r winding=2 vreg=121 band=0.2 ptratio={ptratio} ctprim=300 r=3 x=5 ptphase=2\n"
        f"new load.c phases=1 bus1=c.1.2 kv={kv} kw=600\nnew load.d bus1=c conn=delta kv={kv} kw=400"
    )
    feeder, oracle = pydsse.load_feeder(path), reference(path)
    (regulator,) = feeder.regulators
    element = feeder.elements[regulator.element]
    sensed = Product(feeder.sensed_currents(regulator), feeder.state)
    amps = sensed(feeder.voltages[None], feeder.state[None])[0]
    np.testing.assert_allclose(amps, oracle.currents(element.name).reshape(2, -1)[1, :3], atol=1e-4)
    volts = np.append(feeder.voltages, 0)[np.array(regulator.ends)] @ [1, -1]
    assert abs(volts[1] / ptratio + (3 + 5j) * amps[1] / 300) == pytest.approx(121, abs=0.1)

    oracle.run("set controlmode=off", f"edit {element.name} wdg=2 tap=0.96", "solve")
    amps = sensed(oracle.voltages(feeder.nodes)[None], np.array([[0.96]]))[0]
    np.testing.assert_allclose(amps, oracle.currents(element.name).reshape(2, -1)[1, :3], atol=1e-4)


def test_every_setting_of_a_regulator_and_a_capacitor_control_is_kept(opendss):
    of_regulator = {
        "winding": 2,
        "tapwinding": 2,
        "vreg": 123,
        "band": 2.5,
        "ptratio": 61,
        "ctprim": 150,
        "r": 1,
        "x": 2,
        "ptphase": "min",
        "ldc_z": 3,
        "vlimit": 130,
        "remoteptratio": 59,
        "reversible": True,
        "cogen": True,
        "revvreg": 119,
        "revband": 4,
        "revr": 5,
        "revx": 6,
        "rev_z": 7,
        "revthreshold": 55,
        "revneutral": True,
        "delay": 31,
        "tapdelay": 3,
        "revdelay": 65,
        "inversetime": True,
        "maxtapchange": 4,
    }
    of_capacitor = {
        "type": "kvar",
        "terminal": 2,
        "onsetting": 900,
        "offsetting": -900,
        "ptratio": 62,
        "ctratio": 70,
        "ptphase": 3,
        "ctphase": "avg",
        "voltoverride": True,
        "vmin": 100,
        "vmax": 140,
        "pctminkvar": 40,
        "delay": 20,
        "delayoff": 25,
        "deadtime": 200,
    }

    def written(settings):
        return " ".join(f"{key}={value}" for key, value in settings.items())

    feeder = pydsse.load_feeder(
        small(
            "new transformer.r buses=[b c] kvs=[12.47 12.47]\nnew line.far bus1=c bus2=d\n"
            "new capacitor.k bus1=d kv=12.47 kvar=100 conn=delta\nmakebuslist\n"
            f"new regcontrol.r transformer=r {written(of_regulator)}\n"
            "new regcontrol.far transformer=r winding=2 bus=d.2 enabled=no\n"
            f"new capcontrol.k capacitor=k element=line.far {written(of_capacitor)} vbus=c"
        )
    )
    (local, remote), (switching,), node = feeder.regulators, feeder.capacitor_controls, feeder.node_index
    assert {key: getattr(local, key) for key in of_regulator} == of_regulator
    assert {key: getattr(switching, key) for key in of_capacitor} == of_capacitor
    assert (local.active, remote.active, remote.bus, remote.remote_ends) == (
        True,
        False,
        "d",
        ((node["d.2"], -1),),
    )
    assert [feeder.controls[each.control] for each in (local, switching)] == [
        "tap:transformer.r",
        "status:capacitor.k",
    ]
    assert (switching.monitored, switching.ends[2]) == ("line.far", (node["d.3"], node["d.1"]))
    assert switching.vbus_nodes == (node["c.1"], node["c.2"], node["c.3"])
