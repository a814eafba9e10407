"""Scenarios: what the devices, the source and the meters do in a generated dataset."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from opendss_reference import PUBLIC, small, worst_pu, write

import pydsse
from pydsse import generate
from pydsse.bench.timing import using_threads
from pydsse.metering.measure import measure

STILL = {"controls": "frozen", "source_drift": 0}


def table(dataset):
    return pd.read_parquet(dataset.path / "readings.parquet").set_index("time")


def test_the_uniform_protocol():
    data = generate("ieee37", scenario="uniform", sensors="injections")
    feeder, truth = data.feeder, data.truth
    assert (data.steps, data.test) == (10_000, slice(8000, 10_000))
    scales = truth.power.view(float) / feeder.nominal_power.view(float)
    np.testing.assert_allclose([scales.min(0), scales.max(0)], [[0.8] * 60, [1.2] * 60], atol=1e-3)
    assert np.abs(np.corrcoef(scales.T) - np.eye(60)).max() < 0.05
    assert (truth.source == 1).all()
    assert (truth.state == feeder.state).all()
    drawn, readings = -truth.voltages * (feeder.admittance @ truth.voltages.T).T.conj() / 1000, table(data)
    assert len(readings.columns) == 2 * 117
    np.testing.assert_allclose(readings[[f"p:{node}" for node in feeder.nodes]], drawn.real, atol=1e-3)
    np.testing.assert_allclose(readings[[f"q:{node}" for node in feeder.nodes]], drawn.imag, atol=1e-3)
    assert (readings["p:sourcebus.1"] < 0).all()


def test_made_up_series_have_days_weeks_and_customers():
    data = generate("ieee123", controls="frozen")
    assert data.steps == 3580
    assert (np.diff(table(data).index) == pd.Timedelta("15min")).all()
    shares = pd.DataFrame(data.truth.power.real / data.feeder.nominal_power.real, table(data).index)
    total = shares.mean(axis=1)
    assert 0.2 < total.min() < total.max() < 1.2
    assert total.between_time("17:00", "20:00").mean() > 1.5 * total.between_time("01:00", "04:00").mean()
    mornings = total.between_time("07:00", "08:00")
    assert (
        mornings[mornings.index.day_of_week >= 5].mean()
        < 0.95 * mornings[mornings.index.day_of_week < 5].mean()
    )
    between = np.corrcoef(shares.T)[np.triu_indices(shares.shape[1], 1)]
    assert 0.3 < np.median(between) < between.max() < 0.99


def test_hybrid_metering_and_its_noise(series13):
    sensors = series13.readings.sensors
    names, clean = sensors.channels.names, measure(sensors.channels, series13.truth)
    assert {"p:sourcebus.1", "q:sourcebus.3", "v:sourcebus.1"} <= set(names)
    assert 0.7 * 15 < sum(name.startswith("p:load.") for name in names) < 15
    assert 2 <= sensors.channels.of("vang").sum() < sensors.channels.of("v").sum() < 20
    scores = (series13.readings.values - clean) / sensors.sigma(clean)
    np.testing.assert_allclose(scores.std(axis=0), 1, atol=0.15)
    assert abs(scores.mean()) < 0.03


def test_rooftop_pv_sends_power_backwards_by_day():
    plain, sunny = (generate("ieee13", steps=400, start=17_000, pv=pv, **STILL) for pv in (0, 1.5))
    head = table(sunny).filter(like="p:sourcebus").sum(axis=1)
    assert head.between_time("10:00", "14:00").max() > 0
    night = table(sunny).index.hour < 4
    np.testing.assert_array_equal(sunny.truth.power[night], plain.truth.power[night])
    assert table(sunny).index[0] == pd.Timestamp("2025-01-01") + pd.Timedelta("15min") * 17_000


def test_the_source_wanders_slowly():
    data = generate("ieee13", controls="frozen", source_drift=0.01)
    source = data.truth.source
    assert source.std() == pytest.approx(0.01, rel=0.2)
    assert np.corrcoef(source[1:], source[:-1])[0, 1] > 0.85
    np.testing.assert_allclose(np.abs(data.truth.voltages[:, 0] / data.feeder.voltages[0]), source, atol=1e-3)


@pytest.mark.parametrize(
    ("gaps", "together", "lasting"), [("reading", 0, 0), ("meter", 1, 0), ("outage", 1, 1)]
)
def test_gaps(gaps, together, lasting):
    readings = table(generate("ieee13", missing=0.3, gaps=gaps, **STILL))
    p, q = (readings.filter(regex=f"^{part}:load").isna().to_numpy() for part in "pq")
    assert p.mean() == pytest.approx(0.3, abs=0.04)
    assert q[p].mean() == pytest.approx(1 if together else 0.3, abs=0.03)
    assert p[1:][p[:-1]].mean() == pytest.approx(0.95 if lasting else 0.3, abs=0.03)


def test_a_seed_fixes_the_data_at_any_thread_count():
    def files(threads, seed):
        with using_threads(threads):
            data = generate("ieee34", steps=2100, controls="frozen", pv=0.3, missing=0.1, seed=seed)
        return [(data.path / name).read_bytes() for name in ("readings.parquet", "voltages.npy")]

    assert files(1, 5) == files(3, 5)
    assert all(a != b for a, b in zip(files(1, 5), files(1, 6), strict=True))


def test_progress_reaches_the_end_and_an_interruption_leaves_nothing():
    calls = []
    generate("ieee13", steps=5000, progress=lambda *call: calls.append(call[1:]), out="whole", **STILL)
    assert calls == sorted(calls)
    assert calls[-1] == (5000, 5000)

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        generate("ieee13", progress=interrupt, out="part", **STILL)
    assert [path.name for path in Path().iterdir()] == ["whole"]


SHAPES = """new loadshape.p npts=6 interval=1 mult=[0.3 0.5 1 0.8 0 0.4]
new loadshape.pq npts=4 interval=1 mult=[0.3 0.5 1 0.8] qmult=[0.9 0.1 0.4 0.6]
new loadshape.kw npts=6 interval=1 mult=[100 400 200 50 80 90] useactual=yes
new loadshape.kva npts=6 interval=1 mult=[100 400 200 50 80 90] qmult=[5 10 80 20 30 40] useactual=yes
new loadshape.fast npts=12 minterval=30 mult=[0.3 0.5 1 0.8 0.2 0.4 0.6 0.7 0.1 0.9 0.35 0.55]
new loadshape.uneven npts=4 interval=0 hour=[1 2 3 6] mult=[0.3 0.5 1 0.4]
new tshape.t npts=6 interval=1 temp=[10 25 60 45 30 20]
new xycurve.pt npts=3 xarray=[0 25 100] yarray=[1.2 1 0.6]
new load.shaped bus1=a kv=12.47 kw=100 yearly=p
"""
X = "new load.x bus1=b kv=12.47 kw=500 kvar=200"
G = "new generator.x bus1=b kv=12.47 kw=500 kvar=200"
PV = "new pvsystem.x bus1=b kv=12.47 pmpp=500 kva=450"
SHAPED = [
    *(f"{X} yearly={shape}" for shape in ("p", "pq", "kw", "kva", "fast", "uneven")),
    *(
        f"{X} yearly={shape} status={status}\nset loadmult=0.7"
        for shape in ("p", "kw")
        for status in ("variable", "fixed")
    ),
    f"{X} daily=pq",
    f"{X} yearly=p model=6",
    f"{X} yearly=pq model=7",
    f"{X} yearly=kva\nset year=3",
    f"{X} yearly=p model=4 cvrwatts=0.8 cvrvars=3",
    "new load.x bus1=b kv=12.47 kw=500 pf=0.9 yearly=kw",
    "new load.x bus1=b kv=12.47 xfkva=900 allocationfactor=0.6 pf=0.9 yearly=p",
    *(f"{G} yearly={shape}" for shape in ("p", "pq", "kw", "kva")),
    f"{G} yearly=p model=4",
    f"{G} yearly=p\nset genmult=0.5",
    f"{PV} yearly=p pf=0.95",
    f"{PV} yearly=p irradiance=0.8 kvar=50 p-tcurve=pt tyearly=t",
    f"new loadshape.sun npts=2 interval=1 mult=[0.4 0.9]\n{PV} yearly=sun p-tcurve=pt tyearly=t",
    f"{PV} duty=fast irradiance=0\n{X} duty=fast",
    f"new loadshape.one npts=1 mult=0.5 sinterval=1\n{X} yearly=one",
]


def check_yearly_mode(data, oracle, start=0):
    oracle.run(f"set mode=yearly number=1 stepsize={data.hours}h controlmode=off tolerance=1e-10")
    oracle.dss.Solution.DblHour(start * data.hours)
    for step, voltages in enumerate(data.truth.voltages):
        oracle.solve()
        assert worst_pu(data.feeder, voltages, oracle.voltages(data.feeder.nodes)) < 1e-6, step


@pytest.mark.parametrize("device_text", SHAPED)
def test_own_shapes_follow_opendss_yearly_mode(reference, device_text):
    path = small(SHAPES + device_text)
    check_yearly_mode(generate(path, start=2, **STILL), reference(path), 2)


@pytest.mark.parametrize(
    ("name", "start", "minutes"), [("smartds", 8640, 15), ("ieee123-pv", 44, 15), ("low-voltage", 560, 1)]
)
def test_public_shapes_follow_opendss_yearly_mode(public_data, reference, name, start, minutes):
    path = public_data / "feeders" / PUBLIC[name]
    data = generate(path, steps=4, start=start, **STILL)
    assert data.hours == pytest.approx(minutes / 60)
    check_yearly_mode(data, reference(path), start)


def test_repeating_shapes_are_pointed_out(opendss):
    with pytest.warns(pydsse.PydsseWarning, match="repeat after 6 steps"):
        power = generate(small(SHAPES), steps=12, **STILL).truth.power
    np.testing.assert_array_equal(power[:6], power[6:])


def test_constant_shapes_are_no_time_series(opendss):
    data = generate(small(f"new loadshape.one npts=1 mult=1\n{X} yearly=one"), **STILL)
    assert (data.steps, data.hours) == (3580, 0.25)
    assert data.truth.power.std(axis=0).min() > 20


def test_duty_cycles_serve_where_there_are_no_other_shapes(opendss):
    data = generate(small(f"new loadshape.d npts=3 sinterval=1 mult=[1 0.5 0.2]\n{X} duty=d"), **STILL)
    assert data.hours * 3600 == pytest.approx(1)
    assert data.truth.power[:, 1].real.tolist() == [500, 250, 100]


def test_a_source_shape_is_pointed_out(opendss):
    with pytest.warns(pydsse.PydsseWarning, match=r"shape of vsource\.source is not followed"):
        generate(small(SHAPES + "edit vsource.source yearly=p"), **STILL)


PROFILES = """time,p:Load.671,P:load.611,q:Load.611,kwh:load.645
2024-03-01 00:00,100,10,1,5
2024-03-01 00:30,200,20,2,6
2024-03-01 01:00,0,-30,3,7
"""


def test_a_profiles_table():
    with pytest.warns(pydsse.PydsseWarning, match="kept at nominal power"):
        data = generate("ieee13", profiles=write("p.csv", PROFILES), start=1, **STILL)
    power = dict(zip(data.feeder.devices, data.truth.power.T, strict=True))
    np.testing.assert_allclose(power["load.671"], [200 * (1 + 660j / 1155), 0])
    np.testing.assert_allclose(power["load.611"], [20 + 2j, -30 + 3j])
    np.testing.assert_allclose(power["load.645"].real, [12, 14])
    np.testing.assert_allclose(power["load.646"], 230 + 132j)
    assert table(data).index.strftime("%d %H:%M").tolist() == ["01 00:30", "01 01:00"]


@pytest.mark.filterwarnings("ignore::pydsse.PydsseWarning")
@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (PROFILES, {"steps": 4}, "3 rows, too few"),
        (PROFILES, {"start": 3}, "3 rows, too few"),
        (PROFILES.replace("200", ""), {}, r"p:load\.671 has no value at 2024-03-01 00:30"),
        (PROFILES.replace("p:Load.671", "v:671.1"), {}, r"not v:671\.1"),
        (PROFILES.replace("Load.671", "Load.6711"), {}, r"nearest is p:load\.671"),
        (PROFILES.replace("load.645", "load.611"), {}, "both the power and the energy"),
        (PROFILES.replace("200", "2e6"), {}, "unit"),
    ],
)
def test_bad_profiles(text, options, message):
    with pytest.raises(pydsse.InputError, match=message):
        generate("ieee13", profiles=write("p.csv", text), out="data", **options, **STILL)
    assert not Path("data").exists()


def test_profiles_in_watts_are_pointed_out(opendss):
    with pytest.warns(pydsse.PydsseWarning, match="check that their unit is kW"):
        generate(small(), profiles=write("p.csv", "time,p:load.base\n2024-03-01 00:00,9000\n"), **STILL)


def test_iowa_follows_its_smart_meters(public_data, opendss):
    folder = public_data / "feeders" / "iowa240"
    with warnings.catch_warnings(action="ignore"):
        data = generate(
            folder / "Master.dss",
            profiles=folder / "loads-2017.csv.gz",
            sensors=folder / "sensors.csv",
            start=2160,
            steps=24,
        )
    given = pd.read_csv(folder / "loads-2017.csv.gz", index_col="time", skiprows=range(1, 2161), nrows=24)
    columns = [data.feeder.devices.index(name.lower()[2:]) for name in given.columns]
    np.testing.assert_allclose(data.truth.power.real[:, columns], given)
    assert (table(data).index == pd.to_datetime(given.index)).all()


def test_a_script_that_changed_since_loading_is_refused(opendss):
    feeder = pydsse.load_feeder(small(X))
    for changed in (G, X + " kw=900"):
        small(changed)
        with pytest.raises(pydsse.InputError, match=r"small\.dss has changed"):
            generate(feeder)
