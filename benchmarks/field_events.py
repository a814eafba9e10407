"""Outages and switching that nothing reports, at random places and times in simulated field cases."""

import contextlib
import importlib
import json
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from field_accuracy import ENERGISED_PU, FEEDERS
from study import Study, parser

import pydsse
from pydsse.estimator.interface import Estimate

DAYS, STEPS_A_DAY = 14, 288
LEAST_SHARE = 0.02  # of the load, that an event cuts off or moves
INTERVAL = pd.Timedelta("15min")
HEADER = [
    "Feeder",
    "Voltage meters",
    "Events",
    "Found",
    "Beyond 4 sigmas",
    "False",
    "False on quiet days",
    "CPU (s)",
]


@dataclass(frozen=True)
class Event:
    first: int  # step
    stop: int
    element: str
    conductor: int  # 0 for all
    tie: str

    def commands(self) -> Iterator[tuple[float, str]]:
        conductor = self.conductor or ""
        yield self.first / STEPS_A_DAY, f"open {self.element} 1 {conductor}"
        yield self.stop / STEPS_A_DAY, f"close {self.element} 1 {conductor}"
        if self.tie:
            yield from (
                (self.first / STEPS_A_DAY, each) for each in (f"enable {self.tie}", f"close {self.tie} 2")
            )
            yield self.stop / STEPS_A_DAY, f"open {self.tie} 2"


def share_lost(dss: Any, line: str, conductor: int) -> float:
    powers = []
    for command in ("open", "close"):
        dss.Text.Command(f"{command} {line} 1 {conductor}")
        dss.Text.Command("set controlmode=off")
        dss.Solution.Solve()
        powers.append(dss.Circuit.TotalPower()[0])
    return 1 - powers[0] / powers[1]


def random_events(
    survey: Any, ties: dict[str, list[str]], count: int, random: np.random.Generator
) -> list[Event]:
    """A quarter each of transfers, where a tie allows one, and of single conductors. They last one to four hours."""
    kw = survey.loads.set_index("name")["kw"]
    lines = {
        bus: elements[0]
        for bus, elements in survey.feeding.items()
        if elements[0].startswith("line.") and kw[survey.below[bus]].sum() >= LEAST_SHARE * kw.sum()
    }

    def above(bus: str) -> set[str]:
        return {bus} | above(survey.parent[bus]) if bus else set()

    transfers = [
        (lines[bus], 0, tie)
        for tie, (one, other) in ties.items()
        for bus in sorted((above(one) ^ above(other)) & set(lines))
        if len(survey.phases[bus]) == survey.property(f"{tie}.phases")
    ]
    whole = [(line, 0, "") for line in lines.values()]
    single = [(line, conductor, "") for line in lines.values() for conductor in (1, 2, 3)]
    single = [
        each
        for each in single
        if survey.property(f"{each[0]}.phases") == 3 and share_lost(survey.dss, *each[:2]) >= LEAST_SHARE
    ]
    kinds, room, events = [whole, single, whole, transfers or whole], DAYS * STEPS_A_DAY // count, []
    for k in range(count):
        first, options = k * room + int(random.integers(12, room - 60)), kinds[k % 4]
        events.append(
            Event(first, first + int(random.integers(12, 49)), *options[random.integers(len(options))])
        )
    return events


def simulated(study: Study, public: Path, name: str, count: int) -> tuple[Path, list[Event]]:
    case, script = study.folder / f"{name}-{study.seed}-{count}", public / "feeders" / FEEDERS[name]
    if not (case / "events.json").exists():
        sys.path.append(str(public / "tools"))
        fieldcase = importlib.import_module("fieldcase")

        feeder = pydsse.load_feeder(script)
        ties = {
            each.name: [feeder.buses.names[bus] for bus in feeder.buses.of_node[each.nodes[:, 0]]]
            for each in feeder.elements
            if each.kind == "line" and not each.status and each.nodes.max() < len(feeder.nodes)
        }
        random = np.random.default_rng(study.seed)
        while True:
            events = random_events(fieldcase.Survey(script), ties, count, random) if count else []
            with contextlib.suppress(
                AssertionError
            ):  # OpenDSS finds no solution for some phases that are fed back
                fieldcase.make(
                    script,
                    case,
                    DAYS,
                    study.seed,
                    events=[pair for each in events for pair in each.commands()],
                )
                break
        (case / "events.json").write_text(json.dumps(list(map(asdict, events))))
    return case, [Event(**each) for each in json.loads((case / "events.json").read_text())]


def estimated(script: Path, case: Path, voltage_meters: int | None, causal: bool) -> Estimate:
    meters, sensors = pd.read_parquet(case / "ami.parquet"), pd.read_csv(case / "sensors.csv")
    if voltage_meters:
        kept = np.random.default_rng(0).choice(
            np.sort(meters["meter"].unique()), voltage_meters, replace=False
        )
        meters["v"] = meters["v"].where(meters["meter"].isin(kept))
        sensors = sensors[
            ~sensors["channel"].str.startswith("v:load") | sensors["channel"].str[2:].isin(kept)
        ]
    return pydsse.estimate(script, [case / "scada.parquet", meters], sensors, causal=causal)


def matches(found: Estimate, event: Event) -> pd.Series:
    """A mask of the events found that start in time and name its element."""
    assert found.events is not None
    names = found.events["element"].str.split(" or | via ")
    named = names.map(lambda group: any(event.element in (name, name.rpartition(".")[0]) for name in group))
    return named & ((found.events["start"] - found.time[event.first]).abs() <= INTERVAL)


def false_events(found: Estimate, events: list[Event]) -> int:
    assert found.events is not None
    is_real = pd.Series(False, found.events.index)
    for each in events:
        is_real |= (found.events["start"] <= found.time[each.stop]) & (
            found.events["end"] >= found.time[each.first]
        )
    return int((~is_real).sum())


def beyond_four_sigmas(found: Estimate, case: Path, events: list[Event]) -> float:
    assert found.v_sigma is not None
    volts = pd.read_parquet(case / "truth/v_pu.parquet")
    volts = volts.loc[:, volts.max() > ENERGISED_PU]
    steps = np.concatenate([np.arange(each.first, each.stop) for each in events])
    nodes = pd.Index(found.nodes).get_indexer(volts.columns)
    base, cells = found.feeder.base_volts[nodes], np.ix_(steps, nodes)
    error = np.abs(np.abs(found.voltages[cells]) - volts.to_numpy()[steps] * base)
    return float(1 - (error <= 4 * found.v_sigma[cells]).mean())


def rows(study: Study, public: Path, name: str, count: int, causal: bool) -> Iterator[list[str]]:
    script = public / "feeders" / FEEDERS[name]
    (case, events), (quiet, _) = (simulated(study, public, name, each) for each in (count, 0))
    for voltage_meters in (None, 10):
        start = time.process_time()
        found = estimated(script, case, voltage_meters, causal)
        seconds = time.process_time() - start
        yield [
            name,
            str(voltage_meters or "all"),
            str(len(events)),
            str(sum(matches(found, each).any() for each in events)),
            f"{beyond_four_sigmas(found, case, events):.2%}",
            str(false_events(found, events)),
            str(false_events(estimated(script, quiet, voltage_meters, causal), [])),
            f"{seconds:.0f}",
        ]


def main() -> None:
    arguments, public = parser(__doc__, "events"), os.environ.get("PYDSSE_PUBLIC_DATA")
    arguments.add_argument("--feeders", nargs="+", choices=FEEDERS, default=["IEEE123Switches", "ckt5"])
    arguments.add_argument("--events", type=int, default=20, help="in the 14 days")
    arguments.add_argument("--causal", action="store_true")
    arguments.add_argument("--public-data", type=Path, default=public, required=not public)
    given = arguments.parse_args()
    study = Study(given.out, given.seed, "cpu")
    study.folder.mkdir(parents=True, exist_ok=True)
    found = [
        row
        for name in given.feeders
        for row in rows(study, given.public_data, name, given.events, given.causal)
    ]
    study.table("Events", HEADER, found)


if __name__ == "__main__":
    main()
