import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from histovote.errors import UsageError
from histovote.runtime import threads
from histovote.runtime.threads import cgroup_quotas, cpu_budget, parallel_map, pool

V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "150000 100000\n"}, [1.5]),
        ("0::/\n", {"cpu.max": "max 100000\n"}, []),
        ("0::/a/b\n", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "400000 100000\n"}, [4]),
        ("4:memory:/x\n3:cpu,cpuacct:/docker/abc\n", V1 | {"cpu/cpu.cfs_quota_us": "50000\n"}, [0.5]),
        ("3:cpu,cpuacct:/\n", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, []),
        (None, {}, []),
    ],
)
def test_cgroup_quotas(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroup_quotas(tmp_path)) == expected


@pytest.mark.parametrize(
    ("quotas", "variable", "expected"), [([], "", 8), ([6, 2.5], "", 3), ([0.1], "", 1), ([2], " 12 ", 12)]
)
def test_the_budget_is_the_tightest_limit_unless_overridden(monkeypatch, quotas, variable, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    monkeypatch.setattr(threads, "cgroup_quotas", lambda: quotas)
    monkeypatch.setenv("HISTOVOTE_THREADS", variable)
    assert cpu_budget.__wrapped__() == expected


@pytest.mark.parametrize("text", ["0", "-2", "1.5", "all"])
def test_a_bad_override_is_named(monkeypatch, text):
    monkeypatch.setenv("HISTOVOTE_THREADS", text)
    with pytest.raises(UsageError, match="HISTOVOTE_THREADS must be a whole number"):
        cpu_budget.__wrapped__()


@pytest.mark.parametrize("count", [0, 1, 200])
def test_parallel_map_keeps_the_order(count):
    assert parallel_map(str, range(count)) == [str(number) for number in range(count)]


@pytest.mark.skipif(cpu_budget() < 2, reason="needs two threads")
def test_parallel_map_works_in_parallel_and_raises_a_helpers_error():
    both, caller = threading.Barrier(2, timeout=20), threading.current_thread()

    def work(_):
        both.wait()
        if threading.current_thread() is not caller:
            raise KeyError("from the helper")

    with pytest.raises(KeyError, match="from the helper"):
        parallel_map(work, range(2))


def test_parallel_map_nests_on_a_pool_whose_threads_are_all_taken():
    everyone = threading.Barrier(cpu_budget(), timeout=20)

    def task():
        everyone.wait()
        return sum(parallel_map(lambda count: sum(parallel_map(int, range(count))), range(5)))

    assert {future.result(20) for future in [pool().submit(task) for _ in range(cpu_budget())]} == {10}


def test_a_helper_makes_way_for_a_waiting_task_and_then_returns(monkeypatch):
    single, order, caller = ThreadPoolExecutor(1), [], threading.current_thread()
    monkeypatch.setattr(threads, "pool", lambda: single)
    monkeypatch.setattr(threads, "cpu_budget", lambda: 2)
    helped = threading.Event()

    def work(_):
        if threading.current_thread() is caller:
            assert helped.wait(20)
            return
        order.append("help")
        if len(order) == 1:
            single.submit(order.append, "task")
        else:
            helped.set()

    with single:
        parallel_map(work, range(4))
    assert order[:3] == ["help", "task", "help"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_a_pool_of_its_own():
    script = (
        "import os; from histovote.runtime.threads import pool\n"
        "pool().submit(int).result()\n"
        "if not os.fork(): print(pool().submit(int, '7').result(20), flush=True); os._exit(0)\n"
        "os.wait()"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "7\n"


def test_parallel_map_keeps_no_answer():
    gc.disable()
    try:
        answer = weakref.ref(parallel_map(lambda _: set(), [0])[0])
        assert answer() is None
    finally:
        gc.enable()


def test_a_helper_still_in_the_queue_keeps_neither_the_function_nor_an_answer(monkeypatch):
    released = threading.Event()
    with ThreadPoolExecutor(1) as busy:
        monkeypatch.setattr(threads, "pool", lambda: busy)
        monkeypatch.setattr(threads, "cpu_budget", lambda: 2)
        busy.submit(released.wait, 30)
        function = {0}.union
        kept = [weakref.ref(each) for each in (function, *parallel_map(function, [{1}, {2}]))]
        del function
        alive = [each() for each in kept]
        released.set()
    assert alive == [None] * 3


def test_one_setting_bounds_the_libraries_pools_too():
    script = """
import numpy, threadpoolctl
from histovote.runtime.threads import pool
pool()
import scipy.linalg, sklearn.cluster
print({each["num_threads"] for each in threadpoolctl.threadpool_info()})
"""
    settings = os.environ | {"HISTOVOTE_THREADS": "1", "OPENBLAS_NUM_THREADS": "2", "OMP_NUM_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-c", script], env=settings, text=True).strip() == "{1}"
