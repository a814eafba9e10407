"""Rounds of fitting: a power flow of the model as it stands, and then each patch's parameters, variances and questions."""

import numpy as np

from pydsse.calibration import bands, beliefs
from pydsse.calibration.gaps import Gaps
from pydsse.calibration.hypotheses import Patch, inquire, stopped_meters
from pydsse.calibration.model import SOURCE_UNKNOWNS, Model
from pydsse.calibration.questions import Answer, Key
from pydsse.calibration.regression import Noise, Regression, Terms
from pydsse.estimator import assumptions as assumed
from pydsse.progress import Progress

TRUNK_ROUNDS = 3  # which find the source, the taps and the capacitors before anything else is questioned
FEWEST_ROUNDS, MOST_ROUNDS = 4, 8
_MEDIAN_SQUARE = 0.455  # of a standard normal
_MEDIAN_EFFICIENCY = 0.37  # of a variance from that median, against one from the mean square
_LEVELS = (0.03, 0.97)  # the quantiles of a bank's status that are its lowest and its highest
_NOTHING = np.zeros(0, int)


class Search:
    """At first only the shared unknowns are fitted, and `before` is how the script then misses the readings.

    `flow` and `trunk` are those of the latest round. Of the shared unknowns' means, `mean_covariance` is the posterior's,
    and `seen_mean` and `seen_variance` are what the readings alone say of each.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        sensors = model.history.sensors
        declared = (sensors.sigma(model.size) / model.size) ** 2
        self._assumed_noise = np.outer(
            beliefs.NOISE_SHARE**2 * declared + assumed.EXACT**2, np.ones(bands.COUNT)
        )
        self._assumed_noise[:, 0] = (
            declared + np.where(model.is_voltage, beliefs.LEAST_ERROR, assumed.FLOW_ERROR) ** 2
        )
        self._noise = [self._assumed_noise[each] for each in model.patches.channels]
        self._assumed = self._assumed_unknowns()
        self._unknowns = self._assumed.copy()
        self._at_roots: dict[int, np.ndarray] = {}
        self._shared_out = np.zeros_like(self._assumed_noise)
        self._gain_scale = 1.0
        self._centre = np.zeros(len(model.shared))  # of the prior of each shared unknown's mean
        self.seen_mean = np.zeros(len(model.shared))

        self._find_ratios()
        for _ in range(TRUNK_ROUNDS):
            self._linearise()
            self._fit(0, _NOTHING)
        self.before = model.misfit(self.flow, self.residual)

    def _assumed_unknowns(self) -> np.ndarray:
        """(unknowns, bands): each device's P, each one's Q, and the shared unknowns."""
        model, table = self.model, self.model.feeder.control_table
        moves = np.array(
            [assumed.OTHER_STATUS_PROBABILITY.get(each, 0.0) for each in table.moved_by.tolist()]
        )
        is_tap = table.kind == "tap"
        lasting = np.where(
            is_tap, assumed.TAP_SPREAD * table.step, np.sqrt(moves * (1 - moves)) * table.highest
        )
        varying = np.where(is_tap, table.step, moves * table.highest)
        source = [assumed.SOURCE_SPREAD, *[assumed.UNBALANCE_SPREAD] * (SOURCE_UNKNOWNS - 1)]
        factors = model.demand.factor_spreads
        shared = np.tile(
            np.concatenate([np.multiply(source, 0.3), varying[model.controls], factors * 0.3]),
            (bands.COUNT, 1),
        )
        shared[0] = np.concatenate([np.multiply(source, [1, 3, 3]), lasting[model.controls], factors])
        return np.vstack([model.demand.variances()[0], shared.T**2])

    def run(self, progress: Progress) -> None:
        """After the first rounds, only the patches whose answers still change are fitted again."""
        due = np.arange(len(self.model.patches.channels)) > 0
        for turn in range(MOST_ROUNDS):
            progress("calibrating", turn, MOST_ROUNDS)
            # The other patches must see what the trunk's has changed, or they would explain it a second time.
            for _ in range(TRUNK_ROUNDS):
                self._linearise()
                if not self._question(0, turn):
                    break
                due[1:] = True
            for number in (1 + np.flatnonzero(due[1:] | (turn < FEWEST_ROUNDS))).tolist():
                due[number] = self._question(number, turn)
            if turn < FEWEST_ROUNDS:
                self.model.parameters.learn()
            if turn + 1 >= FEWEST_ROUNDS and not due.any():
                break
        progress("calibrating", 1, 1)

    def _question(self, number: int, turn: int) -> bool:
        """Fits a patch, and returns whether an answer changed."""
        model = self.model
        which = np.flatnonzero(model.parameters.patch == number)
        if number == turn == 0:  # the trunk's impedances would take up the services' errors
            which = _NOTHING
        patch = self._fit(number, which)
        changed = model.accept(inquire(patch, turn == 0).settled(patch.fit))
        model.stopped |= stopped_meters(patch)
        model.parameters.update(number, which, patch.fit)
        return changed

    def _linearise(self) -> None:
        model = self.model
        self.flow, self.residual = model.linearised()
        self._readings = model.readings()
        self._assumed, self._gap_variance = self._assumed_unknowns(), model.demand.variances()[1]
        self._unknowns[:, 0] = self._assumed[:, 0]
        self._bound_banks()
        self._linear = model.impedances.linearised(
            model.parameters.of_impedances, model.taps, self.flow.feeder
        )

    def _bound_banks(self) -> None:
        """A bank is neither less than off nor more than on. Where the readings alone would pass that, its mean is held there."""
        model, table = self.model, self.model.feeder.control_table
        is_bank = table.kind[model.controls] == "capacitor"
        rows, banks = model.of_controls.start + np.flatnonzero(is_bank), model.controls[is_bank]
        change = model.shared[rows] - model.shared[rows].mean(axis=1, keepdims=True)
        low, high = np.quantile(change, _LEVELS, axis=1).reshape(2, -1) + model.feeder.state[banks]
        seen, least, most = self.seen_mean[rows], -low, table.highest[banks] - high
        held = (np.minimum(np.maximum(seen, least), most) + np.maximum(np.minimum(seen, most), least)) / 2
        self._centre[rows] = np.where(held != seen, held, 0)
        self._unknowns[2 * len(model.feeder.devices) + rows[held != seen], 0] = (
            assumed.PRIMARY_IMPEDANCE_SPREAD**2
        )

    def _find_ratios(self) -> None:
        """A voltage far from the script's has a wrong ratio, which would drag the source along."""
        model = self.model
        volts = np.append(model.feeder.voltages, 0)
        channels = np.flatnonzero(model.is_voltage)
        expected = np.abs(volts[model.channels.index[channels]] - volts[model.channels.other[channels]])
        off = np.log(np.nanmedian(model.history.values[channels], axis=1) / np.maximum(expected, 1e-9))
        far = (np.abs(off) > 2 * beliefs.VOLTAGE_GAINS.max()) & model.feeder.phase_nodes[
            model.channels.node[channels]
        ]
        for k, gain in zip(channels[far].tolist(), off[far].tolist(), strict=True):
            model.answers[Key("gain", k)] = Answer(gain, 1.0, 1.0, 0.0, np.inf)

    def _fit(self, number: int, which: np.ndarray) -> Patch:
        """Fits some parameters, and the variances that the patch owns."""
        model, flow = self.model, self.flow
        channels = model.patches.channels[number]
        by_injection = flow.by_injection(channels)
        by_power = flow.by_power(by_injection)
        drops = np.abs(by_power.real * model.is_voltage[channels]).max(axis=1, initial=0)
        model.own_drop = np.maximum(model.own_drop, drops)
        noise, learned, assumed_unknowns = self._noise_of(number, by_injection, by_power)

        residual = self.residual[channels] - (self._centre @ flow.by_shared[:, channels])[:, None]
        gaps = Gaps(residual, noise, by_power.real, self._gap_variance, model.demand.gaps)
        is_own = model.patches.at_bus[model.tree.device_bus] == number
        model.spikes[is_own] |= gaps.spikes[is_own] & model.demand.is_unusual(is_own)

        # Errors in other patches would mostly follow the day's course, as all customers do. So that is no evidence here.
        ignored = model.demand.courses[:0] if model.patches.is_whole else model.demand.courses
        trusted = bands.last_slower_than(beliefs.SHORTEST_PERIOD_HOURS / model.history.hours)
        fit = Regression(
            gaps.filled,
            gaps.heard,
            noise,
            self._terms(which, channels, by_injection, by_power),
            len(which),
            ignored,
            trusted,
        )
        mean, variance = model.parameters.prior(which)
        for _ in range(2):
            fit.solve(model.parameters.values[which] - mean, variance)
            noise.learn(
                fit.weighted, gaps.present.mean(axis=1), self._assumed_noise[channels], assumed_unknowns
            )
        fit.solve(model.parameters.values[which] - mean, variance)
        self._unknowns[learned], self._at_roots[number] = np.split(noise.unknowns, [len(learned)])

        patch = Patch(
            number,
            channels,
            model,
            flow,
            self._readings,
            by_injection,
            by_power,
            fit,
            self._unknowns[: len(by_power)],
        )
        if number == 0:
            self.trunk = patch
            self._learn_from_trunk(fit, channels)
        return patch

    def _noise_of(
        self, number: int, by_injection: np.ndarray, by_power: np.ndarray
    ) -> tuple[Noise, np.ndarray, np.ndarray]:
        """Also the unknowns whose variances the patch owns, and the assumed variances of all that it learns."""
        model, flow, feeder = self.model, self.flow, self.model.feeder
        channels = model.patches.channels[number]
        is_voltage, is_own = model.is_voltage[channels], model.patches.at_bus[model.tree.device_bus] == number
        owned = np.flatnonzero(np.concatenate([is_own, is_own, np.full(len(model.shared), number == 0)]))

        # Errors elsewhere act on a patch as power at its roots would.
        roots = np.flatnonzero(
            np.isin(feeder.buses.of_node, model.patches.roots[number]) & feeder.phase_nodes
        )
        by_root = flow.by_port_power(
            by_injection, np.column_stack([roots, np.full(len(roots), len(feeder.nodes))])
        )
        kw = assumed.FLOW_ERROR * np.abs(flow.steps.power[-1]).sum() / 3
        at_roots = np.full((2 * len(roots), bands.COUNT), kw**2)

        flows = np.flatnonzero(~is_voltage & (number > 0))
        directions = [by_power.real, by_power.imag, flow.by_shared[:, channels], by_root.real, by_root.imag]
        variances = [self._unknowns, self._at_roots.get(number, at_roots), self._shared_out[channels[flows]]]
        self._noise[number][:, 0] = self._assumed_noise[channels, 0] * np.where(
            is_voltage, self._gain_scale, 1
        )
        noise = Noise(
            self._noise[number],
            np.vstack([*directions, np.eye(len(channels))[flows]]),
            np.vstack(variances),
            np.append(owned, len(self._unknowns) + np.arange(len(at_roots))),
        )
        return noise, owned, np.vstack([self._assumed[owned], at_roots])

    def _terms(
        self, which: np.ndarray, channels: np.ndarray, by_injection: np.ndarray, by_power: np.ndarray
    ) -> Terms:
        """The effects of some parameters."""
        model, flow, parameters, demand = self.model, self.flow, self.model.parameters, self.model.demand
        position = np.full(len(parameters.values), -1)
        position[which] = np.arange(len(which))
        owner, injected, by_volts = self._linear
        rows = np.flatnonzero(position[owner] >= 0)
        direction = injected[rows] @ by_injection * model.is_voltage[channels]
        parts = [Terms.of_phasors(position[owner[rows]], direction, by_volts[rows] @ flow.voltages)]

        own = position[parameters.first_device :]
        sloped, sized = (np.flatnonzero((own >= 0) & mask) for mask in (demand.has_p, ~demand.has_p))
        parts.append(Terms(own[sloped], by_power[sloped].imag, demand.by_slope(sloped)))
        parts.append(Terms(own[sized], by_power[sized].real, demand.by_swing(sized).real))
        parts.append(Terms(own[sized], by_power[sized].imag, demand.by_swing(sized).imag))
        return Terms.joined(parts)

    def _learn_from_trunk(self, fit: Regression, channels: np.ndarray) -> None:
        """The shared unknowns' posterior means, how large the meters' gains are, and what each flow's reading weighs."""
        model, variance = self.model, self._unknowns[-len(self.model.shared) :]
        scores = self.flow.by_shared[:, channels] @ (fit.weighted + fit.noise.weighted(fit.unused))
        model.shared = bands.joined(scores * np.repeat(variance, bands.sizes(len(model.history)), axis=1))
        model.shared += self._centre[:, None]
        self.flow.further = model.shared - model.in_flow
        model.learn_power_factor()
        directions = self.flow.by_shared[:, channels]
        information = directions @ fit.noise.weights[0] @ directions.T
        own = np.maximum(np.diag(information), 1e-12)
        self.seen_mean, self.seen_variance = (
            self._centre + scores[:, 0] / own,
            np.maximum(1 / own - variance[:, 0], 0),
        )
        self.mean_covariance = np.diag(variance[:, 0]) - variance[:, :1] * information * variance[:, 0]

        weights = np.transpose([np.diag(each) for each in fit.noise.weights])
        squares = (fit.weighted[:, 0] ** 2 / weights[:, 0])[model.is_voltage[channels]]
        seen, count = (
            self._gain_scale * np.median(squares) / _MEDIAN_SQUARE,
            len(squares) * _MEDIAN_EFFICIENCY,
        )
        self._gain_scale = (count * seen + assumed.PRIOR_WEIGHT) / (count + assumed.PRIOR_WEIGHT)

        # A reading that several patches use may count only once in all, so each gets a share of its weight.
        users = np.bincount(np.concatenate(model.patches.channels[1:]))[channels, None]
        self._shared_out[channels] = (users - 1) / weights
