"""Hidden voltage meters' readings beside what was predicted of them, and the scores that follow."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.special

from pydsse.calibration.allocation import Allocation
from pydsse.estimator import assumptions as assumed
from pydsse.estimator.classical import ClassicalEstimator
from pydsse.estimator.interface import Estimate, Estimator, chunk_steps
from pydsse.metering.channels import Channels
from pydsse.metering.readings import Readings
from pydsse.metering.voltmeters import as_read, nominal_volts, volts_across

INTERVALS = {"inside_50": scipy.special.ndtri(0.75), "inside_95": scipy.special.ndtri(0.975)}


@dataclass(frozen=True, eq=False, repr=False)
class Predictions:
    """Arrays are (steps, meters) in volts, and NaN but at the step that ends a reading's interval."""

    channels: Channels
    group: np.ndarray  # (meters,) those of one number were hidden together
    reading: np.ndarray
    estimate: np.ndarray
    sigma: np.ndarray | None  # of the reading less the estimate; a network gives none
    meter_sigma: np.ndarray | None  # (meters,) the part of that which is the meter's own error
    power_flow: np.ndarray

    @property
    def base_volts(self) -> np.ndarray:
        """(meters,) nominal, between each meter's two ends."""
        return nominal_volts(self.channels)

    @property
    def scored(self) -> np.ndarray:
        """A mask of the readings that a feeder in service can have, at steps that the estimate solved."""
        plausible = np.abs(self.reading / self.base_volts - 1) < assumed.PLAUSIBLE_VOLTAGE
        return plausible & ~np.isnan(self.estimate)

    @classmethod
    def joined(cls, parts: list["Predictions"]) -> "Predictions":
        """Of different meters at the same steps."""

        def side_by_side(records: list[Any], names: Iterable[str]) -> dict[str, Any]:
            return {
                name: np.concatenate([getattr(each, name) for each in records], axis=-1) for name in names
            }

        channels = [part.channels for part in parts]
        arrays = [name for name, each in vars(parts[0]).items() if isinstance(each, np.ndarray)]
        return replace(
            parts[0],
            channels=replace(
                channels[0],
                names=tuple(name for each in channels for name in each.names),
                **side_by_side(channels, ("quantity", "place", "index", "other")),
            ),
            **side_by_side(parts, arrays),
        )

    def by_meter(self) -> pd.DataFrame:
        """A row for each meter that has a scored reading."""
        error, flow_error = self._errors(self.estimate), self._errors(self.power_flow)
        table = pd.DataFrame(
            {
                "channel": self.channels.names,
                "node": np.array(self.channels.feeder.nodes)[self.channels.node],
                "group": self.group,
                "readings": error.count(),
                "bias_pu": error.mean(),
                "mae_pu": error.abs().mean(),
                "rmse_pu": np.sqrt((error**2).mean()),
                "varying_pu": error.std(ddof=0),
                **{name: inside.mean() for name, inside in self._inside(error).items()},
                "power_flow_mae_pu": flow_error.abs().mean(),
            }
        )
        return table[table["readings"] > 0].reset_index(drop=True)

    def in_all(self) -> pd.DataFrame:
        """A row for the estimate, and one for the power flow."""
        rows = []
        for method, predicted in (("estimate", self.estimate), ("power flow", self.power_flow)):
            error = self._errors(predicted)
            size, count = _pooled(error.abs()), error.count()
            row = {
                "method": method,
                "meters": int((count > 0).sum()),
                "readings": len(size),
                "left_out": int((~np.isnan(self.reading)).sum()) - len(size),
                "mae_pu": size.mean(),
                "median_pu": size.median(),
                "p95_pu": size.quantile(0.95),
                "rmse_pu": np.sqrt((size**2).mean()),
                "varying_pu": np.sqrt(_pooled((error - error.mean()) ** 2).mean()),
            }
            if method == "estimate":
                row |= {name: _pooled(inside).mean() for name, inside in self._inside(error).items()}
                own = np.nan if self.meter_sigma is None else self.meter_sigma / self.base_volts
                row["meters_own_pu"] = np.sqrt((count * own**2).sum(skipna=False) / max(len(size), 1))
            rows.append(row)
        return pd.DataFrame(rows)

    def _errors(self, predicted: np.ndarray) -> pd.DataFrame:
        """The prediction less the reading, per unit."""
        return pd.DataFrame(np.where(self.scored, predicted - self.reading, np.nan) / self.base_volts)

    def _inside(self, error: pd.DataFrame) -> dict[str, pd.DataFrame]:
        sigmas = error.abs() * self.base_volts / (np.nan if self.sigma is None else self.sigma)
        return {
            name: (sigmas <= limit).astype(float).where(sigmas.notna()) for name, limit in INTERVALS.items()
        }


def _pooled(table: pd.DataFrame) -> pd.Series:
    return pd.Series(table.to_numpy().ravel()).dropna()


def predicted(
    model: Estimator, readings: Readings, shown: np.ndarray, tested: np.ndarray, head: np.ndarray, group: int
) -> Predictions:
    """The voltage channels `tested`, from the channels `shown` alone. Those and `head` are masks."""
    given, hidden = readings.columns(shown), readings.columns(tested)
    channels, allocation = hidden.sensors.channels, Allocation(given, head[shown])
    estimate, sigma, power_flow = np.full((3, len(readings), len(channels)), np.nan)
    first = 0
    for part in model.chunks(given, chunk_steps(model.feeder)):
        steps = slice(first, first + len(part.time))
        estimate[steps] = volts_across(part.voltages, channels)
        if part.v_sigma is not None:
            sigma[steps] = _sigma_across(part, channels)
        power_flow[steps] = volts_across(allocation.voltages(steps), channels)
        first = steps.stop

    reading, (estimate, sigma, power_flow) = as_read(hidden, np.array([estimate, sigma, power_flow]))
    found = Predictions(channels, np.full(len(channels), group), reading, estimate, None, None, power_flow)
    if not isinstance(model, ClassicalEstimator):
        return found
    own = hidden.sensors.sigma(found.base_volts) * np.sqrt(_share_of_class(model))
    return replace(found, sigma=np.hypot(sigma, own), meter_sigma=own)


def _sigma_across(estimate: Estimate, channels: Channels) -> np.ndarray:
    """Where the estimate has none for a meter's pair of nodes, the two are taken to rise and fall together."""
    assert estimate.v_sigma is not None and estimate.pair_sigma is not None
    feeder = channels.feeder
    other = np.where(np.append(feeder.phase_nodes, False)[channels.other], channels.other, channels.index)
    first, second = (estimate.v_sigma[:, node] / feeder.base_volts[node] for node in (channels.index, other))
    sigma = (first + second) / 2 * nominal_volts(channels)
    known = {frozenset(ends): k for k, ends in enumerate(estimate.feeder.supply.pairs.ends.tolist())}
    pair = np.array(
        [known.get(frozenset(ends), -1) for ends in zip(channels.index, channels.other, strict=True)]
    )
    sigma[:, pair >= 0] = estimate.pair_sigma[:, pair[pair >= 0]]
    return sigma


def _share_of_class(model: ClassicalEstimator) -> float:
    """How much of its declared variance a voltage meter's error has, by the meters that the fit did see."""
    meters = model.prior.meters
    seen = model.sensors.channels.of("v") & meters.learned
    noise = np.median((meters.noise + meters.slow_noise)[seen]) if seen.any() else 1.0
    return float(model.prior.lasting.steady_share + noise)
