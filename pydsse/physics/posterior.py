"""The native estimator, on NumPy arrays. csrc/kernels/args.h describes each table."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pydsse.errors import InputError
from pydsse.grid.feeder import Feeder
from pydsse.physics.native import address, extension, sparse_table, threads
from pydsse.physics.solver import Solver

MODULUS, DEGREES, REAL, IMAGINARY, KILOWATTS, KILOVARS = range(6)
MAX_ITERATIONS = 12


@dataclass(frozen=True)
class Gaussian:
    """A prior and the readings' noise. A covariance is the row (rr, ri, ii) of a complex quantity."""

    mean: np.ndarray  # (devices,) kVA
    factors: np.ndarray  # (devices, rank) kVA
    own: np.ndarray  # (devices, 3)
    free_mean: np.ndarray  # (free,)
    free_covariance: np.ndarray  # (free, 3)
    noise: np.ndarray  # (channels, 4): absolute, share, added variance, typical variance of a prediction
    ignores_factors: bool = False  # in the estimate; the sigmas then include the error that this makes


@dataclass
class Observations:
    """What differs from step to step. Each array has a row a step; None is nothing."""

    values: np.ndarray  # the readings, NaN where missing
    more_values: np.ndarray  # further channels
    state: np.ndarray | None = None
    shift: np.ndarray | None = None  # (steps, devices) added to the prior mean
    slack: np.ndarray | None = None  # (steps, devices) added to its variance
    free_slack: np.ndarray | None = None

    def __getitem__(self, rows: np.ndarray | slice) -> "Observations":
        taken = {name: array[rows] for name, array in vars(self).items() if array is not None}
        return Observations(**taken)


@dataclass
class PointEstimate:
    """Each array has a row a step."""

    voltages: np.ndarray
    drawn: np.ndarray
    change: np.ndarray  # the last step, per unit
    misfit: np.ndarray  # chi-square, the prior's share included
    score: np.ndarray  # by channel: its residual, in sigmas of a prediction from all the others

    def replace_rows(self, rows: np.ndarray, other: Self) -> None:
        for name, array in vars(self).items():
            if array is not None:
                array[rows] = getattr(other, name)


@dataclass
class Posterior(PointEstimate):
    """Complex variances are those of the real and of the imaginary part."""

    expected: np.ndarray  # by channel, as are the next two
    variance: np.ndarray
    sigma: np.ndarray  # of the reading's noise
    latent: np.ndarray
    power: np.ndarray  # set points
    power_variance: np.ndarray
    free: np.ndarray
    free_variance: np.ndarray
    v_sigma: np.ndarray
    vang_sigma: np.ndarray
    surprise: np.ndarray  # about 1 where the prior is as wide as it should be
    strain: np.ndarray | None = None  # (steps, devices, 5)


class Conditioner:
    """`circuit` is a feeder whose first `nodes` nodes are followed by `free` variables, then by metered currents."""

    def __init__(
        self,
        circuit: Feeder,
        root: int,
        nodes: int,
        free: int,
        readings: np.ndarray,
        device_readings: np.ndarray,
        variable_of_control: np.ndarray,
    ) -> None:
        self._nodes, self._free, self._devices = nodes, free, len(circuit.devices)
        self._channels, self._controls = len(readings) + len(device_readings), len(circuit.controls)
        network = sparse_table(circuit.network, circuit.state)
        self._native = extension.Metering(
            Solver(circuit, root).native, network, nodes, free, readings, device_readings, variable_of_control
        )

    def solution(self, prior: Gaussian, given: Observations, tolerance: float) -> PointEstimate:
        return PointEstimate(**self._filled(prior, given, tolerance, {}))

    def posterior(
        self, prior: Gaussian, given: Observations, tolerance: float, strain: bool = False
    ) -> Posterior:
        steps, devices = len(given.values), self._devices
        out = _by_step(
            steps, complex, free=self._free, free_variance=self._free, power=devices, power_variance=devices
        )
        out |= _by_step(
            steps, float, latent=prior.factors.shape[1], v_sigma=self._nodes, vang_sigma=self._nodes
        )
        out |= {name: np.empty((self._channels, steps)).T for name in ("expected", "sigma", "variance")}
        out["surprise"] = np.empty(steps)
        if strain:
            out["strain"] = np.empty((5, devices, steps)).T
        return Posterior(**self._filled(prior, given, tolerance, out))

    def _filled(
        self, prior: Gaussian, given: Observations, tolerance: float, out: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """`out` and the arrays of a PointEstimate."""
        (steps, columns), rank = given.values.shape, prior.factors.shape[1]
        free, devices, channels = self._free, self._devices, self._channels
        values = given.values
        if values.dtype != np.float64 or values.strides[0] != 8 or values.strides[1] % 8:
            values = np.asfortranarray(values, np.float64)
        inputs = {
            "mean": (prior.mean, complex, (devices,)),
            "factors": (prior.factors, complex, (devices, rank)),
            "own": (prior.own, float, (devices, 3)),
            "free_mean": (prior.free_mean, complex, (free,)),
            "free_covariance": (prior.free_covariance, float, (free, 3)),
            "noise": (prior.noise, float, (channels, 4)),
            "more_values": (given.more_values.T, float, (channels - columns, steps)),
            "state": (given.state, float, (steps, self._controls)),
            "shift": (given.shift, complex, (steps, devices)),
            "slack": (given.slack, float, (steps, devices)),
            "free_slack": (given.free_slack, float, (steps, free)),
        }
        arrays = {"values": values}
        for name, (array, kind, shape) in inputs.items():
            if array is not None:
                if array.shape != shape:
                    raise InputError(
                        f"the model's {name} has shape {array.shape}, which does not fit its feeder"
                    )
                arrays[name] = np.ascontiguousarray(array, kind)

        out |= _by_step(steps, complex, voltages=self._nodes, drawn=devices)
        out |= {"change": np.empty(steps), "misfit": np.empty(steps), "score": np.empty((channels, steps)).T}
        addresses = {name: address(array) for name, array in (arrays | out).items()}
        self._native.estimate(
            threads(),
            steps,
            values.strides[1] // 8,
            rank,
            columns,
            prior.ignores_factors,
            tolerance,
            MAX_ITERATIONS,
            addresses,
        )
        return out


def _by_step(steps: int, kind: type, **widths: int) -> dict[str, np.ndarray]:
    return {name: np.empty((steps, width), kind) for name, width in widths.items()}
