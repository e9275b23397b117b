"""One thread budget, and one pool that decoding and every member share."""

import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TypeVar

from histovote.errors import UsageError

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_POOL = "histovote-pool"


@cache
def cpu_budget() -> int:
    """How many threads may compute at once: HISTOVOTE_THREADS, else what affinity and a container's quota allow."""
    if text := os.environ.get("HISTOVOTE_THREADS", "").strip():
        if not text.isdecimal() or int(text) < 1:
            raise UsageError("bad_threads", f"HISTOVOTE_THREADS must be a whole number above 0, not {text!r}")
        return int(text)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *(math.ceil(quota) for quota in cgroup_quotas())])


def limit_library_threads() -> None:
    """Keep other libraries' pools within the budget. BLAS gets one thread: the shared pool calls it in parallel."""
    budget = str(cpu_budget())
    os.environ.update(dict.fromkeys(("OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"))
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TIFFFILE_NUM_THREADS"), budget))
    if "numpy" in sys.modules:  # It has read its variable already.
        from threadpoolctl import threadpool_limits

        threadpool_limits({"blas": 1, "openmp": cpu_budget()})


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """For a call that fits models on the shared pool, in a program that keeps its own settings at other times."""
    import scipy.linalg  # noqa: F401 - SciPy has a BLAS of its own, which can be limited only once it is loaded.
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"):
        yield


def cgroup_quotas(root: Path = Path("/")) -> Iterator[float]:
    """The CPU quotas, in cores, of this process's control group and of each one above it (versions 1 and 2)."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        # A container may see its own group at the mount's top, under a path that is the host's.
        group = Path(path.lstrip("/"))
        for folder in (mount / part for part in (group, *group.parents)):
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            numbers = " ".join(_read(folder / name) for name in names).split()
            if len(numbers) == 2 and numbers[0].isdecimal():
                yield int(numbers[0]) / int(numbers[1])


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def in_pool() -> bool:
    """Whether the caller is one of the pool's threads."""
    return threading.current_thread().name.startswith(_POOL)


@cache
def pool() -> ThreadPoolExecutor:
    """The shared pool. A task on it may call `parallel_map`, but must not wait for another task's future."""
    if os.environ.get("HISTOVOTE_THREADS"):  # Otherwise a program that imports histovote keeps its own settings.
        limit_library_threads()
    return ThreadPoolExecutor(cpu_budget(), _POOL)


def parallel_map(function: Callable[[Item], Answer], items: Iterable[Item]) -> list[Answer]:
    """Apply `function` to every item, in parallel, and keep the order. The first error stops the rest.

    The caller works too, and waits only for work that has started. So calls may nest, and a busy pool delays no one.
    """
    waiting = deque(enumerate(items))
    if (threads := min(cpu_budget(), len(waiting))) < 2:
        return [function(item) for _, item in waiting]
    answers: dict[int, Answer] = {}
    errors: list[BaseException] = []
    helpers: list[Future[None]] = []

    def take_one() -> None:
        try:
            index, item = waiting.popleft()
        except IndexError:
            return
        try:
            answers[index] = function(item)  # noqa: F821 - deleted only after every helper
        except BaseException as error:
            errors.append(error)
            waiting.clear()

    def assist() -> None:
        # Any other task goes first: two threads on two calls do more than two on one, where one waits for the other.
        take_one()
        if waiting:
            helpers.append(pool().submit(assist))  # noqa: F821 - deleted only after every helper

    try:
        helpers.extend([pool().submit(assist) for _ in range(threads - 1)])
        while waiting:
            take_one()
    finally:
        waiting.clear()
        while helpers:
            if not (helper := helpers.pop()).cancel():
                helper.result()
        # `assist` refers to itself, and a cancelled one stays in the pool's queue. Neither may keep a model alive.
        del assist, function
    if errors:
        raise errors[0]
    return [answers.pop(index) for index in range(len(answers))]


if hasattr(os, "register_at_fork"):
    # A forked child inherits the pool but none of its threads.
    os.register_at_fork(after_in_child=pool.cache_clear)
