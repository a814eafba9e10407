"""Outages and switching that nothing reports, in a village that OpenDSS simulates."""

import numpy as np
import pandas as pd
import pytest
from field import wander
from opendss_reference import write

import pydsse

HOUSES = {"east": ["e1.1", "e1.2", "e1.3", "e2.1", "e2.2", "e2.3"], "west": ["w1.1", "w2.2", "w2.3"]}
HOUSES["spur"] = ["s1.3", "s2.3", "s3.3"]
NODES = [node for nodes in HOUSES.values() for node in nodes]
SCRIPT = "\n".join(
    [
        "clear",
        "new circuit.village basekv=12.47 pu=1.02 bus1=sub mvasc3=150 mvasc1=150",
        "new linecode.main nphases=3 r1=0.4 x1=0.6 r0=0.8 x0=1.8 units=km",
        "new linecode.spur nphases=1 r1=1 x1=0.6 r0=1 x0=0.6 units=km",
        "new line.head bus1=sub bus2=a linecode=main length=2 units=km",
        "new line.east bus1=a bus2=e0 switch=yes",
        "new line.e1 bus1=e0 bus2=e1 linecode=main length=2 units=km",
        "new line.e2 bus1=e1 bus2=e2 linecode=main length=2 units=km",
        "new line.w1 bus1=a bus2=w1 linecode=main length=5 units=km",
        "new line.w2 bus1=w1 bus2=w2 linecode=main length=4 units=km",
        "new line.tie bus1=w2 bus2=e2 switch=yes enabled=no",
        "new line.s1 phases=1 bus1=a.3 bus2=s1.3 linecode=spur length=1 units=km",
        *(
            f"new line.s{k} phases=1 bus1=s{k - 1}.3 bus2=s{k}.3 linecode=spur length=1 units=km"
            for k in (2, 3)
        ),
        "new capacitor.bank bus1=w2 kv=12.47 kvar=600",
        *(
            f"new load.h{k} phases=1 bus1={node} kv=7.2 kw=200 pf=0.95 vminpu=0.7"
            for k, node in enumerate(NODES)
        ),
        "{}",
        "set voltagebases=[12.47]",
        "calcvoltagebases",
    ]
)
STEPS, FIRST, STOP = 432, 301, 338
DURING = slice(FIRST, STOP)
TRANSFER = ["open line.east 1", "enable line.tie"], ["close line.east 1", "disable line.tie"]


def opening(element, conductor=""):
    return [f"open {element} 1 {conductor}"], [f"close {element} 1 {conductor}"]


class Village:
    """SCADA at the head every five minutes, and kWh and mean volts at each house every fifteen."""

    def __init__(self, reference, commands, extra=""):
        """`commands` are by step, or a pair for FIRST and STOP."""
        commands = commands if isinstance(commands, dict) else dict(zip((FIRST, STOP), commands, strict=True))
        self.path = write("village.dss", SCRIPT.format(extra))
        self.feeder, real, random = (
            pydsse.load_feeder(self.path),
            reference(self.path),
            np.random.default_rng(0),
        )
        self.time = pd.date_range("2025-03-03 00:05", periods=STEPS, freq="5min", name="time")
        loads = [f"load.h{k}" for k in range(len(NODES))]
        day = 0.8 + 0.25 * np.sin(2 * np.pi * np.arange(STEPS) / 288)[:, None]
        kw = (
            200
            * day
            * np.exp(
                0.12 * wander(random, STEPS, 24, len(loads)) + 0.04 * wander(random, STEPS, 1, len(loads))
            )
        )
        volts, flows = [], []
        for step, level in enumerate(1.02 + 0.004 * wander(random, STEPS, 60, 1)[:, 0]):
            real.set_power(loads, kw[step] * (1 + 0.33j))
            real.run(*commands.get(step, ()), f"edit vsource.source pu={level}")
            real.solve()
            volts.append(np.abs(real.voltages(self.feeder.nodes)))
            flows.append(real.powers("line.head")[:3])
        self.volts, flows = pd.DataFrame(volts, self.time, self.feeder.nodes), np.array(flows)

        def read(values, noise):
            return values * random.normal(1, noise, values.shape)

        names = [f"{part}.{phase}" for part in ("p:line.head", "q:line.head", "v:sub") for phase in (1, 2, 3)]
        at_head = self.volts[["sub.1", "sub.2", "sub.3"]].to_numpy()
        scada = np.hstack([read(flows.real, 0.005), read(flows.imag, 0.01), read(at_head, 0.0005)])
        self.scada = pd.DataFrame(scada, self.time, names)
        supplied = self.volts[NODES].to_numpy() > 1000
        self.kwh_not_supplied = (kw * ~supplied).sum() / 12
        kw, volts = (
            (each * supplied).reshape(-1, 3, len(loads)).mean(axis=1)
            for each in (kw, self.volts[NODES].to_numpy())
        )
        table = {"time": self.time[2::3].repeat(len(loads)), "meter": loads * len(kw)}
        table |= {"kwh": read(kw / 4, 0.003).ravel(), "v": read(volts, 0.0005).ravel()}
        self.with_zeros = pd.DataFrame(table)
        self.meters = self.with_zeros.query("v > 0")

    def estimate(self, meters=None, **options):
        return pydsse.estimate(
            self.feeder, [self.scada, self.meters if meters is None else meters], **options
        )

    def trained(self, **options):
        """On the steps before the event."""
        early = self.time[FIRST - 14]
        history = [self.scada[:early], self.meters[self.meters["time"] <= early]]
        return pydsse.train(model="bayes", feeder=self.feeder, readings=history, **options)

    def beyond(self, result, sigmas=4):
        """The share of voltages from a little before the event to a little after it."""
        steps = slice(FIRST - 6, STOP + 6)
        error = np.abs(np.abs(result.voltages[steps]) - self.volts[steps].to_numpy())
        return 1 - (error <= sigmas * result.v_sigma[steps] + 1e-6).mean()

    def only_event(self, result, late=0):
        (event,) = result.events.itertuples()
        assert -1 - late <= self.time.get_loc(event.start) - FIRST <= 1 + late
        assert -1 - late <= self.time.get_loc(event.end) + 1 - STOP <= 1 + late
        assert event.probability > 0.9
        return event


@pytest.mark.parametrize(
    ("commands", "kind", "element", "customers"),
    [
        (opening("line.s1"), "outage", "line.s1", 3),
        (opening("line.e1"), "outage", "line.east or line.e1", 6),
        (opening("line.e2", 2), "outage", "line.e2.2", 1),
        (opening("line.head"), "outage", "line.head", 12),
        (TRANSFER, "transfer", "line.east or line.e1 via line.tie", 0),
        ((["enable line.tie"], ["disable line.tie"]), "loop", "line.tie", 0),
        (opening("capacitor.bank"), "capacitor", "capacitor.bank", 0),
    ],
)
def test_an_event_is_named_and_estimated(reference, commands, kind, element, customers):
    village = Village(reference, commands)
    result = village.estimate()
    event = village.only_event(result, late=kind != "outage")
    assert (event.kind, event.element, event.customers) == (kind, element, customers)
    assert event.kwh_not_supplied == pytest.approx(village.kwh_not_supplied, rel=0.3)
    assert village.beyond(result) < 0.01 and len(result.suspects) < 5
    inner = slice(FIRST + 1, STOP - 1)
    is_dead = village.volts[inner].to_numpy() < 0.1 * village.feeder.base_volts
    assert np.mean(result.dead[inner] == is_dead) >= (1 if " or " not in element else 7 / 8)
    assert not result.dead[: FIRST - 1].any()


def test_the_nodes_between_the_elements_of_a_group_are_in_doubt(reference):
    village = Village(reference, opening("line.e1"))
    result = village.estimate()
    sigma = pd.Series(result.v_sigma[FIRST + 9] / village.feeder.base_volts, result.nodes)
    assert sigma["e0.1"] > 0.5 and sigma[["a.1", "e1.1", "w2.2"]].max() < 0.01


@pytest.mark.parametrize("columns", [["kwh", "v"], ["kwh"]])
def test_meters_may_write_zeros_or_have_no_voltages(reference, columns):
    village = Village(reference, opening("line.s1"))
    result = village.estimate(village.with_zeros[["time", "meter", *columns]])
    assert village.only_event(result, late=1).element == "line.s1" and result.suspects.empty


@pytest.mark.parametrize("silent", [["load.h9", "load.h10", "load.h11"], ["load.h0", "load.h7"], None])
def test_meters_whose_radio_is_down_are_no_outage(reference, silent):
    village = Village(reference, {})
    meters = village.meters
    lost = meters["time"].between(*village.time[[FIRST, STOP]]) & (
        meters["meter"].isin(silent) if silent else True
    )
    result = village.estimate(meters[~lost])
    assert result.events.empty and (result.v_sigma / village.feeder.base_volts).max() < 0.02


def test_a_load_that_turns_itself_off_is_no_outage(reference):
    village = Village(reference, (["disable load.h11"], ["enable load.h11"]))
    meters = village.meters.drop(columns="v")
    meters.loc[
        (meters["meter"] == "load.h11") & meters["time"].between(*village.time[[FIRST + 2, STOP - 1]]), "kwh"
    ] = 0
    assert village.estimate(meters).events.empty


def test_with_no_flow_to_tell_the_bars_cover_an_outage_and_a_silence(reference):
    village = Village(reference, opening("line.s1"))
    village.scada = village.scada.filter(like="v:")
    quiet = Village(reference, {})
    result = village.estimate(village.meters.drop(columns="v"))
    spur = pd.Index(result.nodes).get_indexer(HOUSES["spur"])
    for truth in (village, quiet):
        error = np.abs(result.voltages[FIRST + 9, spur]) - truth.volts[HOUSES["spur"]].iloc[FIRST + 9]
        assert (np.abs(error) < 2.1 * result.v_sigma[FIRST + 9, spur]).all()


def test_two_outages_at_once_and_a_restoration_in_stages(reference):
    commands = {
        FIRST: ["open line.s1 1", "open line.east 1"],
        FIRST + 18: ["open line.e2 1", "close line.east 1"],
        STOP: ["close line.s1 1", "close line.e2 1"],
    }
    village = Village(reference, commands)
    result = village.estimate()
    assert (
        sorted(result.events["likeliest"]) == ["line.e2", "line.east", "line.s1"]
        and village.beyond(result) < 0.02
    )


def test_a_section_is_restored_through_a_tie(reference):
    village = Village(
        reference, {FIRST: ["open line.east 1"], FIRST + 18: ["enable line.tie"], STOP: TRANSFER[1]}
    )
    result = village.estimate()
    assert result.events[["kind", "likeliest"]].to_numpy().tolist() == [
        ["outage", "line.east"],
        ["transfer", "line.east"],
    ]


def test_a_reported_opening_is_an_outage_and_its_zeros_are_no_suspects(reference):
    village = Village(reference, opening("line.east"))
    village.scada["status:line.east"] = 1.0
    village.scada.iloc[DURING, -1] = 0
    result = pydsse.estimate(village.feeder, [village.with_zeros, village.scada])
    event = village.only_event(result)
    assert (event.element, event.probability, event.customers) == ("line.east", 1, 6)
    assert result.suspects.empty and village.beyond(result) < 0.01


def test_a_large_outage_shows_in_the_flows_alone(reference):
    village = Village(reference, opening("line.east"))
    result = pydsse.estimate(village.trained(), village.scada)
    assert "line.east" in village.only_event(result).element and village.beyond(result) < 0.01


@pytest.mark.parametrize("commands", [opening("line.s1"), TRANSFER])
def test_a_tracker_finds_it_within_an_interval_however_the_readings_are_cut(reference, commands):
    village = Village(reference, commands)
    sensors = pd.DataFrame(
        {"channel": [f"{part}:load.h{k}" for part in ("kwh", "v") for k in range(len(NODES))]}
    )
    sensors = sensors.assign(sigma=["1%"] * len(NODES) + ["0.2%"] * len(NODES), mean_over="15min")

    def between(start, end):
        meters = village.meters[village.meters["time"].between(start, end)]
        return [village.scada[start:end], *([meters] if len(meters) else [])]

    model = village.trained(sensors=sensors)
    start = FIRST - 13
    whole = pydsse.estimate(model, between(village.time[start], village.time[-1]), causal=True)
    assert village.only_event(whole, late=4).likeliest in commands[0][0]

    tracker, parts = pydsse.Tracker(model), []
    for first, stop in [
        (start, FIRST + 2),
        (FIRST + 2, FIRST + 5),
        (FIRST + 5, FIRST + 20),
        (FIRST + 20, STEPS),
    ]:
        parts.append(tracker.update(between(village.time[first], village.time[stop - 1])))
        tracker.save(f"tracker{stop}")
        tracker = pydsse.Tracker(f"tracker{stop}")
    np.testing.assert_allclose(np.vstack([each.voltages for each in parts]), whole.voltages, atol=1e-4)
    np.testing.assert_allclose(np.vstack([each.v_sigma for each in parts]), whole.v_sigma, rtol=1e-5)


REGULATOR = """edit line.w1 bus1=r
new transformer.reg buses=[a r] kvs=[12.47 12.47] kvas=[8000 8000] xhl=0.1 %loadloss=0.01
new regcontrol.reg transformer=reg winding=2 vreg=122 ptratio=60 band=1.5"""
SWITCHED_BANK = "new capcontrol.bank capacitor=bank element=line.head type=kvar onsetting=150 offsetting=-600"


@pytest.mark.parametrize(
    ("extra", "commands", "expected"),
    [
        (REGULATOR, {}, []),
        (
            REGULATOR,
            (
                ["edit regcontrol.reg maxtapchange=0", "edit transformer.reg wdg=2 tap=0.975"],
                ["edit regcontrol.reg maxtapchange=16"],
            ),
            [["regulator", "transformer.reg"]],
        ),
        (SWITCHED_BANK, {}, []),
        (
            SWITCHED_BANK,
            (["disable capacitor.bank"], ["enable capacitor.bank"]),
            [["capacitor", "capacitor.bank"]],
        ),
    ],
)
def test_a_control_that_stops_working_is_named(reference, extra, commands, expected):
    village = Village(reference, commands, extra)
    result = pydsse.estimate(village.trained(), [village.scada, village.meters])
    assert result.events[["kind", "element"]].to_numpy().tolist() == expected
    if expected:
        village.only_event(result, late=9)
