import os
import socket
import sys
import time

import psutil
import pytest

from histovote.errors import HistovoteError, UsageError
from histovote.slides import scan_slides
from tests.serving import wait_for
from tests.slides.makers import contents, mosaic, write_svs

distributed = pytest.importorskip("distributed")
dask = pytest.importorskip("dask")


@pytest.fixture(scope="module")
def client():
    scheduler = {"dashboard_address": "127.0.0.1:0", "allowed_failures": 1}
    with (
        # Or the cluster gives up on a worker that is down again 15 seconds after an earlier death.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, scheduler_kwargs=scheduler
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def slides(tmp_path):
    for seed in range(6):
        write_svs(tmp_path / f"in/{seed % 2}/slide{seed // 2}.svs", mosaic(seed=seed)[0])
    (tmp_path / "in/broken.svs").write_text("no slide")
    return tmp_path / "in"


def test_two_workers_give_the_same_files_as_one_process(tmp_path, slides, registry, client):
    def loads():
        from histovote.slides.cohort.tasks import _last_loaded

        return _last_loaded.cache_info().misses

    named, before = {"model": "toy", "registry": registry.root}, client.run(loads)
    here = scan_slides(slides, tmp_path / "here", **named)
    there = scan_slides(slides, tmp_path / "there", scheduler=client.cluster, **named)
    assert contents(tmp_path / "there") == contents(tmp_path / "here")
    assert [each.summary for each in there] == [each.summary for each in here]
    assert there[-1].error.code == "corrupt_slide"
    assert [count - before[worker] for worker, count in client.run(loads).items()] == [1, 1]


def test_so_they_do_when_one_is_killed_midway(tmp_path, slides, registry, client):
    def die_while_publishing(witness):
        """The worst moment: one of a slide's files is in place, and the others are drafts."""
        from histovote.slides.outputs import folder

        def move_and_die(source, target):
            source.replace(target)
            witness.write_text(str(os.getpid()))
            psutil.Process().kill()
            time.sleep(60)

        folder.move_durably = move_and_die

    client.run(die_while_publishing, tmp_path / "killed", workers=[min(client.nthreads())])
    named = {"model": "toy", "registry": registry.root}
    scan_slides(slides, tmp_path / "there", scheduler=client.scheduler.address, **named)
    scan_slides(slides, tmp_path / "here", **named)
    assert int((tmp_path / "killed").read_text()) not in client.run(os.getpid).values()
    assert contents(tmp_path / "there") == contents(tmp_path / "here")


def test_the_cluster_forgets_finished_slides_so_that_it_never_repeats_them(tmp_path, slides, registry, client):
    reported = []

    def report(result):
        reported.append(result)
        wait_for(lambda: len(client.cluster.scheduler.tasks) <= 7 - len(reported))

    scan_slides(slides, tmp_path / "out", model="toy", registry=registry.root, scheduler=client.cluster, report=report)
    assert len(reported) == 7


def test_a_slide_that_kills_every_worker_fails_alone(tmp_path, slides, registry, client):
    class Poison(distributed.WorkerPlugin):
        def transition(self, key, start, finish, **_):
            if finish == "executing" and "broken.svs" in str(self.worker.state.tasks[key].run_spec.args):
                psutil.Process().kill()

        def setup(self, worker):
            self.worker = worker

    write_svs(slides / "broken.svs", mosaic()[0])  # Or it would fail before it reached a worker.
    client.register_plugin(Poison(), name="poison")
    try:
        results = scan_slides(
            slides, tmp_path / "out", model="toy", registry=registry.root, scheduler=client.scheduler.address
        )
    finally:
        client.wait_for_workers(2, timeout=60)
        client.unregister_worker_plugin("poison")
    assert [each.error and each.error.code for each in results] == [None] * 6 + ["killed_workers"]


@pytest.mark.parametrize("address", ["foo://127.0.0.1:1", "127.0.0.1", "tcp://127.0.0.1:port"])
def test_a_malformed_address_is_wrong_usage(tmp_path, slides, model, address):
    with pytest.raises(UsageError, match="tcp://HOST:8786"):
        scan_slides(slides, tmp_path / "out", model=model, scheduler=address)


def test_a_model_that_workers_cannot_load_ends_the_run(tmp_path, slides, registry, client):
    (registry.resolve("toy").folder / "small.onnx").write_bytes(b"damaged")
    with pytest.raises(HistovoteError, match=r"small\.onnx"):
        scan_slides(slides, tmp_path / "out", model="toy", registry=registry.root, scheduler=client.scheduler.address)


def test_an_absent_scheduler_is_named(tmp_path, slides, model):
    with socket.socket() as unused, dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(HistovoteError, match=f"Can't reach a Dask scheduler at {address}"):
            scan_slides(slides, tmp_path / "out", model=model, scheduler=address)


def test_without_dask_the_message_says_how_to_install_the_extra(tmp_path, slides, model, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(UsageError, match=r'pip install "\.\[cluster\]" in a clone'):
        scan_slides(slides, tmp_path / "out", model=model, scheduler="not used")
