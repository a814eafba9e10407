"""A tally as plain values. docs/results.md lists the keys."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from pydsse.estimator.interface import STATUSES
from pydsse.outputs.assets import Columns, customer_columns, element_columns
from pydsse.outputs.excursions import AT_RISK, Excursions, Record
from pydsse.outputs.tally import LISTED, Meters, Tally

Summary = dict[str, Any]
RANKED = 10  # are listed even if all is well with them
# Below these, a sound meter is flagged by chance.
SUSPECT_SHARE = 0.01
SUSPECT_SIGMAS = 6
_MEDIUM_VOLTAGE = 36_000  # between phases, the highest of a distribution network


def summarise(tally: Tally, model: str) -> Summary:
    """`model` is the estimator's kind."""
    state, calendar = tally.state, tally.state.calendar
    steps = int(calendar.statuses.sum())
    start, end = _times(tally, [calendar.first, calendar.recent[-1]])
    return {
        "feeder": tally.feeder.name,
        "model": model,
        "steps": steps,
        "start": start,
        "end": end,
        "nodes": len(tally.feeder.nodes),
        "channels": len(state.meters.names),
        "voltage_metered": state.meters.has_voltages,
        "statuses": dict(zip(STATUSES, calendar.statuses.tolist(), strict=True)),
        "failed_times": _times(tally, calendar.failed),
        "limits": [tally.limits.low, tally.limits.high],
        **_customers(tally),
        **_events(tally),
        **_nodes(tally),
        "unbalance": _extreme(tally, state.unbalance, -1, "ratio", bus=tally.three_phase_buses),
        **_flows(tally),
        **_suspects(state.meters),
    }


def _times(tally: Tally, microseconds: Any) -> list[str]:
    return [time.isoformat(" ") for time in tally.stamps(microseconds)]


def plain(value: Any, before_time: str = " ") -> Any:
    """A table's cell as JSON can hold it."""
    if pd.isna(value):
        return None
    if isinstance(value, pd.Timestamp):
        return value.isoformat(before_time)
    return value.item() if isinstance(value, np.generic) else value


def _rows(columns: Columns, chosen: np.ndarray) -> list[Summary]:
    cells = [map(plain, column[chosen[:LISTED]]) for column in columns.values()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True)]


def _extreme(tally: Tally, record: Record, sign: int, figure: str, **places: Sequence[str]) -> Summary | None:
    """The least of a record's columns, or with a sign of −1 the greatest."""
    if np.isnan(record.value).all():
        return None
    k = int(np.nanargmin(sign * record.value))
    named = {place: names[k] for place, names in places.items()}
    return named | {figure: float(record.value[k]), "time": _times(tally, [record.time[k]])[0]}


def _expected(found: Excursions) -> int | None:
    """How many were truly outside, by the sum of their probabilities."""
    return None if np.isnan(found.probability).all() else round(np.nansum(found.probability))


def _ranking(columns: Columns, order: np.ndarray) -> Summary:
    outside = np.asarray(columns["steps_outside"])[order] > 0
    at_risk = ~outside & (np.asarray(columns["probability"])[order] >= AT_RISK)
    listed = outside | at_risk | (np.arange(len(order)) < RANKED)
    return {
        "count": len(order),
        "outside": int(outside.sum()),
        "at_risk": int(at_risk.sum()),
        "ranking": _rows(columns, order[listed]),
    }


def _customers(tally: Tally) -> Summary:
    customers, found = tally.customers, tally.state.customers
    columns, order = customer_columns(tally)
    places = {
        "customer": tuple(customers.names[k] for k in customers.owner.tolist()),
        "node": customers.points.names,
    }
    standard = None
    if tally.verdicts:
        counts, severity = tally.verdicts.verdict(customers)
        failing = order[np.argsort(-severity[order], kind="stable")][: np.count_nonzero(severity)]
        standard = {"name": tally.standard, **counts, "ranking": _rows(columns, failing)}
    return {
        "customers": {
            "lowest": _extreme(tally, found.lowest, 1, "v_pu", **places),
            "highest": _extreme(tally, found.highest, -1, "v_pu", **places),
            "steps_outside": found.steps_with_any,
            "expected_outside": _expected(found.by_owner(customers.owner)),
            "without_supply": int(np.count_nonzero(tally.state.hours_without_supply)),
            **_ranking(columns, order),
        },
        "standard": standard,
    }


def event_columns(tally: Tally) -> Columns:
    """The events table."""
    events = tally.state.events.events
    types = {
        "kind": object,
        "element": object,
        "probability": float,
        "likeliest": object,
        "customers": int,
        "kwh_not_supplied": float,
    }
    return {
        **{name: tally.stamps([getattr(each, name) for each in events]) for name in ("start", "end")},
        **{name: np.array([getattr(each, name) for each in events], kind) for name, kind in types.items()},
    }


def _events(tally: Tally) -> Summary:
    if not tally.state.events.is_inferred:
        return {"event_count": None, "kwh_not_supplied": None, "events": []}
    columns = event_columns(tally)
    kwh = np.asarray(columns["kwh_not_supplied"])
    gravest = np.sort(np.lexsort((-np.arange(len(kwh)), -kwh))[:LISTED])
    return {"event_count": len(kwh), "kwh_not_supplied": float(kwh.sum()), "events": _rows(columns, gravest)}


def _nodes(tally: Tally) -> Summary:
    found, points, worst = tally.state.nodes, tally.points, tally.worst
    columns: Columns = {
        "node": np.array(points.names, object),
        "v_pu": worst,
        "time": tally.stamps(np.where(tally.is_low, found.lowest.time, found.highest.time)),
        "steps": found.steps,
        "probability": found.probability,
    }
    is_transmission = 3**0.5 * tally.feeder.base_volts[points.node] > _MEDIUM_VOLTAGE

    def listed(mask: np.ndarray, rank: np.ndarray) -> list[Summary]:
        order = np.lexsort((rank, is_transmission))
        return _rows(columns, order[mask[order]])

    return {
        "lowest": _extreme(tally, found.lowest, 1, "v_pu", node=points.names),
        "highest": _extreme(tally, found.highest, -1, "v_pu", node=points.names),
        "nodes_outside": int(np.count_nonzero(found.steps)),
        "steps_outside": found.steps_with_any,
        "nodes_expected_outside": _expected(found),
        "violations": listed(found.steps > 0, tally.limits.margin(worst)),
        "nodes_at_risk": int(found.at_risk.sum()),
        "at_risk": listed(found.at_risk, -found.probability),
    }


def _flows(tally: Tally) -> Summary:
    if not tally.state.has_flows:
        return dict.fromkeys(("transformers", "lines", "energy"))
    balance, (columns, order) = tally.state.balance, element_columns(tally)
    is_line, names = tally.loading.is_line[order], np.array(tally.feeder.elements.names, object)
    lossiest = np.argsort(-balance.lost, kind="stable")[:RANKED]
    return {
        "transformers": _ranking(columns, order[~is_line]),
        "lines": _ranking(columns, order[is_line]),
        "energy": {
            **balance.summary(),
            "line_loss_kwh": float(balance.lost[tally.loading.element[tally.loading.is_line]].sum()),
            "transformer_loss_kwh": float(balance.lost[tally.loading.element[~tally.loading.is_line]].sum()),
            "losses": _rows({"name": names, "loss_kwh": balance.lost}, lossiest),
            "peak": _extreme(tally, balance.peak, -1, "kw"),
        },
    }


def _suspects(meters: Meters) -> Summary:
    if not meters.are_checked:
        return {"suspect_readings": None, "suspect_channels": None, "suspects": []}
    share = meters.flagged / np.maximum(meters.present, 1)
    stands_out = ((share >= SUSPECT_SHARE) & (meters.flagged > 1)) | (meters.worst_sigmas >= SUSPECT_SIGMAS)
    order = np.lexsort((-meters.worst_sigmas, -share))
    columns: Columns = {
        "channel": np.array(meters.names, object),
        "readings": meters.flagged,
        "share": share,
        "sigmas": np.minimum(meters.worst_sigmas, 1e12),
    }
    return {
        "suspect_readings": int(meters.flagged.sum()),
        "suspect_channels": int(stands_out.sum()),
        "suspects": _rows(columns, order[stands_out[order]]),
    }
