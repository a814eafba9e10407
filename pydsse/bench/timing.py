"""Fair clocks for the benchmarks."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch

from pydsse.errors import PydsseError


def median_seconds(
    runners: Mapping[str, Callable[[], object]], device: torch.device, rounds: int = 5
) -> dict[str, float]:
    """The median seconds a call. The runners take turns, so that a slow spell of the machine hits all of them."""

    def seconds_a_call(runner: Callable[[], object], calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            runner()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / calls

    first = {name: seconds_a_call(runner, 1) for name, runner in runners.items()}
    times: dict[str, list[float]] = {name: [] for name in runners}
    for repeat in range(rounds):
        for name, runner in runners.items():
            if first[name] < 0.05:
                warm = seconds_a_call(runner, 1)
                times[name].append(seconds_a_call(runner, int(0.01 / warm) + 1))
            elif first[name] < 0.3 or repeat < 2:
                times[name].append(seconds_a_call(runner, 1))
    return {name: float(np.median(each)) for name, each in times.items()}


def require_agreement(peer: str, difference: float, limit: float) -> None:
    if not difference <= limit:
        raise PydsseError(
            f"{peer} and pydsse differ by {difference:.1e}, more than {limit:.0e}, so nothing was timed"
        )


def thread_counts(device: torch.device) -> list[int]:
    return sorted({1, torch.get_num_threads()}) if device.type == "cpu" else [1]


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
