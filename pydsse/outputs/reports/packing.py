"""A page's contents and envelopes as compressed text, which data.js reads."""

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pydsse.outputs.reports.spans import Envelope, Flag, Spans

_LARGEST_LEVEL = 2.0**50  # so that the differences are exact in JavaScript


def packed_contents(contents: object) -> str:
    return base64.b64encode(zlib.compress(_json(contents), 3)).decode()


def packed_series(
    spans: Spans | None, envelopes: Mapping[str, Envelope], flags: Sequence[Flag], room: int
) -> str:
    """A JSON layout, a zero byte, and the layers' planes. Spans are joined until it takes at most `room` characters."""
    while True:
        layout: dict[str, Any] = {"timeline": spans.timeline(flags) if spans else None, "envelopes": {}}
        planes, offset = [], 0
        for name, envelope in envelopes.items():
            resolution, places = envelope.resolutions(), {}
            for part, layer in envelope.layers.items():
                if part == "high" and np.array_equal(layer, envelope.layers["low"], equal_nan=True):
                    continue
                planes.append(_byte_planes(layer, np.ones(1) if part == "dead" else resolution))
                places[part] = {"offset": offset, "planes": len(planes[-1])}
                offset += planes[-1].size
            layout["envelopes"][name] = {"layers": places, "resolution": resolution.tolist()}
        # Differences of noisy values have runs but no repeated phrases, and looking for those is slow.
        deflate = zlib.compressobj(strategy=zlib.Z_RLE)
        parts = [deflate.compress(_json(layout) + b"\0"), *(deflate.compress(each.data) for each in planes)]
        text = base64.b64encode(b"".join([*parts, deflate.flush()])).decode()
        if len(text) <= room or not spans or len(spans) == 1:
            return text
        spans = spans.coarser()
        envelopes = {name: envelope.thinned(spans) for name, envelope in envelopes.items()}


def _byte_planes(layer: np.ndarray, resolution: np.ndarray) -> np.ndarray:
    """(planes, spans × columns): the bytes of each value's code, lowest first.

    A code is 0 for NaN. Otherwise it is 1, 2, 3, 4, 5… for a change of 0, −1, 1, −2, 2… times the
    resolution since the column's last value.
    """
    levels = np.rint(layer / resolution).clip(-_LARGEST_LEVEL, _LARGEST_LEVEL)
    known = levels
    if len(gappy := np.flatnonzero(np.isnan(levels).any(axis=0))):
        known = levels.copy()
        known[:, gappy] = pd.DataFrame(levels[:, gappy]).ffill().fillna(0)
    levels[1:] -= known[:-1]
    codes = np.fmax(np.abs(2 * levels + 0.5) + 0.5, 0).astype("<u8")
    needed = (int(codes.max(initial=0)).bit_length() + 7) // 8
    return np.ascontiguousarray(codes.reshape(-1, 1).view(np.uint8)[:, :needed].T)


def _json(contents: object) -> bytes:
    return json.dumps(
        contents, default=vars, separators=(",", ":"), allow_nan=False, check_circular=False
    ).encode()
