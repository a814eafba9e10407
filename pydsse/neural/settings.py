"""A network's sizes and how it is trained: our defaults, and each paper's."""

from dataclasses import dataclass, fields, replace
from typing import Any

from pydsse.errors import InputError

SEQUENCE_MODELS = ("dt", "lstm", "transformer")


@dataclass(frozen=True)
class Settings:
    width: int = 96
    feedforward: int = 192
    blocks: int = 2  # or layers
    heads: int = 4
    groups: int = 2  # of heads, which share their keys and values
    window: int = 4
    rank: int | None = None  # factors in the linear path; 0 for no such path, None for as many as are cheap
    horizon: int = 0
    physics: str = "none"
    physics_weight: float = 1e-3
    missing: float = 0.4
    epochs: int = 0  # 0: enough for `updates`
    updates: int = 1200
    batch_size: int = 64
    learning_rate: float = 2e-3
    schedule: str = "cosine"  # or plateau, or constant
    clip: float = 1.0  # the gradient's norm; 0 for no limit
    # False is the papers' way: gaps as zeros, fixed noise, one missing ratio, a free output for each node.
    refined: bool = True


_PINN = Settings(width=256, window=1, batch_size=256, updates=2000)
_PAPER_PINN = replace(
    _PINN, rank=0, missing=0.0, epochs=2000, learning_rate=0.01, schedule="plateau", refined=False
)
_PAPER_TWIN = Settings(
    width=1024,
    feedforward=2048,
    blocks=6,
    heads=8,
    window=8,
    rank=0,
    missing=0.05,
    epochs=100,
    batch_size=32,
    learning_rate=1e-4,
    schedule="constant",
    clip=0,
    refined=False,
)
DEFAULTS = {
    "dt": Settings(physics="loss"),
    "pinn": replace(_PINN, physics="loss"),
    "mlp": _PINN,
    "lstm": Settings(),
    "transformer": Settings(),
}
PAPER = {"pinn": replace(_PAPER_PINN, physics="loss"), "mlp": _PAPER_PINN} | dict.fromkeys(
    SEQUENCE_MODELS, _PAPER_TWIN
)


def choose_settings(kind: str, preset: str | None, is_series: bool, given: dict[str, Any]) -> Settings:
    if preset not in (None, "default", "paper"):
        raise InputError(f"the preset is default or paper, not {preset!r}")
    if unknown := set(given) - {field.name for field in fields(Settings)}:
        raise InputError(f"there is no setting {min(unknown)!r}")
    settings = PAPER[kind] if preset == "paper" else DEFAULTS[kind]
    if not is_series:  # independent draws have no past to learn from
        missing = settings.missing if kind in SEQUENCE_MODELS else 0.0
        settings = replace(settings, window=1, missing=missing)
    settings = replace(settings, **given)
    if given.get("epochs", 1) < 1:
        raise InputError(f"epochs must be at least 1, not {settings.epochs}")
    _check(settings, kind, is_series)
    return settings


def _check(s: Settings, kind: str, is_series: bool) -> None:
    for name in (
        "width",
        "feedforward",
        "blocks",
        "heads",
        "groups",
        "window",
        "batch_size",
        "learning_rate",
        "updates",
    ):
        if not 0 < getattr(s, name) < 1e9:
            raise InputError(f"{name.replace('_', ' ')} must be positive, not {getattr(s, name)}")
    if not 0 <= s.missing < 1:
        raise InputError(f"the missing ratio is from 0 to below 1, such as 0.4, not {s.missing:g}")
    if s.physics not in ("none", "loss", "layer"):
        raise InputError(f"physics is none, loss or layer, not {s.physics!r}")
    if not 0 <= s.physics_weight < 1e9:
        raise InputError(f"the physics weight must not be negative, but it is {s.physics_weight:g}")
    if s.schedule not in ("cosine", "plateau", "constant"):
        raise InputError(f"the schedule is cosine, plateau or constant, not {s.schedule!r}")
    if not 0 <= (s.rank or 0) < 1e9:
        raise InputError(f"the rank must not be negative, but it is {s.rank}")
    if s.rank != 0 and not s.refined:
        raise InputError("the papers' models have no linear path, so they take no rank")
    if s.horizon < 0:
        raise InputError(f"the horizon must not be negative, but it is {s.horizon}")
    if s.horizon and not is_series:
        raise InputError("a horizon needs a time series, and this dataset holds independent draws")
    if s.window > 1 and kind not in SEQUENCE_MODELS:
        raise InputError(f"{kind} sees one step, so it takes no window")
    if kind in ("dt", "transformer") and s.width % s.heads:
        raise InputError(f"the width {s.width} must be a multiple of the {s.heads} heads")
    if kind == "dt" and s.heads % s.groups:
        raise InputError(f"the {s.heads} heads must be a multiple of the {s.groups} groups")
