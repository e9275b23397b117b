import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from histovote.errors import ModelError
from tests.serving import encode, metric, wait_for
from tests.synthetic import make_tile

TILE = encode(make_tile())


def ask(client, ref=None):
    return client.post(f"/api/v1/models/{ref}/predict" if ref else "/api/v1/predict", content=TILE)


def version(client, ref=None):
    return ask(client, ref).json()["model"]["version"]


def serving(client):
    return {entry["ref"]: entry for entry in client.get("/api/v1/models").json()["serving"]}


def count(client, name, **labels):
    return metric(client.get("/metrics").text, f"histovote_{name}", **labels)


@pytest.mark.parametrize(("ref", "alias"), [(None, "default"), ("toy@trial", "trial")])
def test_moving_an_alias_swaps_and_moving_it_back_rolls_back(client, registry, publish, ref, alias):
    registry.set_alias("toy", alias, 1)
    publish(seed=1)
    assert version(client, ref) == 1
    for number in (2, 1):
        registry.set_alias("toy", alias, number)
        wait_for(lambda number=number: version(client, ref) == number)
    assert count(client, "model_bytes", version="2") == 0


def test_a_request_ends_on_the_version_that_it_began_on(client, registry, publish, request):
    publish(seed=1)
    gate = request.getfixturevalue("gate")
    with ThreadPoolExecutor() as threads:
        held = threads.submit(version, client)
        wait_for(lambda: gate.batches)
        registry.set_alias("toy", "default", 2)
        wait_for(lambda: client.get("/health/ready").json()["model"]["version"] == 2)
        assert count(client, "model_bytes", version="1") > 0
        gate.opened.set()
    assert held.result() == 1
    assert count(client, "model_bytes", version="1") == 0


DAMAGE = {
    "changed": lambda folder: (folder / "small.onnx").write_bytes(b"x" * 100),
    "no graph": lambda folder: (folder / "large.onnx").unlink(),
    "no card": lambda folder: (folder / "card.json").unlink(),
    "half a card": lambda folder: (folder / "card.json").write_bytes((folder / "card.json").read_bytes()[:99]),
    "no folder": shutil.rmtree,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("ref", ["toy", "toy@trial"])
def test_a_broken_version_is_refused_until_its_copy_ends(start, registry, publish, tmp_path, damage, ref):
    registry.set_alias("toy", "trial", 1)
    folder = publish(seed=1).folder
    client = start(poll_interval=0.1)
    assert version(client, ref) == 1
    shutil.copytree(folder, tmp_path / "whole")
    index = registry.root / "toy" / "index.json"
    DAMAGE[damage](folder)
    (tmp_path / "index").write_text(index.read_text().replace('": 1', '": 2').replace('":1', '":2'))
    shutil.move(tmp_path / "index", index)

    wait_for(lambda: serving(client)[ref]["stale"])
    assert version(client, ref) == client.get(f"/api/v1/models/{ref}").json()["version"] == 1
    assert client.get("/health/ready").status_code == 200
    assert count(client, "stale_refs") > 0
    assert ask(client, "toy@2").status_code == (404 if damage == "no folder" else 503)
    looks = [client.get(path) for path in ("/api/v1/models", "/api/v1/models/toy@2", "/v2/models/toy@2")]
    assert not any(registry.root.parent.name in answer.text for answer in [ask(client, "toy@2"), *looks])

    shutil.copytree(tmp_path / "whole", folder, dirs_exist_ok=True)
    wait_for(lambda: version(client, ref) == 2 and not serving(client)[ref]["stale"])


def test_a_corrupt_version_is_not_checked_again_for_each_request(client, publish):
    DAMAGE["changed"](publish(seed=1).folder)
    assert [ask(client, "toy@2").json()["error"]["code"] for _ in range(3)] == ["corrupt_file"] * 3
    assert count(client, "model_loads_total", outcome="refused") == 1


def test_the_service_does_not_start_on_a_corrupt_version(start, registry):
    DAMAGE["changed"](registry.resolve("toy").folder)
    with pytest.raises(ModelError, match="hash"):
        start()


def test_the_default_outlives_its_registry_and_takes_up_a_new_one(client, registry, publish):
    digest = ask(client).json()["model"]["digest"]
    shutil.rmtree(registry.root / "toy")
    wait_for(lambda: serving(client)["toy"]["stale"])
    assert ask(client).json()["model"]["digest"] == digest
    assert publish(seed=1).number == 1
    wait_for(lambda: ask(client).json()["model"]["digest"] != digest)


def test_what_is_removed_stops_being_served(client, registry, publish):
    publish(seed=1)
    registry.set_alias("toy", "trial", 2)
    assert version(client, "toy@2") == version(client, "toy@trial") == 2
    registry.remove_alias("toy", "trial")
    registry.remove("toy@2")
    wait_for(lambda: ask(client, "toy@2").status_code == ask(client, "toy@trial").status_code == 404)
    assert count(client, "model_bytes", version="2") == 0


def test_requests_at_once_load_a_version_once(client, publish):
    publish("other")
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(version, [client] * 8, ["other", "other@1"] * 4)) == {1}
    assert count(client, "model_loads_total") == 2


@pytest.fixture
def room_for(start):
    """A client of a service with memory for this many synthetic models."""
    return lambda models: start(model_memory_mb=int(count(start(), "model_bytes") * (models + 0.5) / 2**20))


def test_the_least_recently_used_model_makes_room(room_for, publish):
    for name in "abc":
        publish(name)
    client = room_for(3)
    for name in "abac":
        assert ask(client, name).json()["model"]["name"] == name
    assert set(serving(client)) == {"toy", "a", "c"}
    assert count(client, "model_bytes", model="b") == 0


def test_models_that_compete_for_room_lose_no_request(room_for, publish):
    for name in "abc":
        publish(name)
    client, names = room_for(2), ["a", "b", "toy", "c"] * 8
    with ThreadPoolExecutor(8) as threads:
        assert [answer.json()["model"]["name"] for answer in threads.map(ask, [client] * 32, names)] == names
    assert len(serving(client)) == 2


def test_a_model_that_cannot_fit_is_refused_and_the_default_still_swaps(room_for, registry, publish):
    publish(seed=1)
    client = room_for(1)
    response = ask(client, "toy@2")
    assert (response.status_code, response.json()["error"]["code"]) == (503, "no_room")
    assert "--model-memory-mb" in response.text
    registry.set_alias("toy", "default", 2)
    wait_for(lambda: version(client) == 2)
