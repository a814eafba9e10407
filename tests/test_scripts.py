"""pydsse follows a script itself, so it must reach the circuit that OpenDSS's own Redirect does."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from opendss_reference import BASES, TRUNK, small, worst_pu, write

import pydsse
from pydsse.opendss import circuit
from pydsse.opendss.shapes import read_shapes

LOAD = "new load.x bus1=b kv=12.47 kw=700 kvar=200"
SHAPED = "\nnew load.x bus1=b kv=12.47 pf=0.9 yearly=s"  # it takes the shape's peak as its kW
SHAPE = "new loadshape.s npts=3 interval=1 useactual=yes "
FILES = {
    "sub/loads.dss": LOAD,
    "sub/outer.dss": "redirect loads.dss",
    "sub/up.dss": "redirect ../edit.dss",
    "sub/shape.dss": SHAPE + "mult=(file=kw.csv)" + SHAPED,
    "sub/kw.csv": "100\n700\n300\n",
    "sub/table.csv": "a,b\n1,100\n2,700\n3,300\n",
    "sub/pq.csv": "100,10\n700,200\n300,30\n",
    "sub/xy.csv": "src,0,0\na,1,2\nb,3,4\n",
    "my files (2)/more loads.dss": LOAD,
    "my files (2)/kw.csv": "100\n700\n300\n",
    "loads(2).dss": LOAD,
    "o'hara[1].dss": LOAD,
    "edit.dss": "edit load.base kw=900",
}
SCRIPTS = {
    "nested": "redirect sub/outer.dss\nredirect sub/up.dss",
    "backslash": "Redirect .\\sub\\loads.dss",
    "quotes": 'redirect "my files (2)/more loads.dss" ! a comment',
    "brackets": "redirect [sub/loads.dss]\nredirect (edit.dss)",
    "brackets in a name": "redirect loads(2).dss",
    "an apostrophe in a name": "redirect o'hara[1].dss ! it's a remark",
    "a space before a comma": SHAPE + "mult=(file=sub/table.csv ,col=2 , header=yes)" + SHAPED,
    "estimate": "edit load.base xfkva=1000 allocationfactor=0.5\nnew energymeter.m element=line.one peakcurrent=[40 40 40]\n"
    "solve\nestimate",
    "named argument": "redirect file=sub/loads.dss",
    "compile moves the folder": "compile sub/loads.dss\nredirect up.dss",
    "cd": "cd {folder}/sub\nredirect loads.dss",
    "datapath": "set datapath={folder}/sub\nredirect loads.dss",
    "abbreviations": f"{LOAD}\ned load.x kw=800\nredir edit.dss\ncalcv\nsol",
    "continuations": "new load.x bus1=b\n~ kv=12.47\n! between\nmore kw=700\nm kvar=30\n~ model=2",
    "object=": "New object=Load.X bus1=b, kV = 12.47,\tkW= 700",
    "property assignment": f"{LOAD}\nLoad.x.kW=800\nload.base.kw = 100 kvar=5\nselect load.x\nkvar=7",
    "block comments": f"/* new load.y bus1=b\nredirect absent.dss\n*/\n/* one line */\n{LOAD}",
    "comments": f"{LOAD} // kw=1\n!new load.y\n  // redirect absent\nedit load.x kvar=3!kw=5 it's 6\" long",
    "an inch mark in a name": 'new linecode.1/0_2" r1=0.5 x1=0.5\nnew line.x bus1=a bus2=b linecode=1/0_2" length=2',
    "an apostrophe and a comment": "new load.o'hara bus1=b kv=12.47 kw=700 ! a remark",
    "arithmetic": "new load.x bus1=b.1 phases=1 kv=(12.47 3 sqrt /) kw={{700 2 /}}",
    "like and batchedit": f"{LOAD}\nnew load.y like=x bus1=a\nbatchedit load..* model=2 vminpu=0.8",
    "variables": "var @kw=700 @bus=b\nnew load.x bus1=@bus.1 phases=1 kv=7.2 kw=@kw",
    "a variable as a file": "var @name=sub/loads.dss\nredirect @name",
    "file= beside its script": "redirect sub/shape.dss",
    "file= in brackets": SHAPE + "mult=[File = sub\\kw.csv]" + SHAPED,
    "file= in quotes": SHAPE + 'mult="file=sub/kw.csv"' + SHAPED,
    "file= with spaces": SHAPE + 'mult=[file="my files (2)/kw.csv"]' + SHAPED,
    "file= with columns": SHAPE + "mult=(file=sub/table.csv, col=2, header=yes)" + SHAPED,
    "csvfile=": SHAPE + "csvfile=sub/kw.csv" + SHAPED,
    "abbreviated csvfile=": SHAPE + "csv=sub/kw.csv" + SHAPED,
    "pqcsvfile=": SHAPE + "pqcsvfile=sub/pq.csv" + SHAPED,
    "sngfile=": SHAPE + "mult=(sngfile=sub/kw.sng)" + SHAPED,
    "memory mapping": SHAPE + "memorymapping=yes mult=(sngfile=sub/kw.sng)\n" + LOAD,
    "reports": f"{LOAD}\nsolve\nshow voltages LN nodes\nexport currents\nsummary\n? load.x.kw",
    "meter files": f"{LOAD}\nnew energymeter.m element=line.one\nset demandinterval=true diverbose=true casename=run\n"
    "set overloadreport=yes voltexcept=yes tracecontrol=yes\nsolve mode=daily number=2\nclosedi",
    "saved shape": SHAPE + "mult=(file=sub/kw.csv) action=sngsave" + SHAPED,
    "opened and disabled": f"{LOAD}\nnew line.tie bus1=src bus2=b\nopen line.tie term=1\ndisable load.base",
}


def project(body, folder="model"):
    for name, text in FILES.items():
        write(f"{folder}/{name}", text)
    np.array([100, 700, 300], np.float32).tofile(f"{folder}/sub/kw.sng")
    return write(f"{folder}/Master.dss", TRUNK + BASES + body.format(folder=Path(folder).absolute()) + "\n")


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path.cwd().rglob("*")}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_reads_as_in_opendss_and_leaves_no_trace(reference, name):
    path = project(SCRIPTS[name])
    folder, before = Path.cwd(), contents()
    feeder = pydsse.load_feeder("model/Master.dss")
    assert (Path.cwd(), contents()) == (folder, before)
    oracle = reference(path)
    assert sorted(feeder.nodes) == sorted(oracle.nodes)
    assert worst_pu(feeder, feeder.voltages, oracle.voltages(feeder.nodes)) < 1e-9


@pytest.mark.parametrize(
    "body",
    [
        "Redirect SUB\\Loads.DSS",
        "redirect sub/loads",
        "new load.x bus1=b\0 kv=12.47 kw=700\0\n\0\n~ kvar=200 ! stray NUL bytes\0",
        "set parallel=yes cpu=0 recorder=yes\nredirect sub/loads.dss\nsolve",
        "redirect sub/loads.dss\nbuscoords absent.csv\nplot circuit\ndoscmd echo\nfileedit x.txt",
        'set datapath="C:\\Users\\someone\\model"\ncd C:\\model\nredirect sub/loads.dss',
        "redirect sub/loads.dss\nsave circuit dir=copy\nexport voltages v.csv\ndump\nset editor=notepad",
        SHAPE + "mult=(file=Sub\\KW.csv)\n" + LOAD,
    ],
)
def test_what_only_works_on_windows_or_writes_files_is_read_too(opendss, body):
    path = project(body)
    before = contents()
    assert pydsse.load_feeder(path).nominal_power.tolist() == [300 + 100j, 700 + 200j]
    assert contents() == before


@pytest.mark.parametrize("folder", ["Program Files (x86)", "it's [new]", "réseau 1!", "a=b,c"])
def test_the_folder_may_have_any_name(opendss, folder):
    feeder = pydsse.load_feeder(project("redirect sub/shape.dss\nbuscoords SUB/xy.csv", folder))
    assert feeder.nominal_power[1].real == 700
    assert feeder.buses.coordinates.tolist() == [[0, 0], [1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("cp1252", "\r\n"), ("utf-8", "\r")]
)
def test_windows_and_mac_text(opendss, encoding, newline):
    path = small(LOAD + " ! 25 °C")
    path.write_bytes(path.read_text(encoding="utf-8").replace("\n", newline).encode(encoding))
    assert pydsse.load_feeder(path).nominal_power.tolist() == [300 + 100j, 700 + 200j]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("redirect absent.dss", r"Master\.dss, line 10: there is no file 'absent\.dss'"),
        (SHAPE + "mult=(file=absent.csv)", r"line 10: there is no file 'absent\.csv'"),
        ("redirect master.dss", "includes itself"),
        ("redirect", "line 10"),
    ],
)
def test_a_bad_include_names_its_place(opendss, body, message):
    with pytest.raises(pydsse.InputError, match=message):
        pydsse.load_feeder(project(body))


def test_utf_16_is_refused_with_the_fix(opendss):
    Path("wide.dss").write_text(TRUNK, encoding="utf-16")
    with pytest.raises(pydsse.InputError, match="save the script as UTF-8"):
        pydsse.load_feeder("wide.dss")


TIE = "new line.tie bus1=src bus2=b switch=yes\n"
OPENED = {
    "recloser": (
        TIE + "new recloser.r monitoredobj=line.tie phasetrip=800 groundtrip=400",
        "open line.tie 1",
    ),
    "relay": (TIE + "new relay.r monitoredobj=line.tie phasetrip=800 groundtrip=400", "open line.tie 1"),
    "fuse": (TIE + "new fuse.f monitoredobj=line.tie ratedcurrent=800", "open line.tie 1"),
    "swtcontrol": (TIE + "new swtcontrol.s switchedobj=line.tie normal=closed state=open", ""),
    "swtcontrol, by command": (
        TIE + "new swtcontrol.s switchedobj=line.tie normal=closed",
        "open line.tie 1",
    ),
    "capcontrol": (
        "new capacitor.k bus1=b kv=12.47 kvar=900\nnew capcontrol.k capacitor=k element=line.two type=voltage on=100 off=140",
        "open capacitor.k 1",
    ),
}


@pytest.mark.parametrize("ending", ["{}", "{}\nsolve", "set mode=daily number=1\n{}\nsolve"])
@pytest.mark.parametrize("name", OPENED)
def test_what_a_script_opened_stays_open(reference, name, ending):
    extra, opening = OPENED[name]
    opening = opening or "edit swtcontrol.s state=open"
    path = small(f"{LOAD}\n{extra}", ending.format(opening))
    feeder = pydsse.load_feeder(path)
    assert feeder.state.tolist() == [0]
    np.testing.assert_array_equal(pydsse.generate(feeder, steps=3).truth.state, 0)
    assert worst_pu(feeder, feeder.voltages, reference(small(LOAD)).voltages(feeder.nodes)) < 1e-6


def test_a_base_case_that_is_not_the_scripts_own_solution_is_warned_of(opendss, monkeypatch):
    settle = circuit._settle
    monkeypatch.setattr(
        circuit, "_settle", lambda engine, script: (engine.run("set mode=snap"), settle(engine, script))
    )
    extra, opening = OPENED["recloser"]
    with pytest.warns(
        pydsse.PydsseWarning, match=r"itself ends with 7,2[\d.]+ V at b\.\d, and pydsse's base case has 7,3"
    ):
        pydsse.load_feeder(small(f"{LOAD}\n{extra}", f"{opening}\nsolve"))


def test_a_script_gets_the_iterations_that_it_asks_for(opendss):
    hydro = (
        "new generator.g bus1=b kv=12.47 kw=500 model=3 vpu=1.01 maxkvar=3000 minkvar=-3000 pvfactor=0.004"
    )
    with pytest.raises(pydsse.InputError, match="raise MaxIterations"):
        pydsse.load_feeder(small(hydro))
    with pytest.warns(pydsse.PydsseWarning, match="does not model generator"):
        feeder = pydsse.load_feeder(small(hydro, "set maxiterations=5000"))
    np.testing.assert_allclose(np.abs(feeder.voltages[-3:]) / feeder.base_volts[-3:], 1.01, rtol=1e-6)


@pytest.mark.parametrize(
    "study", ["solve mode=yearly number=2000000000", "set mode=duty number=2000000000\nsol"]
)
def test_a_long_solve_is_only_a_snapshot_which_still_moves_the_taps(reference, study):
    regulator = (
        "new transformer.r buses=[b c] kvs=[12.47 12.47]\nnew regcontrol.r transformer=r winding=2 vreg=126"
    )
    feeder = pydsse.load_feeder(small(regulator, f"{study}\nset controlmode=off"))
    assert feeder.state[0] == reference(small(regulator)).tap("r") > 1


def test_a_signal_ends_a_load_that_iterates_without_end(opendss):
    hunting = "new capacitor.c bus1=b kv=12.47 kvar=900\n"
    hunting += (
        "new capcontrol.c capacitor=c element=line.one type=kvar onsetting=50 offsetting=-50 deadtime=0\n"
    )
    hunting += "".join(f"new line.s{k} bus1=b bus2=s{k} c1=0 c0=0\n" for k in range(3000))
    path = small(hunting, "set maxcontroliter=100000\nsolve")
    program = f"""import signal, pydsse.opendss.reader
from pydsse.opendss.engine import Engine
signal.signal(signal.SIGALRM, signal.default_int_handler)
in_rounds = Engine.in_rounds
def interrupted(engine, solving):
    if engine.dss.Solution.MaxControlIterations() == 100000:
        signal.alarm(1)
    in_rounds(engine, solving)
Engine.in_rounds = interrupted
pydsse.opendss.reader.read_feeder({str(path)!r})"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, "in_rounds" in ended.stderr) == (-signal.SIGINT, True)


@pytest.mark.parametrize(
    "shape",
    [
        "npts=3 interval=1 memorymapping=yes mult=(sngfile=sub/kw.sng)",
        "npts=3 interval=1 memorymapping=yes sngfile=sub/kw.sng",
        "npts=5 interval=0 hour=[1 2 3 7 9] mult=[3 4 10 5 9] interpolation=edge",
        "npts=5 interval=0 hour=[1 2 3 7.5 9] mult=[3 4 10 5 9]",
        "npts=3 interval=0 hour=[3 5 10] mult=[3 4 10] interpolation=edge",
        "npts=3 interval=4 mult=[3 4 10] interpolation=edge",
    ],
)
def test_a_shape_gives_the_power_that_it_does_in_opendss(reference, shape):
    loads = f"new loadshape.s {shape}\nnew load.x bus1=b kv=12.47 kw=1 daily=s\n"
    path = project(loads + "new loadshape.t npts=2 interval=1 mult=[1 0.5]\nedit load.base daily=t")
    oracle, expected = reference(path), []
    oracle.run("set mode=daily number=1 stepsize=1h")
    for _ in range(17):
        oracle.solve()
        expected.append(oracle.powers("load.x").sum().real)
    np.testing.assert_allclose(
        read_shapes(pydsse.load_feeder(path)).power(np.arange(17))[:, 1].real, expected, rtol=1e-6
    )


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("set defaultbasefrequency=50", "put Set DefaultBaseFrequency=50 before New Circuit"),
        ("new pvsystem.x bus1=b kvarlimit=200", "line 8.*write kvarMax in its place"),
        ("new storage2.x bus1=b", "write Storage in its place"),
        (
            "new pvsystem.x bus1=b\nnew invcontrol.x vv_refreactivepower=varmax_vars",
            "RefReactivePower=VARMAX",
        ),
        ("new load.x bus1=b vminpuu=0.9", "the nearest is vminpu"),
    ],
)
def test_a_refused_script_says_what_to_change(opendss, extra, message):
    with pytest.raises(pydsse.InputError, match=message):
        pydsse.load_feeder(small(extra))


@pytest.mark.parametrize(
    "machine",
    [
        "indmach012.x bus1=b kv=12.47 kw=500 kva=600",
        "indmach012.x bus1=b kv=12.47 kw=500 kva=600 conn=wye",
        "vccs.x bus1=b.1 prated=200000 vrated=7200 ppct=100",
    ],
)
def test_a_device_without_a_native_model_is_estimated_as_p_and_q(reference, machine):
    path = small(f"new {machine}")
    oracle, name = reference(path), machine.split()[0]
    kva = oracle.powers(name).sum()
    row = {"p:load.base": 300, "q:load.base": 100, f"p:{name}": kva.real, f"q:{name}": kva.imag}
    row["v:src.1"] = abs(oracle.voltages(["src.1"])[0])
    with pytest.warns(pydsse.PydsseWarning, match=f"does not model {name}"):
        found = pydsse.estimate(path, pd.DataFrame(row, pd.to_datetime(["2024-06-01"])))
    assert worst_pu(found.feeder, found.voltages, oracle.voltages(found.nodes)) < 1e-4


def test_an_island_that_nothing_grounds_says_what_to_change(opendss):
    island = "new transformer.t buses=[b c] conns=[delta wye] kvs=[12.47 0.48]\nopen transformer.t 2\n"
    island += "new vsource.set bus1=c basekv=0.48 x1=0.04 x0="
    readings = pd.DataFrame({"v:src.1": 7330}, pd.to_datetime(["2024-06-01"]))
    with (
        pytest.warns(pydsse.PydsseWarning),
        pytest.raises(pydsse.InputError, match=r"ungrounded system at c\..*finite X0"),
    ):
        pydsse.estimate(small(island + "1e99"), readings)
    assert pydsse.estimate(small(island + "1"), readings).status.tolist() == ["ok"]
