import asyncio

import pytest

from histovote.model.model import Model
from histovote.runtime.threads import cpu_budget
from histovote.service.admission import Admission
from histovote.service.batcher import MAX_BATCH, Batcher
from histovote.service.errors import HttpError
from histovote.service.images import Job, Options
from histovote.service.monitoring.metrics import Metrics
from tests.serving import assert_same, encode, wait_for
from tests.synthetic import make_mosaic, make_tile, make_tiles

TILE = make_tile()
ROUND = cpu_budget() * MAX_BATCH["cpu"]


class Rig:
    def __init__(self, model, device="cpu"):
        self.model = model
        self.batcher = Batcher(device, Metrics())

    async def run(self, images, **options):
        with Admission(10**9, 10**9).admit(0) as reservation:
            job = Job(self.model, [(n, None, image) for n, image in enumerate(images)], Options(**options), reservation)
            return sorted(await self.batcher.run(job), key=lambda result: result.index)

    async def submit(self, images, **options):
        task = asyncio.create_task(self.run(images, **options))
        await asyncio.sleep(0)
        return task

    async def occupy(self, gate):
        """Give every lane a batch, which the gate holds."""
        tasks = []
        for count in range(1, cpu_budget() + 1):
            tasks.append(await self.submit([TILE]))
            wait_for(lambda count=count: len(gate.batches) == count)
        return tasks


def test_a_lone_tile_runs_at_once_and_waiting_ones_share_batches(model, gate):
    async def scenario():
        rig = Rig(model)
        tasks = await rig.occupy(gate) + [await rig.submit([TILE]) for _ in range(ROUND)]
        gate.opened.set()
        await asyncio.gather(*tasks)

    asyncio.run(scenario())
    assert sum(gate.batches) == cpu_budget() + ROUND
    assert MAX_BATCH["cpu"] / 2 <= max(gate.batches) <= MAX_BATCH["cpu"]


@pytest.mark.parametrize("cascade", [False, True])
@pytest.mark.parametrize(
    "large", [[TILE] * 20 * ROUND, [make_tile(size=(64 * 20, 64 * ROUND))]], ids=["files", "region"]
)
def test_a_large_request_does_not_starve_a_small_one(model, gate, monkeypatch, large, cascade):
    describe, seen = Model.describe, []

    def spy(self, images, scores, **options):
        if options["grid"]:
            seen.append(sum(gate.batches))
        return describe(self, images, scores, **options)

    async def scenario():
        rig = Rig(model)
        first = await rig.submit(large)
        wait_for(lambda: gate.batches)
        second = await rig.submit([TILE], cascade=cascade, grid=True)
        gate.opened.set()
        await asyncio.gather(first, second)

    monkeypatch.setattr(Model, "describe", spy)
    asyncio.run(scenario())
    assert seen[0] < sum(gate.batches) / 2


@pytest.mark.parametrize("device", ["cpu", "cuda"], ids=["small batches", "large batches"])
def test_answers_do_not_depend_on_batch_mates(model, gate, device):
    tiles = [encode(tile) for tile in make_tiles(5)[0]]
    mosaic = encode(make_mosaic([["tumor", "lympho", "stroma"]] * 3))
    requests = [
        (images, options)
        for images in ([tiles[0]], tiles, [mosaic, b"bad", tiles[1], mosaic], [b"bad"])
        for options in ({}, {"fusion": "majority"}, {"cascade": True}, {"mpp": 0.9, "grid": True})
    ]

    async def scenario():
        rig = Rig(model, device)
        tasks = [await rig.submit(images, **options) for images, options in requests]
        gate.opened.set()
        return await asyncio.gather(*tasks)

    for results, (images, options) in zip(asyncio.run(scenario()), requests, strict=True):
        alone = [model.predict(image, **options)[0].model_copy(update={"index": n}) for n, image in enumerate(images)]
        assert_same([result.model_dump() for result in results], alone)


def test_cancelled_work_is_dropped_once_its_running_batches_end(model, gate):
    async def scenario():
        rig = Rig(model)
        task = await rig.submit([TILE] * 10 * ROUND)
        wait_for(lambda: len(gate.batches) == cpu_budget())
        task.cancel()
        await asyncio.sleep(0.01)
        assert not task.done()
        gate.opened.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert (await rig.run([TILE]))[0].label == "tumor"

    asyncio.run(scenario())
    assert sum(gate.batches) <= ROUND + 1


def test_a_fault_fails_only_its_own_batch(model, gate, monkeypatch):
    score = Model.score

    def faulty(self, tiles, cascade=False):
        if cascade:
            raise RuntimeError("the device is on fire")
        return score(self, tiles, cascade)

    async def scenario():
        rig = Rig(model)
        tasks = await rig.occupy(gate)
        doomed = await rig.submit([TILE] * 3 * ROUND, cascade=True)
        tasks.append(await rig.submit([TILE] * ROUND))
        gate.opened.set()
        with pytest.raises(HttpError) as refusal:
            await doomed
        assert (refusal.value.status, refusal.value.code) == (500, "inference_failed")
        return await asyncio.gather(*tasks, rig.run([TILE]))

    monkeypatch.setattr(Model, "score", faulty)
    assert {result.label for results in asyncio.run(scenario()) for result in results} == {"tumor"}
