"""Runs feeders on dask's workers. The one place that imports dask."""

import logging
import os
import tempfile
import uuid
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager

import dask.config
from dask.system import CPU_COUNT
from distributed import Client, KilledWorker, LocalCluster, as_completed

from pydsse.errors import InputError, PydsseError, PydsseWarning
from pydsse.fleets.manifest import Entry
from pydsse.fleets.work import Outcome, RunOptions, work

CONNECT_SECONDS = 10
_LOOPBACK = "127.0.0.1"
_LEAVE_CTRL_C_TO_THE_CLIENT = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"
_LOCAL_SETTINGS = {
    **{f"distributed.{server}.http.routes": [] for server in ("scheduler", "worker")},
    "distributed.worker.profile.enabled": False,
    # Dask's default also makes malloc hand every freed array back to the system.
    "distributed.nanny.pre-spawn-environ": {f"{name}_NUM_THREADS": 1 for name in ("OMP", "MKL", "OPENBLAS")},
}


@contextmanager
def local_client(workers: int | None, feeders: int) -> Iterator[Client]:
    """It listens on loopback, and takes work only with a key made for this run, so other users cannot send it code."""
    with ExitStack() as stack:
        stack.callback(_restore_environment, dict(os.environ))  # dask sets its workers' variables here
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="pydsse-"))
        stack.enter_context(dask.config.set(_LOCAL_SETTINGS | {"temporary-directory": scratch}))
        cluster = LocalCluster(
            n_workers=min(workers or CPU_COUNT, feeders),
            threads_per_worker=1,
            host=_LOOPBACK,
            security=True,
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": f"{_LOOPBACK}:0"},
            memory_limit=0,  # a worker that dask paused for its memory would never resume
            preload=[_LEAVE_CTRL_C_TO_THE_CLIENT],
            silence_logs=logging.CRITICAL,
        )
        yield stack.enter_context(Client(stack.enter_context(cluster), set_as_default=False))


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


@contextmanager
def remote_client(scheduler: str) -> Iterator[Client]:
    try:
        client = Client(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"no dask scheduler answers at {scheduler}: {error}") from None
    with client:
        if not client.nthreads():
            warnings.warn(f"{scheduler} has no workers yet; waiting for one", PydsseWarning, stacklevel=2)
        yield client


def outcomes(
    client: Client, entries: Sequence[Entry], options: RunOptions
) -> Iterator[tuple[Entry, Outcome]]:
    """Each entry once, as it finishes. Dask gives a dead worker's feeders to another, a few times."""
    futures = client.map(work, entries, options=options, key=[f"feeder-{uuid.uuid4().hex}" for _ in entries])
    entry_of = dict(zip(futures, entries, strict=True))
    suspects = []
    for future in as_completed(futures, loop=client.loop):
        try:
            outcome = future.result()
        except KilledWorker:
            if len(entries) > 1:  # it may only have been queued beside the feeder that kills workers
                suspects.append(entry_of[future])
                continue
            outcome = Outcome("failed", error="each worker that took it died; it may need more memory")
        except (CancelledError, OSError):
            raise PydsseError("the scheduler is gone; run this again to do the remaining feeders") from None
        except Exception as error:
            outcome = Outcome.of(error)
        yield entry_of[future], outcome
        future.release()  # or dask would do it again if the worker that holds its outcome died
    for entry in suspects:
        yield from outcomes(client, [entry], options)
