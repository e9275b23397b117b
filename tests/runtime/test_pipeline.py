import subprocess
import sys
import threading
from concurrent.futures import wait

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histovote.errors import InputError
from histovote.imaging.windows import cut_windows
from histovote.runtime import pipeline as pipelines
from histovote.runtime.pipeline import pipeline
from histovote.runtime.streams import stream_images, stream_tiles
from histovote.runtime.threads import cpu_budget
from histovote.runtime.work import MAX_BATCH, BatchSizer, Queue, Stage
from tests.serving import wait_for

SIDE = 16


def image(value, windows=1):
    """A row of windows whose pixels count up from `value`."""
    row = np.repeat((value + np.arange(windows)) % 256, SIDE).astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(row[None, :, None], (SIDE, len(row), 3)))


def prepare(_, header):
    return cut_windows(header.decode(), SIDE, 1.0)


def finish(images, rows):
    ends = np.cumsum([len(each.windows) for each in images])
    return [part.tolist() for part in np.split(rows, ends[:-1])]


class Rig:
    """A stage that gives each tile's first pixel. It records its batches, and holds them until it is opened."""

    def __init__(self, device="cpu"):
        self.opened, self.batches = threading.Event(), []
        self.stage = Stage(self.run, BatchSizer(device, 1e-4))

    def run(self, tiles):
        self.batches.append(tiles[:, 0, 0, 0].tolist())
        assert self.opened.wait(30)
        return tiles[:, 0, 0, 0]

    def submit(self, images, prepare=prepare, finish=finish, **fields):
        return pipeline().submit(Queue(self.stage, prepare, finish, **fields), [(None, each) for each in images])

    def occupy(self):
        """Give every thread a batch."""
        for count in range(1, cpu_budget() + 1):
            self.submit([image(0)])
            wait_for(lambda count=count: len(self.batches) == count)


@pytest.fixture
def rig():
    rig = Rig()
    yield rig
    rig.opened.set()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@given(
    st.lists(st.lists(st.tuples(st.integers(0, 255), st.sampled_from([0, 1, 1, 3, 9, 150])), max_size=9), max_size=4)
)
def test_every_image_gets_its_own_rows_in_order(device, jobs):
    rig = Rig(device)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipelines, "SMALL_PIXELS", 9 * SIDE**2)
        futures = [rig.submit([image(*each) if each[1] else b"bad" for each in job]) for job in jobs]
        rig.opened.set()
        outcomes = [future.result(30) for future in futures]
    for job, outcome in zip(jobs, outcomes, strict=True):
        assert outcome.numbers == [number for number, (_, windows) in enumerate(job) if windows]
        assert sorted(outcome.errors) == [number for number, (_, windows) in enumerate(job) if not windows]
        assert (outcome.rows or []) == [[(value + n) % 256 for n in range(count)] for value, count in job if count]


def test_a_lone_tile_runs_at_once_and_waiting_ones_share_batches(rig):
    rig.occupy()
    futures = [rig.submit([image(1)]) for _ in range(8 * cpu_budget())]
    rig.opened.set()
    wait(futures)
    assert sum(map(len, rig.batches)) == 9 * cpu_budget()
    assert max(map(len, rig.batches)) >= 4


@pytest.mark.parametrize("large", [[image(0)] * 2560, [image(0, 2560)]], ids=["files", "region"])
def test_a_large_job_does_not_starve_a_small_one(rig, large):
    first, other = rig.submit(large), Rig()
    wait_for(lambda: rig.batches)
    seen = []
    other.stage = Stage(lambda tiles: seen.append(sum(map(len, rig.batches))) or tiles[:, 0, 0, 0])
    second = other.submit([image(7)])
    rig.opened.set()
    wait([first, second])
    assert seen[0] <= 2 * MAX_BATCH * cpu_budget()


def test_cancelled_work_is_dropped_once_its_running_batches_end(rig):
    queue = Queue(rig.stage, prepare, finish)
    future = pipeline().submit(queue, [(None, image(0))] * 10 * MAX_BATCH * cpu_budget())
    wait_for(lambda: len(rig.batches) == cpu_budget())
    queue.abandon()
    assert not future.done()
    rig.opened.set()
    assert isinstance(future.exception(30), InterruptedError)
    assert len(rig.batches) == cpu_budget()
    assert rig.submit([image(5)]).result(30).rows == [[5]]


def test_a_fault_fails_only_its_own_jobs(rig):
    broken = Rig()
    broken.stage = Stage(lambda _: 1 / 0)
    rig.occupy()
    doomed = [broken.submit([image(0)] * 300), rig.submit([image(0)], prepare=lambda *_: 1 / 0)]
    sound = rig.submit([image(3)] * 5)
    rig.opened.set()
    assert {type(future.exception(30)) for future in doomed} == {ZeroDivisionError}
    assert sound.result(30).rows == [[3]] * 5


def test_large_images_are_known_by_their_headers_and_held_one_at_a_time(rig, monkeypatch):
    monkeypatch.setattr(pipelines, "SMALL_PIXELS", SIDE**2)
    monkeypatch.setattr(pipelines, "MEDIUM_PIXELS", SIDE**2)
    decoded, told = [], []
    future = rig.submit([image(0, 2)] * 5, lambda *each: decoded.append(1) or prepare(*each), on_large=told.append)
    wait_for(lambda: rig.batches)
    assert len(decoded) == 1
    rig.opened.set()
    assert future.result(30).rows == [[0, 1]] * 5
    assert told == [2 * SIDE**2] * 5


def test_a_failed_submission_does_not_wait_for_room_for_its_large_images(rig, monkeypatch):
    monkeypatch.setattr(pipelines, "SMALL_PIXELS", SIDE**2)
    monkeypatch.setattr(pipelines, "MEDIUM_PIXELS", SIDE**2)
    rig.opened.set()
    decoding, release = threading.Event(), threading.Event()
    slow = rig.submit([image(0, 2)], lambda *each: decoding.set() or (release.wait(30) and prepare(*each)))
    assert decoding.wait(30)
    doomed = rig.submit([image(0, 2)] * 20 + [image(0, 3)] + [image(0, 2)] * 20, on_large=lambda size: 1 / (size - 768))
    assert isinstance(doomed.exception(20), ZeroDivisionError) and not slow.done()
    release.set()
    assert slow.result(30).rows == [[0, 1]]


def test_slow_stages_get_small_batches_and_background_work_smaller_still():
    sizer = BatchSizer()
    sizer.record(0.001)
    assert (sizer.limit(), sizer.limit(background=True)) == (40, 5)
    for _ in range(20):
        sizer.record(1.0)
    assert sizer.limit() == 1


def read(start, stop):
    return np.stack([image(number) for number in range(start, stop)])


@pytest.mark.parametrize("count", [0, 1, 700])
def test_a_stream_of_tiles_keeps_its_order(rig, count):
    rig.opened.set()
    assert [value for rows in stream_tiles(rig.stage, count, read) for value in rows] == [n % 256 for n in range(count)]


def test_a_stream_of_tiles_raises_its_readers_error(rig):
    def faulty(start, stop):
        if stop > 300:
            raise InputError("corrupt", "The slide is corrupt.")
        return read(start, stop)

    rig.opened.set()
    with pytest.raises(InputError, match="is corrupt"):
        list(stream_tiles(rig.stage, 5000, faulty))


def test_nothing_is_read_once_a_stream_of_tiles_is_closed(rig):
    rig.opened.set()
    stream = stream_tiles(rig.stage, 10**6, read)
    next(stream)
    stream.close()
    count = len(rig.batches)
    assert rig.submit([image(1)]).result(30).rows == [[1]]
    assert len(rig.batches) == count + 1


def test_a_stream_may_be_finalised_by_a_thread_that_is_working_on_it():
    streams, dropped, finalised = [], threading.Event(), threading.Event()

    def run(tiles):
        if tiles.any() and dropped.wait(30):
            streams.clear()
            finalised.set()
        return tiles[:, 0, 0, 0]

    def sources():
        yield np.zeros((SIDE, SIDE, 3), np.uint8)
        yield from [image(1)] * 10

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("histovote.runtime.streams.SUBMISSION_TILES", 1)
        streams.append(stream_images(Stage(run, BatchSizer(seconds_per_tile=1)), sources(), prepare, finish))
        next(streams[0])
    dropped.set()
    assert finalised.wait(30)
    wait_for(lambda: not (pipeline()._windows or pipeline()._threads))


def test_a_failed_finish_spares_the_rest_of_its_batch(rig):
    rig.occupy()
    pairs = [(rig.submit([image(0)], finish=lambda *_: 1 / 0), rig.submit([image(3)])) for _ in range(4 * cpu_budget())]
    rig.opened.set()
    for doomed, sound in pairs:
        assert isinstance(doomed.exception(30), ZeroDivisionError)
        assert sound.result(30).rows == [[3]]


LEFT_RUNNING = """
import threading, time
import numpy as np
from histovote.imaging.windows import cut_windows
from histovote.runtime import pipeline
from histovote.runtime.work import Stage
from histovote.runtime.streams import stream_images

pipeline.SMALL_PIXELS, begun = 256, threading.Event()
stage = Stage(lambda tiles: begun.set() or time.sleep(0.02) or tiles)
for width in (16, 32):
    images = [np.zeros((16, width, 3), np.uint8)] * 300
    stream = stream_images(stage, images, lambda _, each: cut_windows(each.decode(), 16, 1), lambda done, _: done)
    threading.Thread(target=list, args=[stream]).start()
begun.wait()
"""


def test_a_thread_that_outlives_the_main_one_does_not_hang_the_process():
    assert subprocess.run([sys.executable, "-c", LEFT_RUNNING], capture_output=True, timeout=90).returncode == 0
