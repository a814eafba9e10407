"""Sizes that pydsse refuses, well above real use. docs/limits.md lists them."""

import os

from pydsse.errors import InputError

NODES = 500_000
CHANNELS = 1_000_000
STEPS = 20_000_000
FILE_BYTES = 16 << 30
SCRIPT_COMMANDS = 5_000_000


def require(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise InputError(f"there are {size:,} {what}, and the limit is {limit:,}")


def require_memory(size_bytes: float, what: str, advice: str) -> None:
    available = memory_bytes()
    if size_bytes > available:
        raise InputError(
            f"{what} needs about {size_bytes / 1e9:,.1f} GB, and memory is limited to {available / 1e9:,.1f} GB; {advice}"
        )


def memory_bytes() -> float:
    if os.name != "posix":
        return float("inf")
    import resource

    cap = resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), cap if cap > 0 else float("inf"))
