"""The native estimator, on NumPy arrays. csrc/kernels/estimate_args.h describes each array."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from pydsse.grid.feeder import Feeder
from pydsse.grid.matrices import SwitchedMatrix
from pydsse.physics.native import extension, sparse_table, threads
from pydsse.physics.solver import Solver

MODULUS, DEGREES, REAL, IMAGINARY, KILOWATTS, KILOVARS, UNUSED = range(7)
SOURCE_VARIABLES = 3  # the share by which all phases move, and two patterns of unbalance
MAX_ITERATIONS = 12
FAILED_STEP = 0.01  # per unit; a larger last step has not converged
METER = np.dtype(
    [(name, float) for name in ("gain", "offset", "absolute", "share", "floor", "usual_variance", "limit")]
)


@dataclass(frozen=True)
class Gaussian:
    """What all steps share: a prior and the meters. A covariance is the row (rr, ri, ii) of a complex quantity.

    Set points are  mean + factors · z + own,  and free variables  free_mean + free_factors · z + their own.
    """

    mean: np.ndarray  # (devices,) kVA
    factors: np.ndarray  # (devices, at most the rank) kVA
    own: np.ndarray  # (devices, 3)
    free_mean: np.ndarray  # (free,)
    free_factors: np.ndarray  # (free, rank)
    free_covariance: np.ndarray  # (free, 3)
    meters: np.ndarray  # (channels,) of METER
    held: int = 0  # the last so many of z stay at their prior mean, and add their doubt to the error bars
    tolerance: float = 3e-3  # per unit. What a Gauss-Newton step leaves is about its square
    mirrored_limit: float = 4.0  # sigmas from which a device's own reading of the other sign is surprising


@dataclass
class Observations:
    """What differs from step to step. Each array has a row a step; None is nothing."""

    values: np.ndarray  # the readings, NaN where missing
    added_noise: np.ndarray | None = None
    state: np.ndarray | None = None
    shift: np.ndarray | None = None
    free_shift: np.ndarray | None = None
    own_by_step: np.ndarray | None = None
    widening: np.ndarray | None = None
    latent_precision: np.ndarray | None = None
    latent_vector: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: np.ndarray | slice) -> "Observations":
        return Observations(**{name: array[rows] for name, array in vars(self).items() if array is not None})


class Posterior:
    """Holds `change`, `misfit` and the results that were asked for. Each has a row a step."""

    change: np.ndarray
    misfit: np.ndarray
    count: np.ndarray
    surprise: np.ndarray
    log_determinant: np.ndarray
    voltages: np.ndarray
    drawn: np.ndarray
    power: np.ndarray
    free: np.ndarray
    latent: np.ndarray
    expected: np.ndarray
    noise_variance: np.ndarray
    information: np.ndarray
    information_vector: np.ndarray
    own_information: np.ndarray
    own_vector: np.ndarray
    probe: np.ndarray
    probe_response: np.ndarray
    probe_own_variance: np.ndarray
    expected_variance: np.ndarray
    score: np.ndarray  # (steps, devices + SOURCE_VARIABLES, 5)
    v_variance: np.ndarray
    angle_variance: np.ndarray
    power_variance: np.ndarray
    modulus_variance: np.ndarray

    @property
    def converged(self) -> np.ndarray:
        return self.change < FAILED_STEP

    @property
    def redundancy(self) -> np.ndarray:
        """The share of an error in a reading that shows in its residual. It is never zero."""
        return (1 - self.expected_variance / self.noise_variance).clip(1e-10, 1)

    @property
    def log_evidence(self) -> np.ndarray:
        """The readings' marginal likelihood, up to a constant of the network."""
        evidence = -0.5 * (self.misfit + self.log_determinant + self.count * np.log(2 * np.pi))
        return np.where(self.converged, evidence, -np.inf)

    def replace_rows(self, rows: np.ndarray, other: "Posterior") -> None:
        for name, array in vars(self).items():
            array[rows] = getattr(other, name)


@dataclass(frozen=True)
class NetworkReading:
    """A kind of function of some of the circuit's unknowns."""

    channel: int
    kind: int
    unknowns: Sequence[int]


class Conditioner:
    """`circuit` is a feeder whose first `nodes` nodes are followed by `free` variables, then by metered currents.

    The `probes` give their phasors, and those phasors' derivatives by z. Each row of `moduli` takes the unknowns to a
    phasor whose modulus gets a variance.
    """

    def __init__(
        self,
        circuit: Feeder,
        *,
        root: int,
        nodes: int,
        free: int,
        readings: Sequence[NetworkReading],
        device_readings: np.ndarray,
        probes: Sequence[NetworkReading],
        moduli: SwitchedMatrix,
        variable_of_control: np.ndarray,
    ) -> None:
        def table(listed: Sequence[NetworkReading]) -> np.ndarray:
            return np.array([(r.channel, r.kind, len(r.unknowns)) for r in listed], np.int64).reshape(-1, 3)

        self._native = extension.Metering(
            circuit=Solver(circuit, root).native,
            network=sparse_table(circuit.network, circuit.state),
            nodes=nodes,
            free_count=free,
            readings=table(readings),
            probes=table(probes),
            unknowns=np.array([k for each in (*readings, *probes) for k in each.unknowns], np.int64),
            device_readings=device_readings,
            variable_of_control=variable_of_control,
            moduli=sparse_table(moduli, circuit.state),
        )
        channels, devices = len(readings) + len(device_readings), len(circuit.devices)
        self._by_step: dict[str, tuple[type, tuple[int, ...]]] = {  # −1 stands for the rank
            **dict.fromkeys(("change", "misfit", "count", "surprise", "log_determinant"), (float, ())),
            **dict.fromkeys(("v_variance", "angle_variance"), (float, (nodes,))),
            **dict.fromkeys(("latent", "information_vector"), (float, (-1,))),
            **dict.fromkeys(("drawn", "power", "power_variance"), (complex, (devices,))),
            **dict.fromkeys(("own_information", "own_vector"), (complex, (devices,))),
            "voltages": (complex, (nodes,)),
            "free": (complex, (free,)),
            "information": (float, (-1, -1)),
            "probe": (complex, (len(probes),)),
            "probe_response": (complex, (len(probes), -1)),
            "modulus_variance": (float, moduli.shape[:1]),
        }
        self._steps_last = {
            **dict.fromkeys(("expected", "noise_variance", "expected_variance"), (channels,)),
            "probe_own_variance": (len(probes),),
            "score": (5, devices + SOURCE_VARIABLES),
        }

    def solve(self, prior: Gaussian, given: Observations, wanted: Iterable[str]) -> Posterior:
        """`wanted` names attributes of a Posterior. Any variance or score takes about twice as long again."""
        steps, rank = len(given), prior.free_factors.shape[1]
        values = given.values
        if values.dtype != np.float64 or values.strides[0] != 8 or values.strides[1] % 8:
            values = np.asfortranarray(values, np.float64)
        if not values.shape[1]:  # NumPy gives a new empty array no strides
            values = np.empty((steps, 1), order="F")[:, :0]
        arrays = {
            "mean": prior.mean,
            "factors": prior.factors,
            "own": prior.own,
            "free_mean": prior.free_mean,
            "free_factors": prior.free_factors,
            "free_covariance": prior.free_covariance,
            "meters": prior.meters.view(float).reshape(-1, METER.itemsize // 8),
        }
        for name, array in vars(given).items():
            if array is not None and name != "values":
                arrays[name] = np.ascontiguousarray(array.T if name == "added_noise" else array)

        found = Posterior()
        for name in ("change", "misfit", *wanted):
            if name in self._steps_last:
                arrays[name] = np.empty((*self._steps_last[name], steps))
                setattr(found, name, arrays[name].T)
            else:
                kind, shape = self._by_step[name]
                arrays[name] = np.empty((steps, *(rank if size < 0 else size for size in shape)), kind)
                setattr(found, name, arrays[name])
        self._native.estimate(
            threads(),
            values.T,
            arrays,
            rank=rank,
            device_rank=prior.factors.shape[1],
            first_held=rank - prior.held,
            tolerance=prior.tolerance,
            max_iterations=MAX_ITERATIONS,
            mirrored_limit=prior.mirrored_limit,
        )
        return found
