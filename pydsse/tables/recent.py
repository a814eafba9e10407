"""Keeps what depends only on names, so that a call that repeats them does no work for each column."""

from functools import lru_cache

import pandas as pd

from pydsse.errors import InputError
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import Channels, parse_channels

KEPT = 16


class ByValue:
    """An Index or a DataFrame as the key of a cache. It must not change afterwards."""

    def __init__(self, table: pd.Index | pd.DataFrame) -> None:
        self.table = table

    def __hash__(self) -> int:
        return hash(self.table.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByValue) and self.table.equals(other.table)


_parsed = lru_cache(KEPT)(parse_channels)


def channels_of(feeder: Feeder, names: tuple[str, ...], label: str) -> Channels:
    """The same object for the same feeder and names. `label` says where the names came from."""
    try:
        return _parsed(feeder, names)
    except InputError as error:
        places = {*feeder.nodes, *feeder.devices, *feeder.terminals.names, *feeder.controls}
        wheres = [(name, where := name.partition(":")[2], where.rpartition(".")[0]) for name in names]
        unknown = sum(places.isdisjoint(spellings) for spellings in wheres)
        if unknown < max(3, len(names) / 2):
            raise InputError(f"{label}: {error}") from None
        raise InputError(
            f"{label} seems to be for another feeder: {unknown:,} of {len(names):,} channels are not on {feeder.name}; {error}"
        ) from None
