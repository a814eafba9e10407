"""Reading an OpenDSS model: the right answer, or a message that names the element."""

import dataclasses
import gc
from pathlib import Path

import numpy as np
import pytest
from opendss_reference import BASES, PUBLIC, TRUNK, round_off, small, worst_pu, write

import pydsse
from pydsse.opendss import builtin
from pydsse.opendss.reader import read_feeder

REGULATOR = """new transformer.reg buses=[b c] kvs=[12.47 12.47] kvas=[5000 5000] xhl=0.1
new regcontrol.reg transformer=reg winding=2 vreg=126 ptratio=60 band=2
new load.c bus1=c kv=12.47 kw=1500"""


@pytest.mark.parametrize(
    "extra",
    [
        "new fault.f bus1=b.1 phases=1 r=100",
        "new line.spare bus1=src bus2=b enabled=no\nnew capacitor.c bus1=b kv=12.47 kvar=300",
        "new line.sw bus1=src bus2=b\nopen line.sw 2 1",
        "new transformer.t buses=[b c] conns=[delta wye] kvs=[12.47 0.48]\nsolve\nedit transformer.t wdg=2 tap=1.05",
        REGULATOR,
    ],
)
def test_y_is_the_network_alone_as_it_stands_after_the_last_edit(reference, extra):
    path = small(after=extra)
    feeder, oracle = pydsse.load_feeder(path), reference(path)
    np.testing.assert_allclose(feeder.admittance.toarray(), oracle.admittance(feeder.nodes), atol=1e-9)
    assert worst_pu(feeder, feeder.voltages, oracle.voltages(feeder.nodes)) < 1e-9
    assert np.abs(np.delete(feeder.admittance @ feeder.voltages, feeder.ports)).max() < round_off(feeder)


def test_names_units_and_signs(opendss):
    feeder = pydsse.load_feeder(
        small("New Generator.G1 bus1=B kv=12.47 kw=200 kvar=50\nnew load.off bus1=b enabled=no")
    )
    assert feeder.nodes == tuple(f"{bus}.{k}" for bus in ("src", "a", "b") for k in (1, 2, 3))
    assert dict(zip(feeder.devices, feeder.nominal_power, strict=True)) == {
        "load.base": 300 + 100j,
        "generator.g1": -200 - 50j,
    }
    np.testing.assert_allclose(feeder.base_volts, 12470 / 3**0.5)
    with pytest.raises(ValueError, match="read-only"):
        feeder.nominal_power[0] = 0


def test_regulators_are_settled(reference):
    path = small(REGULATOR)
    feeder = pydsse.load_feeder(path)
    assert feeder.controls == ("tap:transformer.reg",)
    assert feeder.state[0] == reference(path).tap("reg") > 1.02


def test_an_opened_load_draws_nothing(reference):
    oracle = reference(small())
    feeder = pydsse.load_feeder(small("new load.x bus1=b kv=12.47 kw=2000", "solve\nopen load.x 1"))
    assert feeder.devices == ("load.base",)
    assert worst_pu(feeder, feeder.voltages, oracle.voltages(feeder.nodes)) < 1e-9


def test_a_load_outside_its_band_keeps_its_set_point(opendss):
    feeder = pydsse.load_feeder(small("edit vsource.source pu=0.85"))
    assert feeder.nominal_power[0] == 300 + 100j
    assert 200 < feeder.drawn_power[0].real < 270


@pytest.mark.parametrize("bases", ["", "set voltagebases=[12.47]\ncalcvoltagebases"])
def test_missing_voltage_bases_come_from_the_ratings(opendss, bases):
    low = "new transformer.t buses=[b c] kvs=[12.47 0.48]\nnew transformer.u phases=1 buses=[b.1 d.1] kvs=[7.2 0.24]\n"
    feeder = pydsse.load_feeder(write("bare.dss", TRUNK + low + bases))
    base = dict(zip(feeder.nodes, feeder.base_volts, strict=True))
    assert [base["b.1"], base["c.2"], base["d.1"]] == pytest.approx([7200, 277.1, 240], rel=1e-3)


def test_a_neutral_is_live_but_no_phase(opendss):
    feeder = pydsse.load_feeder(small("new load.x bus1=b.1.2.3.4 kv=12.47 kw=500 model=2"))
    neutral = feeder.nodes.index("b.4")
    assert feeder.admittance[neutral].nnz == 0
    assert feeder.energised.all()
    assert np.flatnonzero(~feeder.phase_nodes).tolist() == [neutral]


def test_the_delta_system_of_ieee37_floats():
    assert pydsse.load_feeder("ieee37").floating.sum() == 114
    assert not pydsse.load_feeder("ieee13").floating.any()


def test_a_50_hz_script_does_not_reach_the_next(opendss):
    plain = write("plain.dss", TRUNK.replace("set defaultbasefrequency=60\n", "") + BASES)
    before = pydsse.load_feeder(plain)
    european = pydsse.load_feeder(write("fifty.dss", TRUNK.replace("=60", "=50") + BASES))
    assert (european.admittance != before.admittance).nnz
    assert not (pydsse.load_feeder(plain).admittance != before.admittance).nnz


@pytest.mark.parametrize(
    "study", ["solve mode=faultstudy", "solve\nsolve mode=harmonics", "solve\nsolve mode=dynamics number=2"]
)
def test_a_closing_study_does_not_change_the_base_case(opendss, study):
    expected = pydsse.load_feeder(small())
    feeder = pydsse.load_feeder(small(after=study))
    assert feeder.unmodelled == ()
    assert worst_pu(feeder, feeder.voltages, expected.voltages) < 1e-9


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("new line.x bus1=b bus2=c linecode=absent", r"small\.dss, line 8.*absent"),
        ("new load.x bus1=b kilowatts=3", r"line 8.*kilowatts"),
        ("frobnicate", r"line 8.*frobnicate"),
        ("new load.x bus1=b kv=12.47 kw=lots", r"line 8.*lots"),
        ("new load.x bus1=b kv=12.47 kw=9e5 vminpu=0 vlowpu=0", "no solution"),
        ("new load.x bus1=b kv=0 kw=10", r"load\.x"),
        ("new load.x bus1=b kv=12.47 kw=10 model=8", r"(?i)load\.x"),
        ("new line.x bus1=b bus2=c r1=0 x1=0 r0=0 x0=0", r"(?i)line\W+x"),
        ("new transformer.x buses=[b c] kvs=[12.47 0.48] kvas=[0 0]", r"(?i)transformer\.x"),
        ("new load.x bus1=b kv=12.47 kw=10\nsolve\nopen load.x 1 2", r"load\.x has only some phases open"),
        ("new load.base bus1=b kv=12.47 kw=10", r"(?i)load\.base"),
        (
            "new capacitor.c bus1=b kv=12.47 kvar=900\n"
            "new capcontrol.c capacitor=c element=line.one type=kvar onsetting=50 offsetting=-50 deadtime=0",
            r"(?i)never settle.*capacitor\.c",
        ),
        (
            "new growthshape.g npts=1 year=[1] mult=[1.1]\nedit load.base growth=g\nset year=5",
            r"load\.base follows a growth",
        ),
        (
            "new load.x bus1=b kv=12.47 kw=30 kvar=900 model=6 vminpu=0.9346\nedit vsource.source pu=0.95",
            r"load\.x sits where its model jumps",
        ),
        (
            "new transformer.x buses=[b d] conns=[delta delta] kvs=[12.47 0.48] kvas=[500 500] ppm=0\n"
            "new load.x bus1=d conn=delta kv=0.48 kw=200",
            r"singular.*transformer\.x with ppm=0",
        ),
        ("disable vsource.source", "no voltage source"),
        ("new generator.g bus1=b model=6 usermodel=library", "program library"),
    ],
)
def test_a_bad_model_names_its_cause(opendss, extra, message):
    with pytest.raises(pydsse.InputError, match=message):
        pydsse.load_feeder(small(extra))


def test_a_bad_path_names_its_cause(opendss):
    for name, message in (
        ("ieee14", "does not exist"),
        (".", "is a folder"),
        (write("empty.dss", ""), "no circuit"),
    ):
        with pytest.raises(pydsse.InputError, match=message):
            pydsse.load_feeder(name)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux's /proc")
def test_loading_again_and_again_keeps_no_memory_or_files(opendss):
    path = small(
        "new loadshape.big npts=400000 interval=1 mult=(sngfile=big.sng)\nnew energymeter.m element=line.one"
    )
    np.ones(400_000, np.float32).tofile("big.sng")

    def after(loads):
        for _ in range(loads):
            pydsse.load_feeder(path)
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096, len(
            list(Path("/proc/self/fd").iterdir())
        )

    (memory, files), (later_memory, later_files) = after(5), after(30)
    assert later_files == files
    assert later_memory - memory < 15e6


@pytest.mark.parametrize("name", builtin.NAMES)
def test_built_ins_equal_the_public_models(public_data, reference, name):
    feeder, oracle = pydsse.load_feeder(name), reference(public_data / "feeders" / PUBLIC[name])
    assert sorted(feeder.nodes) == sorted(oracle.nodes)
    assert sorted(feeder.devices) == sorted(f"load.{load}" for load in oracle.dss.Loads.AllNames())
    assert worst_pu(feeder, feeder.voltages, oracle.voltages(feeder.nodes)) < 1e-7
    np.testing.assert_allclose(
        feeder.admittance.toarray(), oracle.admittance(feeder.nodes), rtol=1e-7, atol=1e-9
    )


def assert_same(stored, fresh, name):
    if dataclasses.is_dataclass(stored):
        for field in dataclasses.fields(stored):
            assert_same(getattr(stored, field.name), getattr(fresh, field.name), f"{name}.{field.name}")
    elif isinstance(stored, tuple):
        for k, pair in enumerate(zip(stored, fresh, strict=True)):
            assert_same(*pair, f"{name}.{k}")
    elif isinstance(stored, np.ndarray) and stored.dtype.kind == "U":
        assert stored.tolist() == fresh.tolist(), name
    elif isinstance(stored, np.ndarray):
        np.testing.assert_allclose(stored, fresh, rtol=1e-6, atol=1e-9, err_msg=name)
    else:
        assert stored == fresh, name


@pytest.mark.parametrize("name", builtin.NAMES)
def test_stored_built_ins_equal_a_fresh_read_of_their_tables(opendss, name):
    assert_same(pydsse.load_feeder(name.upper()), read_feeder(name), name)
