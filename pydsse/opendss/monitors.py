"""The monitors that a feeder's script defines."""

from functools import lru_cache

from pydsse.grid.feeder import Feeder
from pydsse.opendss.circuit import reopen_engine


@lru_cache(1)  # each monitor has a file of its own
def monitored(feeder: Feeder) -> dict[str, tuple[str, list[str], bool]]:
    """By monitor: its element, the node at each conductor of its terminal, and whether that is the first.

    The ground's name is empty.
    """
    found = {}
    nodes = (*feeder.nodes, "")
    with reopen_engine(feeder) as engine:
        monitors = engine.dss.Monitors
        for name in monitors.AllNames() if monitors.Count() else ():
            monitors.Name(name)
            element, terminal = monitors.Element().lower(), monitors.Terminal()
            engine.activate(element)
            if engine.dss.CktElement.Enabled():
                conductors = engine.conductors().reshape(engine.dss.CktElement.NumTerminals(), -1)[
                    terminal - 1
                ]
                found[name.lower()] = (element, [nodes[k] for k in conductors], terminal == 1)
    return found
