"""pydsse follows a script itself, so it must reach the circuit that OpenDSS's own Redirect does."""

from pathlib import Path

import numpy as np
import pytest
from opendss_reference import BASES, TRUNK, small, worst_pu, write

import pydsse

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
    "edit.dss": "edit load.base kw=900",
}
SCRIPTS = {
    "nested": "redirect sub/outer.dss\nredirect sub/up.dss",
    "backslash": "Redirect .\\sub\\loads.dss",
    "quotes": 'redirect "my files (2)/more loads.dss" ! a comment',
    "brackets": "redirect [sub/loads.dss]\nredirect (edit.dss)",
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
