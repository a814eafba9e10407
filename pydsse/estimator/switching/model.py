"""All that the search for switching needs of one prior and one set of sensors."""

from collections.abc import Callable
from functools import lru_cache

from pydsse.estimator.problem import Problem
from pydsse.estimator.smoother import Problems
from pydsse.estimator.switching.changes import Changes, State, physical
from pydsse.estimator.switching.contact import Meters
from pydsse.estimator.switching.flow_steps import FlowSteps
from pydsse.estimator.switching.networks import Network
from pydsse.estimator.switching.screening import Screen

KEPT_NETWORKS = 32


class Model:
    """Networks and screens are made on first use."""

    def __init__(self, problems: Problems) -> None:
        changes = Changes(problems)
        self.problems, self.changes = problems, changes
        self.meters = Meters(problems.sensors, changes)
        self.flow_steps = FlowSteps(problems, changes)
        self.network: Callable[[State], Network] = lru_cache(KEPT_NETWORKS)(
            lambda state: Network(problems, state)
        )
        self.screen: Callable[[Problem], Screen] = lru_cache(None)(lambda problem: Screen(problem, changes))

    def visible(self, state: State) -> State:
        """Without what is too small for any flow meter, if there are such meters."""
        is_visible = self.flow_steps.is_visible
        return frozenset(
            change
            for change in physical(state)
            if change.kind != "outage" or is_visible[self.changes.section_of(change)] or not is_visible.any()
        )
