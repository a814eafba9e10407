"""Rounds of fitting: a power flow of the model as it stands, and then each patch's parameters, variances and questions."""

import numpy as np

from pydsse.calibration import bands, beliefs
from pydsse.calibration.hypotheses import Patch, inquire
from pydsse.calibration.model import SOURCE_UNKNOWNS, Model
from pydsse.calibration.questions import Answer, Key, Outcome
from pydsse.calibration.regression import Noise, Regression, Terms, completed
from pydsse.estimator import assumptions as assumed
from pydsse.progress import Progress

TRUNK_ROUNDS = 2  # which find the source, the taps and the capacitors before anything else is questioned
FEWEST_ROUNDS, MOST_ROUNDS = 4, 8
_LEAST_ERROR = 1e-4  # of a reading's mean: about what the linearisation leaves
_MEDIAN_SQUARE = 0.455  # of a standard normal


class Search:
    """`before` is how the model missed the readings until anything was questioned."""

    def __init__(self, model: Model) -> None:
        self.model = model
        sensors = model.history.sensors
        declared = (sensors.sigma(model.size) / model.size) ** 2
        self._assumed_noise = np.outer(
            beliefs.NOISE_SHARE**2 * declared + assumed.EXACT**2, np.ones(bands.COUNT)
        )
        self._assumed_noise[:, 0] = (
            declared + np.where(model.is_voltage, _LEAST_ERROR, assumed.FLOW_ERROR) ** 2
        )
        self._noise = [self._assumed_noise[each] for each in model.patches.channels]
        self._assumed = self._assumed_unknowns()
        self._unknowns = self._assumed.copy()
        self._at_roots: dict[int, np.ndarray] = {}
        self._shared_out = np.zeros_like(self._assumed_noise)
        self._gain_scale = 1.0
        self._first_shared = 2 * len(model.feeder.devices)
        self.shared_mean = np.zeros((2, len(model.shared)))  # what the readings alone say, and its variance

    def _assumed_unknowns(self) -> np.ndarray:
        """(unknowns, bands): each device's P, each one's Q, and the shared unknowns."""
        model, table = self.model, self.model.feeder.control_table
        moves = np.array(
            [assumed.OTHER_STATUS_PROBABILITY.get(each, 0.0) for each in table.moved_by.tolist()]
        )
        is_tap = table.kind == "tap"
        lasting = np.where(is_tap, assumed.TAP_SPREAD * table.step, table.highest / 2)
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
        model, patches = self.model, len(self.model.patches.channels)
        self._find_ratios()
        for turn in range(-TRUNK_ROUNDS, MOST_ROUNDS):
            progress("calibrating", turn + TRUNK_ROUNDS, TRUNK_ROUNDS + MOST_ROUNDS)
            self.flow, self.residual = model.linearised()
            if turn == 0:
                self.before = model.misfit(self.flow, self.residual)
            self._readings = model.readings()
            self._assumed, self._gap_variance = self._assumed_unknowns(), model.demand.variances()[1]
            self._unknowns[:, 0] = self._assumed[:, 0]
            self._linear = model.impedances.linearised(
                model.parameters.of_impedances, model.taps, self.flow.feeder
            )
            changed = [self._fit(number, turn) for number in range(patches if turn >= 0 else 1)]
            if turn >= 0:
                model.parameters.learn()
            if turn + 1 >= FEWEST_ROUNDS and not any(changed):
                break
        progress("calibrating", 1, 1)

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

    def _fit(self, number: int, turn: int) -> bool:
        """Returns whether an answer changed."""
        model, flow, parameters = self.model, self.flow, self.model.parameters
        channels = model.patches.channels[number]
        by_injection = flow.by_injection(channels)
        by_power = flow.by_power(by_injection)
        ports, elsewhere = self._elsewhere(number)
        by_root = flow.by_port_power(by_injection, ports)
        is_voltage = model.is_voltage[channels]
        model.own_drop = np.maximum(model.own_drop, np.abs(by_power.real * is_voltage).max(axis=1, initial=0))
        flows = np.flatnonzero(~is_voltage & (number > 0))
        directions = np.vstack(
            [
                *(by_power.real, by_power.imag, flow.by_shared[:, channels], by_root.real, by_root.imag),
                np.eye(len(channels))[flows],
            ]
        )
        unknowns = np.vstack(
            [self._unknowns, self._at_roots.get(number, elsewhere), self._shared_out[channels[flows]]]
        )
        is_own = model.patches.at_bus[model.tree.device_bus] == number
        learned = np.flatnonzero(
            np.concatenate([is_own, is_own, np.full(len(model.shared), number == 0), np.ones(len(elsewhere))])
        )
        self._noise[number][:, 0] = self._assumed_noise[channels, 0] * np.where(
            is_voltage, self._gain_scale, 1
        )
        noise = Noise(self._noise[number], directions, unknowns, learned)
        residual, present = completed(
            self.residual[channels], noise, by_power.real, self._gap_variance, model.demand.gaps
        )

        which = np.flatnonzero(parameters.patch == number)
        if number == 0 and turn < 1:  # its impedances would take up the services' errors
            which = which[:0]
        terms = self._terms(which, channels, by_injection, by_power)
        # Errors in other patches would mostly follow the day's course, as all customers do. So that is no evidence here.
        ignored = model.demand.courses if len(model.patches.channels) > 2 else model.demand.courses[:0]
        fit = Regression(residual, present, noise, terms, len(which), ignored)
        mean, variance = parameters.prior(which)
        for _ in range(2):
            fit.solve(parameters.values[which] - mean, variance)
            noise.learn(
                fit.weighted,
                present.mean(axis=1),
                self._assumed_noise[channels],
                np.vstack([self._assumed, elsewhere])[learned],
            )
        fit.solve(parameters.values[which] - mean, variance)
        unknowns[learned] = noise.unknowns
        self._unknowns, self._at_roots[number], _ = np.split(
            unknowns, np.cumsum([len(self._unknowns), len(elsewhere)])
        )
        if number == 0:
            self._follow_shared(fit, flow.by_shared[:, channels], is_voltage)
            # A reading that several patches use may count only once in all, so each gets a share of its weight.
            users = np.bincount(np.concatenate(model.patches.channels[1:]))[channels, None]
            self._shared_out[channels] = (users - 1) / np.transpose([np.diag(each) for each in noise.weights])
        patch = Patch(number, channels, model, flow, self._readings, by_injection, by_power, fit)
        outcome = inquire(patch, turn == 0).settled(fit) if turn >= 0 else Outcome()
        parameters.update(number, which, fit)
        model.answers |= outcome.answers
        if outcome.dated:
            question, since = outcome.dated
            if question.key.topic in ("recorded", "reversed", "clock"):
                model.device_since[question.devices] = since
            model.channel_since[question.channels] = np.maximum(model.channel_since[question.channels], since)
        return outcome.changed or outcome.dated is not None

    def _elsewhere(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Errors elsewhere act on a patch as power at its roots would. The ports of that, and its assumed variances."""
        feeder = self.model.feeder
        nodes = np.flatnonzero(
            np.isin(feeder.buses.of_node, self.model.patches.roots[number]) & feeder.phase_nodes
        )
        kw = assumed.FLOW_ERROR * np.abs(self.flow.steps.power[0]).sum() / 3
        ports = np.column_stack([nodes, np.full(len(nodes), len(feeder.nodes))])
        return ports, np.full((2 * len(nodes), bands.COUNT), kw**2)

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

    def _follow_shared(self, fit: Regression, directions: np.ndarray, is_voltage: np.ndarray) -> None:
        """Takes the shared unknowns' posterior means, and sees whether the meters' gains are worse than declared."""
        model, variance = self.model, self._unknowns[self._first_shared :]
        scores = directions @ (fit.weighted + fit.noise.weighted(fit.unused))
        model.shared = bands.joined(scores * np.repeat(variance, bands.sizes(len(model.history)), axis=1))
        self.flow.further = model.shared - model.in_flow
        model.learn_power_factor()
        information = np.maximum(
            np.einsum("km,mn,kn->k", directions, fit.noise.weights[0], directions), 1e-12
        )
        self.shared_mean = np.array(
            [scores[:, 0] / information, np.maximum(1 / information - variance[:, 0], 0)]
        )
        squares = (fit.weighted[:, 0] ** 2 / np.diag(fit.noise.weights[0]))[is_voltage]
        self._gain_scale = max(self._gain_scale * np.median(squares) / _MEDIAN_SQUARE, 1.0)
