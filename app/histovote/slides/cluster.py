"""Running a task for each slide, in this process or on a Dask cluster whose workers share the file system."""

import logging
import threading
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from concurrent.futures import CancelledError
from copy import copy
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

from histovote.errors import HistovoteError, InputError, ModelError, UsageError
from histovote.model.model import Model
from histovote.model.results import Identity
from histovote.names import DeviceChoice
from histovote.registry import Registry
from histovote.slides.identity import SlideFile

if TYPE_CHECKING:
    from distributed.deploy.cluster import Cluster

Scheduler: TypeAlias = "str | Cluster | None"

_log = logging.getLogger(__name__)
_loading = threading.Lock()


class _Task(Protocol):
    @property
    def out(self) -> Path | None: ...
    @property
    def file(self) -> SlideFile: ...


Task = TypeVar("Task", bound=_Task)
Loaded = TypeVar("Loaded")
Answer = TypeVar("Answer")


def load_model(registry: Path, wanted: Identity, device: DeviceChoice) -> Model:
    """A model on a Dask worker, which must be the client's."""
    return load_once(_load_model, registry, f"{wanted.name}@{wanted.version}", wanted.digest, device)


def _load_model(registry: Path, ref: str, digest: str, device: DeviceChoice) -> Model:
    if (model := Registry(registry).load(ref, device)).digest != digest:
        raise ModelError("other_model", f"A worker has a different {ref}: {model.digest}.")
    return model


def load_once(load: Callable[..., Loaded], *arguments: Hashable) -> Loaded:
    """The tasks of one Dask worker share the last model or encoder that was loaded."""
    with _loading:
        loaded: Loaded = _last_loaded(load, *arguments)
    return loaded


@lru_cache(maxsize=1)
def _last_loaded(load: Callable[..., Any], *arguments: Hashable) -> Any:
    return load(*arguments)


def run_tasks(
    work: Callable[[Task], Answer], tasks: Sequence[Task], scheduler: Scheduler = None
) -> Generator[tuple[Task, Answer | InputError], None, None]:
    """Yield each task as it ends, with its answer or its own error. For a cluster, `work` must be picklable."""
    if not scheduler or not tasks:
        yield from ((task, _run(work, task)) for task in tasks)
        return
    with _connect(scheduler) as client:
        if not client.nthreads():
            _log.warning("The scheduler has no workers yet. Waiting for them.")
        to_retry = []
        for task, outcome in _submit(client, work, tasks):
            if isinstance(outcome, InputError) and outcome.code == "killed_workers":
                to_retry.append(task)
            else:
                yield task, outcome
        # Dask also fails the slides that were waiting at a worker when it died, so each is tried again alone.
        for task in to_retry:
            yield from _submit(client, work, [task])


def _run(work: Callable[[Task], Answer], task: Task) -> Answer | InputError:
    # Otherwise a worker with no shared file system would write results where nobody will look.
    if task.out and not task.out.is_dir():
        raise HistovoteError(
            "not_shared", f"Can't see {task.out}. A cluster's workers need it on a shared file system."
        )
    try:
        return work(task)
    except InputError as error:
        # A fresh error, since a traceback would keep the slide's arrays alive for the whole run.
        return copy(error)
    except (HistovoteError, ImportError):
        raise
    except Exception as error:
        _log.debug("%s failed", task.file.path, exc_info=True)
        return InputError("unexpected", f"The slide gave an unexpected error: {error!r}.")


def _connect(scheduler: "str | Cluster") -> Any:
    try:
        import distributed
    except ImportError as error:
        raise UsageError(
            "no_dask",
            '--scheduler needs the `cluster` extra: pip install ".[cluster]" in a clone, or "FILE.whl[cluster]" for a '
            "wheel.",
        ) from error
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
    client: Any, work: Callable[[Task], Answer], tasks: Sequence[Task]
) -> Iterator[tuple[Task, Answer | InputError]]:
    import distributed

    # Large files go first, so that no long slide is left to run alone at the end.
    futures = {client.submit(_run, work, task, pure=False, priority=task.file.bytes): task for task in tasks}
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
        task = futures.pop(future)
        future.release()  # Or Dask would run the task again if its worker died later.
        yield task, outcome
