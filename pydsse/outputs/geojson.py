"""The assets' table as GeoJSON: a point for each customer and transformer, and a line string for each line."""

import json
import re
import warnings
from typing import Any

import numpy as np
import pandas as pd

from pydsse.errors import InputError, PydsseWarning
from pydsse.grid.feeder import Feeder
from pydsse.outputs.assets import placed
from pydsse.outputs.summary import plain

_KM_PER_DEGREE = 111.2
_PLACES = ["x", "y", "to_x", "to_y"]


def crs_name(crs: str) -> str:
    """From such as EPSG:2264, or 2264. Raises InputError for anything else."""
    if not (found := re.fullmatch(r"(?:([a-z]+)[: ]+)?(\d+)", str(crs).strip(), re.IGNORECASE)):
        raise InputError(f"a coordinate system is an authority's code, such as EPSG:2264, not {crs!r}")
    return f"urn:ogc:def:crs:{(found[1] or 'EPSG').upper()}::{found[2]}"


def _are_degrees(coordinates: np.ndarray, feeder: Feeder) -> bool:
    """Longitude and latitude, over an area that the feeder's lines could span. A schematic's are as small, but far apart."""
    longitude, latitude = np.abs(coordinates).max(axis=0)
    extent = np.ptp(coordinates, axis=0) * [np.cos(np.radians(latitude)), 1]
    reach = max(2 * feeder.buses.link_km.sum(), _KM_PER_DEGREE / 2)
    return bool(longitude <= 180 and latitude <= 90 and _KM_PER_DEGREE * np.hypot(*extent) < reach)


def feature_collection(table: pd.DataFrame, feeder: Feeder, crs: str | None = None) -> str:
    """Warns if the feeder has no coordinates, or none that place it on the earth."""
    head: dict[str, Any] = {"type": "FeatureCollection", "name": feeder.name}
    known, places = placed(feeder), table[_PLACES].to_numpy(float).reshape(-1, 2, 2)
    known = known[~np.isnan(known).any(axis=1)]
    if not len(known):
        problem = (
            "the script gives no bus coordinates, so the features have no geometry; add a BusCoords file"
        )
        warnings.warn(problem, PydsseWarning, stacklevel=3)
    elif crs:
        head["crs"] = {"type": "name", "properties": {"name": crs_name(crs)}}
    elif not _are_degrees(known, feeder) and _are_degrees(known[:, ::-1], feeder):
        places = places[..., ::-1]
    elif not _are_degrees(known, feeder):
        problem = "the bus coordinates are not longitude and latitude; name their system with --crs, as in EPSG:2264"
        warnings.warn(f"{problem}, or a GIS will not know where they lie", PydsseWarning, stacklevel=3)

    features, properties = [], table.drop(columns=_PLACES)
    for row, (near, far) in zip(properties.to_dict("records"), places.tolist(), strict=True):
        far = near if np.isnan(far).any() else far
        geometry = (
            {"type": "LineString", "coordinates": [near, far]}
            if row["kind"] == "line"
            else {"type": "Point", "coordinates": near}
        )
        feature = {
            "type": "Feature",
            "geometry": None if np.isnan(near).any() else geometry,
            "properties": {name: plain(value, "T") for name, value in row.items()},
        }
        features.append(feature)
    return json.dumps(head | {"features": features}, allow_nan=False) + "\n"
