"""Sizes that pydsse refuses, well above real use. docs/limits.md lists them."""

import os
from contextlib import suppress
from pathlib import Path

from pydsse.errors import InputError

NODES = 500_000
CHANNELS = 1_000_000
STEPS = 20_000_000
FILE_BYTES = 16 << 30
SCRIPT_BYTES = 1 << 30  # of one file
SCRIPT_COMMANDS = 5_000_000
SCRIPT_INCLUDES = 10_000  # of one file
# OpenDSS crashes or hangs on a count that is far too large.
SCRIPT_COUNTS = {
    "npts": STEPS,
    **dict.fromkeys(("maxiter", "maxiterations", "maxcontroliter", "numallociterations"), 100_000),
    **dict.fromkeys(("phases", "nphases", "nconds", "windings", "numsteps"), 1_000),
}
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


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

    caps = [
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        resource.getrlimit(resource.RLIMIT_AS)[0],
    ]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # it reads "max" where there is none
            caps.append(int(Path(path).read_text()))
    return min(cap for cap in caps if cap > 0)
