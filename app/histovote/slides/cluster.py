"""Spreading slides over a Dask cluster. Workers read slides and write results themselves, on a shared file system."""

import logging
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from histovote.errors import HistovoteError, InputError, ModelError, UsageError
from histovote.model.model import Model
from histovote.model.results import Identity
from histovote.names import DeviceChoice
from histovote.registry import Registry
from histovote.slides.outputs.summary import Summary
from histovote.slides.scan import Job, scan

if TYPE_CHECKING:
    from distributed.deploy.cluster import Cluster

_log = logging.getLogger(__name__)
_loading = threading.Lock()


def scan_on_cluster(
    jobs: Sequence[Job], scheduler: "str | Cluster", registry: Path, device: DeviceChoice
) -> Generator[tuple[Job, Summary | InputError], None, None]:
    """Yield each job as it ends. Dask gives a lost worker's slides to the others."""
    with _connect(scheduler) as client:
        if not client.nthreads():
            _log.warning("The scheduler has no workers yet. Waiting for them.")
        suspects = []
        for job, outcome in _submit(client, jobs, registry, device):
            if outcome is None:
                suspects.append(job)
            else:
                yield job, outcome
        # Dask also blames the slides that were waiting at a worker when it died, so each gets a try alone.
        for job in suspects:
            ((_, outcome),) = _submit(client, [job], registry, device)
            message = "Every worker that tried this slide died. They may need more memory, or more time."
            yield job, outcome or InputError("killed_workers", message)


def _connect(scheduler: "str | Cluster") -> Any:
    try:
        import distributed
    except ImportError as error:
        raise UsageError("no_dask", "--scheduler needs Dask: pip install 'histovote[cluster]'") from error
    address = scheduler if isinstance(scheduler, str) else scheduler.scheduler_address
    try:
        distributed.comm.addressing.get_address_host_port(address)
    except ValueError as error:
        raise UsageError("bad_scheduler", f"{address!r} is no scheduler's address, such as tcp://HOST:8786.") from error
    try:
        return distributed.Client(scheduler, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, RuntimeError, TypeError) as error:
        raise HistovoteError("no_scheduler", f"Can't reach a Dask scheduler at {address}: {error}") from error


def _submit(
    client: Any, jobs: Sequence[Job], registry: Path, device: DeviceChoice
) -> Iterator[tuple[Job, Summary | InputError | None]]:
    """None stands for a job whose workers kept dying."""
    import distributed

    # Large files go first, so that no long slide is left to run alone at the end.
    futures = {
        client.submit(scan_in_worker, job, registry, device, pure=False, priority=job.origin.bytes): job for job in jobs
    }
    for future in distributed.as_completed(futures, loop=client.loop):  # type: ignore[no-untyped-call]
        try:
            outcome = future.result()
        except distributed.KilledWorker:
            outcome = None
        except ImportError as error:
            raise HistovoteError("bad_worker", f"Every worker needs this release of histovote: {error}.") from error
        except CancelledError as error:
            message = "The Dask scheduler has gone, or cancelled the run. A rerun keeps the finished slides."
            raise HistovoteError("no_scheduler", message) from error
        job = futures.pop(future)
        future.release()  # Or Dask would scan the slide again if its worker died later.
        yield job, outcome


def scan_in_worker(job: Job, registry: Path, device: DeviceChoice) -> Summary | InputError:
    with _loading:
        model = _load(registry, job.model, device)
    # Otherwise a worker with no shared file system would write results where nobody will look.
    if not job.out.is_dir():
        raise HistovoteError("not_shared", f"A worker can't see {job.out}. It must be on a shared file system.")
    try:
        return scan(model, job)
    except InputError as error:
        return error


@lru_cache(maxsize=1)
def _load(registry: Path, wanted: Identity, device: DeviceChoice) -> Model:
    model = Registry(registry).load(f"{wanted.name}@{wanted.version}", device)
    if model.digest != wanted.digest:
        raise ModelError("other_model", f"A worker has a different {wanted.name}@{wanted.version}: {model.digest}.")
    return model
