"""The base case of a feeder whose elements have changed."""

from dataclasses import replace

import numpy as np

from pydsse.errors import FeederError
from pydsse.grid import topology
from pydsse.grid.feeder import Feeder
from pydsse.physics.solver import Solver


def with_base_case_solved(feeder: Feeder) -> Feeder:
    """With the voltages, drawn powers and masks of its own power flow, in which no control moves.

    Raises FeederError if there is no solution at base load.
    """
    found = Solver.of(feeder).solve(feeder.nominal_power, with_currents=True)
    if not found.converged.all():
        raise FeederError(f"{feeder.name} has no power flow solution at base load")
    energised = topology.find_energised(feeder.network, feeder.sources, feeder.branches)
    voltages = np.where(energised, found.voltages[0], 0)
    floating = topology.find_floating(
        feeder.network, feeder.sources, voltages, feeder.base_volts, feeder.buses.of_node
    )
    return replace(
        feeder, voltages=voltages, drawn_power=found.drawn[0], energised=energised, floating=floating
    )
