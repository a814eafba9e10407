"""What a run of estimates comes to, gathered chunk by chunk."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from pydsse.calibration.symptoms import Symptoms
from pydsse.estimator.interface import FAILED, STATUSES, Estimate
from pydsse.metering.readings import Readings
from pydsse.outputs.voltage_limits import Limits, Points

Summary = dict[str, Any]  # plain values; docs/results.md lists the keys
LISTED = 100  # nodes, meters or steps in a summary's lists
AT_RISK = 0.05  # the probability from which a node inside the limits is named
# Below these, a sound meter is flagged by chance.
SUSPECT_SHARE = 0.01
SUSPECT_SIGMAS = 6
_A = np.exp(2j * np.pi / 3)


class _RunningMinimum:
    """Each column's least value so far, and its step."""

    def __init__(self, columns: int) -> None:
        self.value = np.full(columns, np.inf)
        self.step = np.zeros(columns, int)

    def add(self, values: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows and columns of the new records."""
        columns = np.flatnonzero(np.fmin.reduce(values, axis=0) < self.value)
        rows = np.nanargmin(values[:, columns], axis=0)
        self.value[columns] = values[rows, columns]
        self.step[columns] = steps[rows]
        return rows, columns


class Tally:
    def __init__(self, readings: Readings, limits: Limits) -> None:
        self.readings = readings
        self.limits = limits
        self.feeder = readings.sensors.channels.feeder
        self.points = Points(self.feeder)
        count = len(self.points.names)
        self.code = np.zeros(len(readings), np.int8)
        self._done = 0
        self._symptoms = Symptoms(readings)
        self._lowest = _RunningMinimum(count)
        self._highest = _RunningMinimum(count)
        self._least_z = _RunningMinimum(count)
        self._far_z = np.full(count, np.inf)
        self._outside = np.zeros(count, int)
        self._steps_outside = 0
        self._flagged: np.ndarray | None = None
        self._worst_sigmas = np.zeros(len(readings.sensors.channels))
        self._channel = pd.Index(readings.sensors.channels.names)

        three_phase = np.append(self.feeder.phase_nodes, False)[self.feeder.bus_phases].all(axis=1)
        self._buses = [self.feeder.buses.names[bus] for bus in np.flatnonzero(three_phase)]
        self._phases = self.feeder.bus_phases[three_phase].T
        self._unbalance = _RunningMinimum(len(self._buses))

    def add(self, estimate: Estimate) -> None:
        steps = np.arange(self._done, self._done + len(estimate.time))
        self.code[steps] = estimate.code
        self._symptoms.add(estimate)
        self._done = steps[-1] + 1
        per_unit = self.points.per_unit(estimate.voltages)
        sigma = self.points.sigma(estimate)
        margin = self.limits.margin(per_unit)
        self._lowest.add(per_unit, steps)
        self._highest.add(-per_unit, steps)
        outside = margin < 0
        self._outside += outside.sum(axis=0)
        self._steps_outside += int(outside.any(axis=1).sum())
        if sigma is not None:
            sigma = np.maximum(sigma, 1e-12, out=sigma)
            rows, columns = self._least_z.add(margin / sigma, steps)
            width = self.limits.high - self.limits.low
            self._far_z[columns] = (width - margin[rows, columns]) / sigma[rows, columns]

        a, b, c = (estimate.voltages[:, nodes] for nodes in self._phases)
        positive_sequence = np.abs(a + _A * b + _A**2 * c)
        negative_sequence = np.abs(a + _A**2 * b + _A * c)
        # A bus that is wired in the other rotation has them swapped.
        smaller = np.minimum(positive_sequence, negative_sequence)
        larger = np.maximum(positive_sequence, negative_sequence)
        self._unbalance.add(-smaller / np.maximum(larger, 1e-9), steps)

        if estimate.suspects is not None:
            channel = self.channel_of(estimate.suspects)
            flagged = np.bincount(channel, minlength=len(self._channel))
            self._flagged = flagged if self._flagged is None else self._flagged + flagged
            np.fmax.at(self._worst_sigmas, channel, np.abs(estimate.suspects["sigmas"].to_numpy(float)))

    def channel_of(self, suspects: pd.DataFrame) -> np.ndarray:
        return self._channel.get_indexer(suspects["channel"])

    @property
    def lowest(self) -> np.ndarray:
        return self._lowest.value

    @property
    def highest(self) -> np.ndarray:
        return -self._highest.value

    @property
    def worst(self) -> np.ndarray:
        """Each point's voltage when it was farthest outside the limits, or nearest to one."""
        return np.where(self.is_low, self.lowest, self.highest)

    @property
    def is_low(self) -> np.ndarray:
        return self.lowest - self.limits.low <= self.limits.high - self.highest

    def summary(self, model: str) -> Summary:
        channels = self.readings.sensors.channels
        present = (~np.isnan(self.readings.values)).sum(axis=0)
        failed = np.flatnonzero(self.code == FAILED)
        return {
            "feeder": self.feeder.name,
            "model": model,
            "steps": len(self.code),
            "start": self._time(0),
            "end": self._time(-1),
            "nodes": len(self.feeder.nodes),
            "channels": len(channels),
            "missing": float(1 - present.sum() / self.readings.values.size),
            "voltage_metered": bool(present[channels.of("v", "vre", "vim")].any()),
            "model_warning": self._symptoms.warning(),
            "statuses": dict(
                zip(STATUSES, np.bincount(self.code, minlength=len(STATUSES)).tolist(), strict=True)
            ),
            "failed_times": [self._time(step) for step in failed[:LISTED].tolist()],
            "limits": [self.limits.low, self.limits.high],
            "lowest": self._record(self._lowest, self.points.names, "node", "v_pu"),
            "highest": self._record(self._highest, self.points.names, "node", "v_pu"),
            "unbalance": self._record(self._unbalance, self._buses, "bus", "ratio"),
            **self._violations(),
            **self._suspects(present),
        }

    def _time(self, step: int) -> str:
        return self.readings.time[step].isoformat(" ")

    def _record(
        self, least: _RunningMinimum, names: Sequence[str], place: str, figure: str
    ) -> Summary | None:
        if not np.isfinite(least.value).any():
            return None
        k = int(least.value.argmin())
        return {place: names[k], figure: abs(float(least.value[k])), "time": self._time(int(least.step[k]))}

    def _violations(self) -> Summary:
        worst = self.worst
        step = np.where(self.is_low, self._lowest.step, self._highest.step)
        tails = zip(self._least_z.value.tolist(), self._far_z.tolist(), strict=True)
        probability = np.array(
            [(math.erfc(near / 2**0.5) + math.erfc(far / 2**0.5)) / 2 for near, far in tails]
        )
        outside = np.flatnonzero(self._outside)
        at_risk = np.flatnonzero((probability >= AT_RISK) & (self._outside == 0))

        def listed(points: np.ndarray, rank: np.ndarray) -> list[Summary]:
            return [
                {
                    "node": self.points.names[k],
                    "v_pu": float(worst[k]),
                    "time": self._time(int(step[k])),
                    "steps": int(self._outside[k]),
                    "probability": float(probability[k]) if np.isfinite(self._least_z.value[k]) else None,
                }
                for k in points[np.argsort(rank[points], kind="stable")[:LISTED].tolist()]
            ]

        return {
            "nodes_outside": len(outside),
            "steps_outside": self._steps_outside,
            "violations": listed(outside, self.limits.margin(worst)),
            "nodes_at_risk": len(at_risk),
            "at_risk": listed(at_risk, -probability),
        }

    def _suspects(self, present: np.ndarray) -> Summary:
        if self._flagged is None:
            return {"suspect_readings": None, "suspect_channels": None, "suspects": []}
        share = self._flagged / np.maximum(present, 1)
        stands_out = ((share >= SUSPECT_SHARE) & (self._flagged > 1)) | (self._worst_sigmas >= SUSPECT_SIGMAS)
        order = np.lexsort((-self._worst_sigmas, -share))
        ranked = order[stands_out[order]][:LISTED]
        return {
            "suspect_readings": int(self._flagged.sum()),
            "suspect_channels": int(stands_out.sum()),
            "suspects": [
                {
                    "channel": self._channel[k],
                    "readings": int(self._flagged[k]),
                    "share": float(share[k]),
                    "sigmas": float(min(self._worst_sigmas[k], 1e12)),
                }
                for k in ranked
            ],
        }
