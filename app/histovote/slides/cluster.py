"""Running a task for each slide, in this process or on a Dask cluster whose workers share the file system."""

import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from histovote.errors import HistovoteError, InputError, UsageError
from histovote.slides.identity import SlideFile

if TYPE_CHECKING:
    from distributed.deploy.cluster import Cluster

_log = logging.getLogger(__name__)


class SlideJob(Protocol):
    @property
    def out(self) -> Path: ...
    @property
    def file(self) -> SlideFile: ...


AnyJob = TypeVar("AnyJob", bound=SlideJob)
Answer = TypeVar("Answer")


def run_jobs(
    task: Callable[[AnyJob], Answer], jobs: Sequence[AnyJob], scheduler: "str | Cluster | None" = None
) -> Generator[tuple[AnyJob, Answer | InputError], None, None]:
    """Yield each job as it ends, with its answer or its own error. For a cluster, `task` must be picklable."""
    if not scheduler or not jobs:
        yield from ((job, _run(task, job)) for job in jobs)
        return
    with _connect(scheduler) as client:
        if not client.nthreads():
            _log.warning("The scheduler has no workers yet. Waiting for them.")
        suspects = []
        for job, outcome in _submit(client, task, jobs):
            if isinstance(outcome, InputError) and outcome.code == "killed_workers":
                suspects.append(job)
            else:
                yield job, outcome
        # Dask also blames the slides that were waiting at a worker when it died, so each gets a try alone.
        for job in suspects:
            yield from _submit(client, task, [job])


def _run(task: Callable[[AnyJob], Answer], job: AnyJob) -> Answer | InputError:
    # Otherwise a worker with no shared file system would write results where nobody will look.
    if not job.out.is_dir():
        raise HistovoteError("not_shared", f"Can't see {job.out}. A cluster's workers need it on a shared file system.")
    try:
        return task(job)
    except InputError as error:
        # A fresh error, since a traceback would keep the slide's arrays alive for the whole run.
        return InputError(error.code, error.message)
    except (HistovoteError, ImportError):
        raise
    except Exception as error:
        _log.debug("%s failed", job.file.path, exc_info=True)
        return InputError("unexpected", f"The slide gave an unexpected error: {error!r}.")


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
    client: Any, task: Callable[[AnyJob], Answer], jobs: Sequence[AnyJob]
) -> Iterator[tuple[AnyJob, Answer | InputError]]:
    import distributed

    # Large files go first, so that no long slide is left to run alone at the end.
    futures = {client.submit(_run, task, job, pure=False, priority=job.file.bytes): job for job in jobs}
    for future in distributed.as_completed(futures, loop=client.loop):  # type: ignore[no-untyped-call]
        try:
            outcome = future.result()
        except distributed.KilledWorker:
            message = "Every worker that tried this slide died. They may need more memory, or more time."
            outcome = InputError("killed_workers", message)
        except ImportError as error:
            raise HistovoteError("bad_worker", f"Every worker needs this release of histovote: {error}.") from error
        except CancelledError as error:
            message = "The Dask scheduler has gone, or cancelled the run. A rerun keeps the finished slides."
            raise HistovoteError("no_scheduler", message) from error
        job = futures.pop(future)
        future.release()  # Or Dask would run the job again if its worker died later.
        yield job, outcome
