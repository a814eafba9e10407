"""One prior and one set of channels on one clock, made ready for the solver."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from pydsse.estimator import assumptions as assumed
from pydsse.estimator.equations import Equations
from pydsse.estimator.prior import Meters, Prior, Process, covariance_of, nominal_size, supply_limit
from pydsse.metering.measure import wrapped
from pydsse.metering.quantities import ANGLES
from pydsse.metering.sensors import Sensors
from pydsse.physics.posterior import METER, SOURCE_VARIABLES, Gaussian, Observations, Posterior

TOLERANCE, EXACT_TOLERANCE = 3e-3, 3e-5  # exact readings deserve a further Gauss-Newton step
# A step is searched for faults only if some reading is this many sigmas from what the others predict.
LIMIT = 3.5  # below which no rare explanation matters
OWN_LIMIT = 6.0  # for a device's own reading, among up to so many of those
OWN_READINGS = 250
NEGLIGIBLE = 1e-6  # a variance of a control, in its steps squared
_ERROR_BARS = frozenset(("v_variance", "angle_variance", "power_variance", "modulus_variance"))


class Problem:
    """The unknowns are means over `hours`, or with `within` their deviations from a mean over that long.

    The solver's z is the devices' factors, the source's magnitude unless steps are independent, and then the change of
    each doubtful control in its own steps. `samples` counts by channel the readings behind one value, and
    `samples_within` those in the longer mean. On a switched network, the meters keep the sizes of the
    `unswitched` problem, and the script's error in what the switching does to a flow adds to its noise.
    """

    def __init__(
        self,
        prior: Prior,
        sensors: Sensors,
        meters: Meters,
        equations: Equations,
        hours: float = 0.0,
        within: float | None = None,
        samples: np.ndarray | float = 1.0,
        samples_within: np.ndarray | float = np.inf,
        unswitched: "Problem | None" = None,
    ) -> None:
        self.prior, self.sensors, self.meters, self.equations = prior, sensors, meters, equations
        self.channels = channels = sensors.channels
        self.hours, self.within, self._unswitched = hours, within, unswitched
        self.shared = prior.devices.factors.shape[1] + (not prior.independent)
        self.is_voltage = channels.of("v", "vre", "vim")
        self.is_signed = channels.of("p", "q")
        self.is_report = channels.place == "control"
        self._angles = np.flatnonzero(channels.of(*ANGLES))
        self.size = np.sqrt(np.abs(prior.devices.mean) ** 2 + prior.devices.variance @ [1, 0, 1])

        self.usual, spread = self._blind(self._varying(0.0, None))
        self.usual_spread = np.sqrt(spread)
        self.channel_size: np.ndarray = unswitched.channel_size if unswitched else self._channel_sizes()
        self.gross_width = self.channel_size * np.where(self.is_voltage, assumed.GROSS_VOLTAGE_SPREAD, 1)
        self.declared_variance = sensors.sigma(np.where(self.is_signed, self.channel_size, self.usual)) ** 2
        self.is_exact = (sensors.absolute / self.channel_size + sensors.share < 2e-4) & ~self.is_report
        self.is_exact[self._angles] = False
        self.averaging = 1 / np.asarray(samples) - 1 / np.asarray(samples_within)
        self.noise_multiple = meters.noise * self.averaging + meters.slow_noise * (within is None)
        self.gaussian = replace(
            self._varying(hours, within),
            meters=self._meter_table(),
            tolerance=EXACT_TOLERANCE if self.is_exact.any() else TOLERANCE,
            mirrored_limit=LIMIT,
        )
        self._between: dict[tuple[float, float], np.ndarray] = {}

    @cached_property
    def latent_units(self) -> np.ndarray:
        """The spread of each shared entry of z on this clock, as a share of its fitted spread."""
        processes = self.prior.devices.factor_process, self.prior.source.process
        return np.sqrt(np.concatenate([_share(each, self.hours, self.within) for each in processes]))[
            : self.shared
        ]

    @property
    def usual_variance(self) -> np.ndarray:
        """By channel: of its prediction from all the others."""
        return self._estimating.meters["usual_variance"]

    def _varying(self, hours: float, within: float | None) -> Gaussian:
        devices, source, controls = self.prior.devices, self.prior.source, self.equations.doubtful
        free = SOURCE_VARIABLES + len(controls)
        free_mean = np.zeros(free, complex)
        free_mean[:SOURCE_VARIABLES] = source.mean
        free_covariance = np.zeros((free, 3))
        free_covariance[:SOURCE_VARIABLES, ::2] = source.variance * _share(source.process, hours, within)
        free_factors = np.zeros((free, self.shared + len(controls)))
        free_factors[SOURCE_VARIABLES:, self.shared :] = np.diag(self.equations.control_steps)
        if not self.prior.independent:
            free_factors[0, self.shared - 1] = np.sqrt(free_covariance[0, 0])
            free_covariance[0, 0] = 0
        meters = np.ones(len(self.channels), METER)
        return Gaussian(
            mean=devices.mean,
            factors=np.ascontiguousarray(
                devices.factors * np.sqrt(_share(devices.factor_process, hours, within))
            ),
            own=devices.own * _share(devices.own_process, hours, within)[:, None],
            free_mean=free_mean,
            free_factors=free_factors,
            free_covariance=free_covariance,
            meters=meters,
        )

    def usual_steps(self, values: np.ndarray) -> Observations:
        """Each doubtful control is about a step from where it usually is."""
        values = np.atleast_2d(values)
        return Observations(values, state=np.tile(self.prior.controls.usual, (len(values), 1)))

    @cached_property
    def prediction_variance(self) -> np.ndarray:
        """By channel: of a reading about what a survey predicts from all the others."""
        found = self._usually(self.gaussian, ("expected_variance", "noise_variance"))
        return np.nan_to_num(found.noise_variance / found.redundancy)[0]

    def _blind(self, gaussian: Gaussian) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's mean and variance with no reading."""
        nothing = self.usual_steps(np.full(len(self.channels), np.nan))
        found = self.equations.conditioner.solve(gaussian, nothing, ("expected", "expected_variance"))
        return np.nan_to_num(found.expected[0]), np.nan_to_num(found.expected_variance[0])

    def variance_between(self, shorter: float, longer: float) -> np.ndarray:
        """By channel: of a mean over the shorter time about the mean over the longer."""
        if (shorter, longer) not in self._between:
            self._between[shorter, longer] = self._blind(self._varying(shorter, longer))[1]
        return self._between[shorter, longer]

    def _channel_sizes(self) -> np.ndarray:
        """Nominal volts, a radian, or the usual apparent power or current."""
        channels, feeder = self.channels, self.channels.feeder
        volts = feeder.base_volts[channels.node]
        square = self.usual**2 + self.usual_spread**2
        apparent = np.bincount(channels.meter, square * self.is_signed, len(channels))[channels.meter]
        least = np.min(nominal_size(feeder), initial=1.0)
        size = np.maximum(
            np.sqrt(np.where(self.is_signed, apparent, square)),
            np.where(self.is_signed, 1, 1000 / volts) * least,
        )
        size = np.where(self.is_voltage, volts, size)
        size[self._angles] = np.degrees(1)
        return size

    def _meter_table(self) -> np.ndarray:
        meters, sensors, channels = self.meters, self.sensors, self.channels
        multiple = self.noise_multiple
        floor = assumed.NOISE_FLOOR * sensors.share * channels.of("p", "q", "i")
        table = np.zeros(len(channels), METER)
        table["gain"], table["offset"] = meters.gain, meters.offset
        table["absolute"] = sensors.absolute * np.sqrt(multiple)
        table["share"] = sensors.share * np.sqrt(multiple)
        table["floor"] = (
            multiple * floor**2 + np.maximum(multiple, 1) * assumed.EXACT**2
        ) * self.channel_size**2
        table["floor"] += meters.rounding**2 / 12 * self.averaging
        if self.within is None:  # a meter that the history lacked also sees the errors that last
            lasting = self.prior.lasting
            errors = np.where(self.is_voltage, lasting.voltage[channels.node], 0)
            errors[self._angles] = lasting.angle[channels.node[self._angles]]
            table["floor"] += ~meters.learned * errors * self.channel_size**2
        if self._unswitched and self.within is None:
            moved = (self.usual - self._unswitched.usual) * (self.equations.device < 0)
            table["floor"] += channels.of("p", "q", "i") * (assumed.SWITCHING_ERROR * moved) ** 2
        return table

    @cached_property
    def _estimating(self) -> Gaussian:
        """The prior that the estimate takes, with what each reading's neighbours usually predict of it."""
        gaussian = self.gaussian
        if self.prior.independent:
            gaussian = replace(gaussian, own=gaussian.own + covariance_of(gaussian.factors))
        return self._with_usual_variance(
            gaussian, len(self.equations.doubtful) + self.shared * self.prior.independent
        )

    @cached_property
    def _surveying(self) -> Gaussian:
        return self._with_usual_variance(self.gaussian, 0)

    def _with_usual_variance(self, gaussian: Gaussian, held: int) -> Gaussian:
        gaussian = replace(gaussian, held=held)
        found = self._usually(gaussian, ("expected_variance", "noise_variance"))
        noise, meters = found.noise_variance[0], gaussian.meters.copy()
        redundancy = found.redundancy[0]
        meters["usual_variance"] = np.nan_to_num(noise / redundancy - noise)
        limit = LIMIT * np.sqrt(1 + np.nan_to_num(self.declared_variance * redundancy / noise))
        is_own = self.equations.device >= 0
        # Loads have heavy tails, so the largest of many grows like a power of their number.
        own_limit = OWN_LIMIT * max(is_own.sum() / OWN_READINGS, 1) ** (1 / 8)
        meters["limit"] = np.where(is_own, own_limit, limit)
        return replace(gaussian, meters=meters)

    def _usually(self, gaussian: Gaussian, wanted: tuple[str, ...]) -> Posterior:
        """At a step that has every reading."""
        values = self.usual * self.meters.gain + self.meters.offset
        return self.equations.conditioner.solve(gaussian, self.usual_steps(values), wanted)

    @cached_property
    def usual_probe_variance(self) -> np.ndarray:
        """(1, probes) of what the relays sense, with z known."""
        return self._usually(self.gaussian, ("probe_own_variance",)).probe_own_variance

    def solve(self, given: Observations, wanted: Iterable[str], decided: bool) -> Posterior:
        """Once the controls are `decided`, their doubt goes into the error bars alone."""
        wanted = tuple(wanted)
        found = self._solved(self._estimating if decided else self._surveying, given, wanted)
        for name in _ERROR_BARS.intersection(wanted) if self.prior.independent else ():
            getattr(found, name).T.real *= self._counted_once[name].real[:, None]
            if name == "power_variance":
                found.power_variance.imag *= self._counted_once[name].imag
        return found

    @cached_property
    def _counted_once(self) -> dict[str, np.ndarray]:
        """For independent devices: the share of each variance that is left once no error is counted twice.

        A device's own variance then holds the factors' part, and the held factors add it again. What that part
        contributes is the derivative of the variances by it, taken at a usual step.
        """
        gaussian, small = self._estimating, 1e-2
        less = replace(gaussian, own=gaussian.own - small * covariance_of(gaussian.factors))
        whole, reduced = (self._usually(each, tuple(_ERROR_BARS)) for each in (gaussian, less))
        shares = {}
        for name in _ERROR_BARS:
            before, after = (np.ascontiguousarray(getattr(each, name)[0]) for each in (whole, reduced))
            ratio = np.divide(
                after.view(float),
                before.view(float),
                out=np.ones(before.view(float).shape),
                where=before.view(float) > 0,
            )
            shares[name] = np.clip(1 - (1 - ratio) / small, 0.5, 1).view(before.dtype)
        return shares

    def judge(self, given: Observations, wanted: Iterable[str], decided: bool) -> Posterior:
        """Always with the devices' correlation, or loads that rise together would look like broken meters."""
        held = len(self.equations.doubtful) * decided
        return self._solved(replace(self.gaussian, held=held), given, tuple(wanted))

    def linearised(self, given: Observations, wanted: Iterable[str]) -> Posterior:
        """One Gauss-Newton step of a survey, however far the readings are from this network."""
        return self._solved(replace(self.gaussian, tolerance=np.inf), given, tuple(wanted))

    def _solved(self, gaussian: Gaussian, given: Observations, wanted: tuple[str, ...]) -> Posterior:
        """An entry of z that is held, and that adds nothing to an error bar, is left out."""
        rank = gaussian.free_factors.shape[1]
        kept = np.arange(rank) < rank - gaussian.held
        if not _ERROR_BARS.isdisjoint(wanted):
            kept[: self.shared] = True
            if given.latent_precision is not None:
                kept |= (
                    np.diagonal(given.latent_precision, axis1=1, axis2=2).min(axis=0, initial=np.inf)
                    < 1 / NEGLIGIBLE
                )
        if not kept.all():
            gaussian = replace(
                gaussian,
                factors=gaussian.factors if kept[: self.shared].all() else gaussian.factors[:, :0],
                free_factors=np.ascontiguousarray(gaussian.free_factors[:, kept]),
                held=gaussian.held - int((~kept).sum()),
            )
            if given.latent_precision is not None and given.latent_vector is not None:
                precision, vector = given.latent_precision[:, kept][:, :, kept], given.latent_vector[:, kept]
                given = replace(given, latent_precision=precision, latent_vector=vector)
        return self.equations.conditioner.solve(gaussian, given, wanted)

    @cached_property
    def _services(self) -> tuple[np.ndarray, np.ndarray]:
        """The voltage channels at devices whose P is metered, and those P channels."""
        channels, branches = self.channels, self.channels.feeder.branches
        own = np.flatnonzero((self.equations.device >= 0) & channels.of("p"))
        of_device, of_node = np.full(len(self.size), -1), np.full(len(channels.feeder.nodes) + 1, -1)
        of_device[self.equations.device[own]] = own
        np.maximum.at(of_node, branches.ends[:, 0], of_device[branches.device])
        voltages = np.flatnonzero(channels.of("v") & (of_node[channels.node] >= 0))
        return voltages, of_node[channels.node[voltages]]

    def service_noise(self, values: np.ndarray) -> list[np.ndarray]:
        """A variance to add, if any: a wrong service's error grows with its customer's power, beyond the usual range."""
        voltages, powers = self._services
        size = self.size[self.equations.device[powers]]
        beyond = np.fmax(((values[:, powers] - self.usual[powers]) / size) ** 2 - 1, 0)
        if not beyond.any():
            return []
        noise, error = (
            np.zeros(values.shape, order="F"),
            self.prior.lasting.voltage[self.channels.node[voltages]],
        )
        noise[:, voltages] = beyond * error * self.channel_size[voltages] ** 2
        return [noise]

    def residual(self, values: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """NaN where there is no reading, and for a control's report."""
        residual = (values - self.meters.offset) / self.meters.gain - expected
        residual[:, self._angles] = wrapped(residual[:, self._angles])
        residual[:, self.is_report] = np.nan
        return residual

    def implausible(self, values: np.ndarray, strictness: float = 1.0) -> np.ndarray:
        """Readings that no state of the feeder explains, and that would keep the solver from converging."""
        return np.abs(self.residual(values, self.usual)) > strictness * self._reach

    @cached_property
    def _reach(self) -> np.ndarray:
        if self._unswitched:
            return self._unswitched._reach
        feeder, owner = self.channels.feeder, self.equations.device
        supply = np.append(supply_limit(feeder), nominal_size(feeder).sum())[owner]
        reach = np.maximum(assumed.PLAUSIBLE_SIZES * self.channel_size, 2 * supply * self.is_signed)
        return np.where(
            self.is_voltage | self.channels.of("vang"),
            assumed.PLAUSIBLE_VOLTAGE * self.channel_size + 6 * self.usual_spread,
            reach,
        )

    @cached_property
    def jumps(self) -> np.ndarray:
        """(components, devices + source variables): the variance that each component adds. The first adds none."""
        if self._unswitched:
            return self._unswitched.jumps
        feeder = self.channels.feeder
        size = np.maximum(self.size, nominal_size(feeder))
        spreads = [0 * size, assumed.OWN_JUMP[0] * np.sqrt(self.gaussian.own @ [1, 0, 1])]
        spreads += [multiple * size for multiple, _ in assumed.SIZE_JUMPS]
        devices = np.minimum(spreads, np.maximum(supply_limit(feeder), size))
        if self.within is not None:  # a large jump would show in the interval's mean
            unseen = ~np.isin(np.arange(len(size)), self.equations.device)
            devices[:, unseen] = np.minimum(devices, assumed.SIZE_JUMPS[0][0] * self.size)[:, unseen]
        source = np.zeros((len(devices), SOURCE_VARIABLES))
        source[1 : 1 + len(assumed.SOURCE_JUMPS)] = np.array(assumed.SOURCE_JUMPS)[:, :1]
        return np.hstack([devices, source]) ** 2

    @cached_property
    def jump_log_prior(self) -> np.ndarray:
        probability = np.full(self.jumps.shape, 1e-300)
        probability[0] = 1
        probability[1:, :-SOURCE_VARIABLES] = np.array([assumed.OWN_JUMP, *assumed.SIZE_JUMPS])[:, 1:]
        probability[1:, :-SOURCE_VARIABLES] *= self.prior.devices.jump_rate
        if self.is_voltage.any():
            sags = np.array(assumed.SOURCE_JUMPS)[:, 1:]
            unbalanced = np.append(1, np.full(SOURCE_VARIABLES - 1, assumed.GROSS_PROBABILITY))
            probability[1 : 1 + len(sags), -SOURCE_VARIABLES:] = sags * unbalanced
        return np.log(probability)

    def log_prior_of(self, widening: np.ndarray) -> np.ndarray:
        """(steps, variables), for rows of `jumps`."""
        row, variable = np.nonzero(widening)
        component = (self.jumps[:, variable] == widening[row, variable]).argmax(axis=0)
        found = np.zeros(widening.shape)
        found[row, variable] = self.jump_log_prior[component, variable]
        return found


def _share(process: Process, hours: float, within: float | None) -> np.ndarray:
    if within is None:
        return process.variance(hours)
    return np.maximum(process.variance(hours) - process.variance(within), 1e-9)
