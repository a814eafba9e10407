"""The native power flow against OpenDSS."""

import warnings

import numpy as np
import pytest
from opendss_reference import PUBLIC, round_off, small, worst_pu

import pydsse

LOAD_MODELS = [
    *(f"model={k}" for k in range(1, 8)),
    "model=4 cvrwatts=0.8 cvrvars=3",
    "model=4 cvrwatts=0 cvrvars=2.4",
    "model=8 zipv=[0.3 0.3 0.4 0.5 -0.2 0.7 0]",
    "model=8 zipv=[0.3 0.3 0.4 0.5 -0.2 0.7 0.716]",
    "model=8 zipv=[0.3 0.3 0.3 1.2 0 0 0.35]",
    "model=1 vminpu=0.4",
    "model=1 vminpu=0 vlowpu=0 vmaxpu=2",
    "model=5 vminpu=0.8 vlowpu=0.2",
]
SOURCES = [
    *(f"generator.x kw=200 kvar=80 model={k}" for k in (1, 2, 4, 5, 7)),
    "pvsystem.x pmpp=200 kva=250 irradiance=0.9 pf=0.95",
    "pvsystem.x pmpp=200 kva=250 irradiance=0.9 kvar=-40 model=2",
    "pvsystem.x pmpp=200 kva=250 irradiance=0.9 pf=0.95 limitcurrent=yes",
    "storage.x kwrated=200 kva=250 kwhrated=800 %stored=50 state=discharging pf=0.9",
    "storage.x kwrated=200 kva=250 kwhrated=800 %stored=50 state=charging",
    "storage.x kwrated=200 kva=250 kwhrated=800 %stored=50",
]
CONNECTIONS = [
    "bus1=b.2 phases=1 kv=7.2",
    "bus1=b.1.3 phases=1 kv=12.47",
    "bus1=b.2.3 phases=1 kv=12.47 conn=delta",
    "bus1=b.1.2 phases=2 kv=12.47",
    "bus1=b.1.2.3 phases=2 kv=12.47 conn=delta",
    "bus1=b phases=3 kv=12.47",
    "bus1=b phases=3 kv=12.47 conn=delta",
]
REGIONS = (1.0, 1.15, 0.7, 0.4)  # inside the band, above, below, and below vlowpu
SPLIT_PHASE = """new transformer.can phases=1 windings=3 buses=[b.1 s.1.0 s.0.2] kvs=[7.2 0.12 0.12] kvas=[50 50 50]
~ %rs=[0.6 1.2 1.2] xhl=2 xht=2 xlt=1.4 %imag=0.5 %noloadloss=0.2
new load.leg bus1=s.1 phases=1 kv=0.12 kw=8 pf=0.95
new load.both bus1=s.1.2 phases=1 kv=0.24 kw=12 pf=0.9
new load.legs bus1=s.1.2 phases=2 kv=0.208 kw=6 pf=0.9"""
FAR_LOAD = "new load.far bus1=b kv=12.47 kw=900 kvar=400\n"
CIRCUITS = {
    "floating wye": "new load.x bus1=b.1.2.3.4 kv=12.47 kw=500 kvar=100 model=2\nnew load.y bus1=b.1 phases=1 kv=7.2 kw=300",
    "neutral through a reactor": "new load.x bus1=b.1.4 phases=1 kv=7.2 kw=100\nnew reactor.n bus1=b.4 phases=1 r=5 x=1",
    "split phase": SPLIT_PHASE,
    "floating delta": "new transformer.t buses=[b d] conns=[delta delta] kvs=[12.47 0.48] kvas=[500 500] xhl=4\n"
    "new load.x bus1=d.1.2 phases=1 conn=delta kv=0.48 kw=90\nnew load.y bus1=d conn=delta kv=0.48 kw=150",
    "mesh": FAR_LOAD + "new line.loop bus1=src bus2=b linecode=wire length=4 units=km",
    "second source": FAR_LOAD + "new vsource.two bus1=b basekv=12.47 pu=1.01 angle=-1 mvasc3=50 mvasc1=40",
    "current source": "new isource.i bus1=b amps=20 angle=-30\nnew isource.j bus1=a.2 phases=1 amps=5",
    "stiff switch": "new line.sw bus1=b bus2=c switch=yes r1=1e-5 r0=1e-5 x1=0 x0=0 c1=0 c0=0\n"
    "new load.x bus1=c kv=12.47 kw=900 kvar=400",
    "fault": "new fault.f bus1=b.1 phases=1 r=200",
    "series reactor and capacitor": "new reactor.r bus1=b bus2=c r=0.1 x=2\nnew capacitor.s bus1=c bus2=d kv=1 kvar=900\n"
    "new load.x bus1=d kv=12.47 kw=900",
    "floating capacitor": FAR_LOAD + "new capacitor.c bus1=b bus2=b.4.4.4 kv=12.47 kvar=600",
    "autotransformer": "new autotrans.t phases=3 windings=2 buses=[b c] conns=[s w] kvs=[12.47 4.16] kvas=[2000 2000] xhx=4\n"
    "new load.x bus1=c kv=4.16 kw=500",
    "negative and empty loads": "new load.x bus1=b kv=12.47 kw=-400 kvar=50\nnew load.y bus1=b.1 phases=1 kv=7.2 kw=0 kvar=0",
    "ideal source": FAR_LOAD + "edit vsource.source r1=0 x1=1e-7 r0=0 x0=1e-7",
    "fuse and recloser": FAR_LOAD + "new fuse.f monitoredobj=line.two ratedcurrent=200\n"
    "new recloser.r monitoredobj=line.one phasetrip=800 groundtrip=400",
    "meters": FAR_LOAD
    + "new energymeter.m element=line.one\nnew monitor.m element=line.one\nnew sensor.s element=line.one",
}
SET_POINTS = {
    "loadmult": "".join(
        f"new load.{status}{model} bus1=b kv=12.47 kw=100 kvar=50 status={status} model={model}\n"
        for status in ("variable", "fixed", "exempt")
        for model in range(1, 8)
    )
    + "set loadmult=0.6",
    "genmult": "new generator.g bus1=b kv=12.47 kw=300 kvar=90\nnew generator.f bus1=b kv=12.47 kw=100 status=fixed\n"
    "new generator.q bus1=b kv=12.47 kw=100 kvar=40 model=4\nset genmult=0.5",
    "allocation factor": "new load.x bus1=b kv=12.47 xfkva=1000 allocationfactor=0.37 pf=0.9",
    "allocation factors": "new load.x bus1=b kv=12.47 xfkva=1000 pf=0.9\nset allocationfactors=0.7",
    "allocateloads": "new load.x bus1=b kv=12.47 xfkva=1000 pf=0.9\n"
    "new energymeter.m element=line.one peakcurrent=[60 60 60]\nsolve\nallocateloads",
    "billed energy": "new load.x bus1=b kv=12.47 kwh=90000 kwhdays=30 cfactor=3 pf=0.95",
    "kva": "new load.x bus1=b kv=12.47 kva=700 pf=-0.9",
    "growth": FAR_LOAD + "set %growth=5 year=4",
    "admittance load model": FAR_LOAD + "new generator.g bus1=b kv=12.47 kw=300\nset loadmodel=admittance",
    "shape in kW": "new loadshape.s npts=3 interval=1 mult=[100 400 200] useactual=yes\n"
    "new load.x bus1=b kv=12.47 kw=50 pf=0.9 yearly=s",
    "left in yearly mode": "new loadshape.s npts=3 interval=1 mult=[0.2 0.4 0.3]\n"
    "new load.x bus1=b kv=12.47 kw=500 yearly=s\nnew pvsystem.p bus1=b kv=12.47 pmpp=200 kva=200 yearly=s\n"
    "set mode=yearly number=2\nsolve",
    "clipped PV": "new pvsystem.p bus1=b kv=12.47 pmpp=300 kva=250 irradiance=1 pf=0.9",
    "PV below cut-in": "new pvsystem.p bus1=b kv=12.47 pmpp=300 kva=300 irradiance=0.05 kvar=30",
    "PV with curves": "new xycurve.pt npts=3 xarray=[0 25 100] yarray=[1.2 1 0.6]\n"
    "new xycurve.eff npts=3 xarray=[0.1 0.4 1] yarray=[0.86 0.93 0.97]\n"
    "new pvsystem.p bus1=b kv=12.47 pmpp=300 kva=330 irradiance=0.8 temperature=50 p-tcurve=pt effcurve=eff",
    "dispatched generator": "new generator.g bus1=b kv=12.47 kw=300 dispmode=loadlevel dispvalue=2",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_feeders_under_random_loading(public_data, reference, name):
    path = public_data / "feeders" / PUBLIC[name]
    with warnings.catch_warnings(action="ignore"):
        feeder = pydsse.load_feeder(path)
    assert feeder.unmodelled == ()
    oracle, nominal = reference(path), feeder.nominal_power
    oracle.run("set controlmode=off")
    p, q = np.random.default_rng(1).uniform(0.5, 1.2, (2, 3, len(nominal)))
    power = np.where(feeder.loads, nominal.real * p + 1j * nominal.imag * q, nominal)
    for set_points, voltages in zip(power, pydsse.power_flow(feeder, power), strict=True):
        oracle.set_power(feeder.devices, set_points)
        oracle.solve()
        assert worst_pu(feeder, voltages, oracle.voltages(feeder.nodes)) < 1e-6


def check_regions(reference, path):
    feeder, oracle = pydsse.load_feeder(path), reference(path)
    found = pydsse.power_flow(feeder, np.tile(feeder.nominal_power, (4, 1)), source=REGIONS)
    for source, voltages in zip(REGIONS, found, strict=True):
        oracle.run(f"edit vsource.source pu={1.02 * source}")
        oracle.solve()
        assert worst_pu(feeder, voltages, oracle.voltages(feeder.nodes)) < 1e-7, source


@pytest.mark.parametrize("model", LOAD_MODELS)
def test_loads_in_every_connection_and_voltage_region(reference, model):
    loads = (f"new load.x{k} {where} kw=90 kvar=40 {model}" for k, where in enumerate(CONNECTIONS))
    check_regions(reference, small("\n".join(loads)))


@pytest.mark.parametrize("source", SOURCES)
def test_generators_pv_and_storage_in_every_connection_and_voltage_region(reference, source):
    name, rating = source.split(" ", 1)
    check_regions(
        reference, small("\n".join(f"new {name}{k} {where} {rating}" for k, where in enumerate(CONNECTIONS)))
    )


@pytest.mark.parametrize("name", CIRCUITS)
def test_circuits_under_random_loading(reference, name):
    path = small(CIRCUITS[name])
    feeder, oracle = pydsse.load_feeder(path), reference(path)
    power = feeder.nominal_power * np.random.default_rng(2).uniform(0.3, 1.8, len(feeder.devices))
    oracle.set_power(feeder.devices, power)
    oracle.solve()
    voltages = pydsse.power_flow(feeder, power, tolerance=1e-10)
    assert worst_pu(feeder, voltages, oracle.voltages(feeder.nodes)) < 1e-6
    assert np.abs(np.delete(feeder.admittance @ voltages, feeder.ports)).max(initial=0) < round_off(feeder)


@pytest.mark.parametrize("name", SET_POINTS)
def test_set_points_are_what_opendss_draws(reference, name):
    path = small(after=SET_POINTS[name])
    feeder, oracle = pydsse.load_feeder(path), reference(path)
    drawn = [oracle.powers(device).sum() for device in feeder.devices]
    np.testing.assert_allclose(feeder.drawn_power, drawn, atol=1e-4)
    voltages = pydsse.power_flow(feeder, feeder.nominal_power)
    assert worst_pu(feeder, voltages, oracle.voltages(feeder.nodes)) < 1e-7


CONTROLLED = """new transformer.reg phases=1 buses=[b.1 c.1] kvs=[7.2 7.2] kvas=[2000 2000] xhl=0.1 %imag=0.3
new regcontrol.reg transformer=reg winding=2 vreg=124 band=2 ptratio=60
new load.c bus1=c.1 phases=1 kv=7.2 kw=300
new capacitor.bank bus1=b kv=12.47 numsteps=3 kvar=[300 200 100] states=[1 1 0]
new capacitor.off bus1=a kv=12.47 kvar=300 conn=delta states=[0]
new line.sw bus1=b bus2=d switch=yes
new load.d bus1=d kv=12.47 kw=500
new line.tie bus1=src bus2=d switch=yes
open line.tie 2"""
STATES = [
    ({"tap:transformer.reg": 0.9375}, ["edit transformer.reg wdg=2 tap=0.9375"]),
    ({"status:capacitor.bank": 3}, ["edit capacitor.bank states=[1 1 1]"]),
    ({"status:capacitor.bank": 1}, ["edit capacitor.bank states=[1 0 0]"]),
    ({"status:capacitor.bank": 0}, ["edit capacitor.bank states=[0 0 0]"]),
    ({"status:capacitor.off": 1}, ["edit capacitor.off states=[1]"]),
    ({"status:line.tie": 1}, ["close line.tie 2"]),
    ({"status:line.tie": 1, "status:line.sw": 0}, ["close line.tie 2", "open line.sw 1"]),
    ({"status:line.sw": 0}, ["open line.sw 1"]),
]


def test_each_snapshot_has_its_own_state(reference):
    path = small(CONTROLLED)
    feeder = pydsse.load_feeder(path)
    states = np.tile(feeder.state, (len(STATES), 1))
    for state, (changes, _) in zip(states, STATES, strict=True):
        state[[feeder.controls.index(name) for name in changes]] = list(changes.values())
    found = pydsse.power_flow(feeder, np.tile(feeder.nominal_power, (len(STATES), 1)), state=states)
    for voltages, (_, commands) in zip(found, STATES, strict=True):
        oracle = reference(path)
        oracle.run("set controlmode=off", *commands)
        oracle.solve()
        assert worst_pu(feeder, voltages, oracle.voltages(feeder.nodes)) < 1e-7, commands


@pytest.mark.parametrize(
    "island",
    [
        "new load.dead bus1=typo kv=12.47 kw=100",
        "new load.dead bus1=typo kv=12.47\nnew pvsystem.p bus1=typo kv=12.47 limitcurrent=yes",
        "new load.dead bus1=typo kv=12.47\nnew generator.g bus1=typo kv=12.47 model=7",
        "new line.sw bus1=b bus2=typo switch=yes\nopen line.sw 1\nnew load.dead bus1=typo kv=12.47 kw=100 conn=delta",
        "new line.far bus1=typo bus2=typo2 c1=0 c0=0\nnew load.dead bus1=typo2.1 phases=1 kv=7.2 kw=100",
        "new line.sw bus1=b bus2=typo enabled=no\nnew transformer.t buses=[typo typo2] kvs=[12.47 0.48]\n"
        "new load.dead bus1=typo2 kv=0.48 kw=100\nnew pvsystem.dead bus1=typo2 kv=0.48 pmpp=50",
    ],
)
def test_a_dead_island_stays_at_zero_and_leaves_the_rest_alone(reference, island):
    oracle = reference(small())
    with pytest.warns(pydsse.PydsseWarning, match=r"no source reaches typo.*load\.dead"):
        feeder = pydsse.load_feeder(small(island))
    dead = np.char.startswith(feeder.nodes, "typo")
    voltages = pydsse.power_flow(feeder, feeder.nominal_power)
    assert (feeder.energised == ~dead).all()
    assert (voltages[dead] == 0).all()
    np.testing.assert_allclose(voltages[~dead], oracle.voltages(np.array(feeder.nodes)[~dead]), rtol=1e-6)


def test_round_off_in_a_floating_system_is_no_missing_model(reference):
    path = small(
        "new transformer.t buses=[b d] conns=[wye delta] kvs=[12.47 0.48] kvas=[500 500]\n"
        "new line.sw bus1=d bus2=e switch=yes r1=1e-3 r0=1e-3 x1=0 x0=0 c1=0 c0=0\n"
        "new load.x bus1=e conn=delta kv=0.48 kw=200"
    )
    with pytest.warns(pydsse.PydsseWarning, match="round-off limits the voltage"):
        feeder = pydsse.load_feeder(path)
    found, expected = pydsse.power_flow(feeder, feeder.nominal_power), reference(path).voltages(feeder.nodes)
    pairs = feeder.supply.pairs.ends
    np.testing.assert_allclose(found[pairs] @ [1, -1], expected[pairs] @ [1, -1], rtol=1e-6)


def test_of_two_solutions_at_a_band_edge_it_takes_the_one_that_opendss_reaches_from_the_base_case(reference):
    path = small("new load.x bus1=b kv=12.47 kw=3000 kvar=2000 model=4 cvrwatts=0.8 cvrvars=3 vminpu=0.95")
    feeder, oracle = pydsse.load_feeder(path), reference(path)
    powers = feeder.nominal_power * np.linspace(1.4, 0.8, 25)[:, None]
    from_above, from_below = [], []
    oracle.set_power(feeder.devices, 2 * feeder.nominal_power)
    oracle.solve()
    for power, voltages in zip(powers, pydsse.power_flow(feeder, powers), strict=True):
        for errors, each in ((from_above, reference(path)), (from_below, oracle)):
            each.set_power(feeder.devices, power)
            each.solve()
            errors.append(worst_pu(feeder, voltages, each.voltages(feeder.nodes)))
    assert max(from_above) < 1e-7 < 1e-3 < max(from_below)


@pytest.mark.parametrize(
    "behind",
    [
        "new line.far bus1=c bus2=d c1=0 c0=0",
        "new line.far bus1=c bus2=d c1=0 c0=0\nnew load.d bus1=d kv=12.47 conn=delta kw=100",
        "new generator.g bus1=c kv=12.47 kw=100\nnew load.c bus1=c kv=12.47 kw=90",
    ],
)
def test_a_state_can_cut_off_an_island_or_feed_it(opendss, behind):
    switch = f"new line.sw bus1=b bus2=c switch=yes\n{behind}"
    closed = pydsse.load_feeder(small(switch))
    with pytest.warns(pydsse.PydsseWarning, match="no source reaches"):
        opened = pydsse.load_feeder(small(switch, "open line.sw 1"))
    for start, status, end in ((opened, 1, closed), (closed, 0, opened)):
        assert (
            worst_pu(closed, pydsse.power_flow(start, start.nominal_power, state=[status]), end.voltages)
            < 1e-7
        )
