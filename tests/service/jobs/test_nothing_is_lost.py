"""Moved and changed files, kills, second clients and large requests."""

import csv
import io
import json
import threading
import tracemalloc
import zipfile

import numpy as np
import pytest

from histovote.heads.adaptation import adapt
from histovote.service.jobs import labels, runner
from tests.serving import wait_for
from tests.slides.makers import contents, mosaic, write_images, write_svs

TRUTH = mosaic(6, 6)[1]


def test_a_moved_file_keeps_its_results_and_labels_and_is_trained_on(session, slide):
    with session(slides=slide.parent) as api:
        id = api.by_path(slide.name)
        wanted, table = api.paint(id, lympho="follicle"), api.get(f"slides/{id}/tiles.csv")
        slide.rename(slide.with_name("elsewhere.svs"))
        round = api.train()
        assert sum(each["tiles"] for each in round["held_back"].values()) == 24
        status = api.get(f"slides/{id}")
        assert status["state"] == "done" and status["file_error"]["code"] == "slide_not_found"
        assert api.get(f"slides/{id}/tiles.csv") == table and len(api.export().namelist()) == 25
        after = api.classes(id, model="toy-corrected")
        assert np.mean([after[corner] == name for corner, name in wanted.items()]) > 0.9
        assert api.again(id, fusion="mean")["state"] == "done"
        assert slide.name in api.again(id, cascade=True)["error"]["message"]
        assert api.again(id, cascade=False)["state"] == "done" and api.classes(id) == TRUTH


def test_each_versions_results_stay_and_the_user_chooses(api, slide):
    id, other = (api.scan(slide)["id"] for _ in range(2))
    api.paint(id, lympho="follicle")
    table, round = api.get(f"slides/{id}/tiles.csv"), api.train()
    assert api.get(f"slides/{id}/tiles.csv") == table and api.classes(id) == TRUTH
    assert b"follicle" in api.get(f"slides/{id}/tiles.csv", model="toy-corrected@1")
    after = api.classes(id, model="toy-corrected@1")
    changed = api.get(f"slides/{id}/changed", before="toy", model="toy-corrected@1")["tiles"]
    assert changed == [tile for tile, corner in enumerate(TRUTH) if after[corner] != TRUTH[corner]]
    assert round["changed"] == {id: len(changed)} and changed
    assert api.refusal("GET", f"slides/{other}/answers?model=toy-corrected", 404) == "result_not_found"
    assert api.call("POST", f"slides/{id}/scan?model=toy-corrected")["state"] == "done" and api.classes(id) == after
    assert api.call("POST", f"slides/{id}/scan?model=toy")["state"] == "done"
    assert api.get(f"slides/{id}/tiles.csv") == table
    api.call("POST", "versions/toy-corrected@1/show", 202)
    assert [api.ended(each)["model"] for each in (id, other)] == [round["model"]] * 2 and api.classes(other) == after


def test_a_model_with_other_tiles_leaves_the_first_ones_results(api, slide, publish):
    id = api.scan(slide)["id"]
    publish("wide", mpp=1.0)
    assert api.again(id, model="wide")["progress"]["total"] == 9 and api.classes(id, model="toy") == TRUTH
    other_tiles = {"revision": api.get(f"slides/{id}/answers", model="toy")["revision"]}
    assert api.refusal("PATCH", f"slides/{id}/labels", 409, params=other_tiles, json={"0": "a"}) == "tiles_changed"


def test_labels_go_with_their_slide_only_when_asked(api, slide, workspace):
    first, second = (api.scan(slide)["id"] for _ in range(2))
    api.paint(first, lympho="follicle")
    api.paint(second, 3)
    error = api.call("DELETE", f"slides/{first}", 409)["error"]
    assert (error["code"], error["option"]) == ("has_labels", "labels") and api.get(f"slides/{first}")["labels"] == 24
    api.call("DELETE", f"slides/{first}?labels=keep", 204)
    api.call("DELETE", f"slides/{second}?labels=delete", 204)
    assert not list(workspace.glob("uploads/*")) and api.get("labels/images")["total"] == 24
    assert "follicle" in api.train()["classes"]


def test_nothing_stays_of_a_deleted_slide_after_a_kill_in_training(serve, registry, session, slide, workspace):
    with session() as api:
        api.paint(id := api.scan(slide)["id"], lympho="follicle")
        assert any(b"PNG" in data for data in contents(workspace).values() if data)
    server = serve(registry.root, "--workspace", workspace)
    server.client.post("/api/v1/training")
    wait_for(lambda: list(workspace.glob("registry/.runs/*/")), 60)
    server.process.kill()
    server.process.wait()
    with session() as api:
        assert api.trained(state="failed")["error"]["code"] == "interrupted"
        api.call("DELETE", f"slides/{id}?labels=delete", 204)
    left = {path.name: path.read_bytes() for path in workspace.rglob("*") if path.is_file() and path.stat().st_size}
    assert list(left) == ["workspace.sqlite"] and len(left["workspace.sqlite"]) < 100_000
    assert b"PNG" not in left["workspace.sqlite"] and b"Case 7" not in left["workspace.sqlite"]


def test_a_label_never_lands_on_other_tissue(api, slide):
    id = api.scan(slide)["id"]
    path, seen = f"slides/{id}/labels", api.get(f"slides/{id}/answers")["revision"]
    api.again(id, fusion="mean")
    api.call("PATCH", path, params={"revision": seen}, json={"5": None})
    now = api.again(id, mpp=0.25)["revision"]
    for query in ({}, {"revision": seen}):
        assert api.refusal("PATCH", path, 409, params=query, json={"5": "tumor"}) == "tiles_changed"
    api.call("PATCH", path, params={"revision": now}, json={"5": "tumor"})
    assert api.refusal("POST", f"slides/{id}/scan?mpp=0.5", 409) == "has_labels"


def test_an_overwritten_file_is_not_shown_or_labelled(session, slide):
    with session(slides=slide.parent) as api:
        id = api.by_path(slide.name)
        api.paint(id, 2)
        original, tile = slide.read_bytes(), api.get(path := f"slides/{id}/slide_files/10/1_1.jpeg")
        write_svs(slide, mosaic(6, 6, seed=5)[0], levels=(4,))
        assert api.refusal("GET", path, 409) == api.get(f"slides/{id}")["file_error"]["code"] == "slide_changed"
        assert api.refusal("PATCH", f"slides/{id}/labels", 409, json={"5": "tumor"}) == "slide_changed"
        api.call("PATCH", f"slides/{id}/labels", json={"1": None})
        slide.write_bytes(original)
        assert api.get(path) == tile and api.get(f"slides/{id}")["file_error"] is None


def test_a_cleared_scale_is_the_files_own_again(api, slide, workspace):
    job = api.scan(slide, mpp=0.25)
    assert (job["options"], job["mpp"]) == ({"mpp": 0.25}, [0.25, 0.25])
    assert api.again(job["id"], fusion="mean")["mpp"] == [0.25, 0.25]
    job = api.again(job["id"], mpp="")
    assert (job["options"], job["mpp"]) == ({"fusion": "mean"}, [0.5, 0.5]) and api.classes(job["id"]) == TRUTH
    wait_for(lambda: len(list(workspace.glob("jobs/*/*"))) == 2)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("slides/a/labels", {f"x{number}": 0 for number in range(900_000)}),
        ("labels/images", {"images": [0] * 300_000}),
        ("study", {"ratios": [0] * 300_000}),
    ],
    ids=["tiles", "images", "study"],
)
def test_a_large_invalid_body_is_refused_in_little_memory(api, path, body):
    text = json.dumps(body).encode()
    tracemalloc.start()
    try:
        assert len(api.call("PATCH", path, 422, content=text)["error"]["message"]) < 300
        assert tracemalloc.get_traced_memory()[1] < 15 * len(text) + 10**7
    finally:
        tracemalloc.stop()


def test_scenes_have_a_limit_and_lists_have_pages(api, tmp_path, workspace, monkeypatch):
    monkeypatch.setattr("histovote.service.jobs.workspace.MOST_SCENES", 3)
    scenes = [(mosaic(1, 1, 1, seed)[0], 0.5, "scan") for seed in range(4)]
    many = write_images(tmp_path / "many.ome.tif", *scenes)
    error = api.call("POST", "slides", 422, files={"file": (many.name, many.read_bytes())})["error"]
    assert error["code"] == "too_many_scenes" and "may have 3" in error["message"]
    assert not list(workspace.glob("uploads/*"))
    ids = api.scan(write_images(tmp_path / "three.ome.tif", *scenes[:3]))["scenes"]
    pages = [api.get("slides", offset=offset, limit=2) for offset in (0, 2)]
    assert [[each["id"] for each in page["slides"]] for page in pages] == [ids[:0:-1], ids[:1]]
    assert pages[0]["total"] == 3


def test_versions_are_listed_and_removed(api, slide, workspace):
    def listed(field):
        return {each["ref"]: each[field] for each in api.get("versions")["versions"]}

    api.paint(id := api.scan(slide)["id"], lympho="follicle")
    rounds, revision = [api.train(slide=id) for _ in range(2)], api.get("revision")["revision"]
    assert listed("training") == {"toy@1": None, "toy-corrected@1": rounds[0], "toy-corrected@2": rounds[1]}
    assert list(listed("slides").values()) == [0, 0, 1] and list(listed("default").values()) == [True, False, False]
    api.call("PUT", "promotion?model=toy-corrected@1")
    assert api.get("revision")["revision"] > revision and api.get("models/toy-corrected")["version"] == 2
    assert list(listed("default").values()) == [False, True, False]
    for ref in ("toy@1", "toy-corrected@1"):
        assert api.refusal("DELETE", f"versions/{ref}", 409) == "version_in_use"
    api.call("DELETE", "versions/toy-corrected@2", 204)
    assert api.get(f"slides/{id}")["model"] == rounds[0]["model"] and api.get("models/toy-corrected")["version"] == 1
    api.call("DELETE", "promotion")
    api.call("DELETE", "versions/toy-corrected@1", 204)
    assert listed("slides") == {"toy@1": 1} and api.classes(id) == TRUTH
    assert not list(workspace.rglob("*.onnx")) and len(list(workspace.glob("jobs/*/results-*"))) == 1


def test_versions_share_their_weights(api, slide, publish):
    publish("heavy", files={"large.weights": bytes(4 * 2**20)})
    api.paint(api.scan(slide)["id"], 8)
    used = [api.train(model="heavy") and api.get("slides")["used_mb"] for _ in range(2)]
    assert used[0] >= 4 and used[1] - used[0] <= 1


def test_redrawing_goes_on_after_a_restart_and_can_be_cancelled(session, slide, monkeypatch):
    def held(slides, result, *arguments):
        if result.round and result.slide != ids[0]:
            wait_for(lambda: free.is_set() or not slides.is_running(result))
        compute(slides, result, *arguments)

    def states():
        return [[each["state"] for each in api.get(f"slides/{id}")["results"]] for id in ids]

    free, compute = threading.Event(), runner.compute
    monkeypatch.setattr(runner, "compute", held)
    with session() as api:
        ids = [api.scan(slide)["id"] for _ in range(3)]
        for id in ids:
            api.paint(id, 8, lympho="follicle")
        api.call("POST", "training", 202)
        wait_for(lambda: states() == [["done", "done"], ["done", "running"], ["done", "queued"]])
        assert {api.get(f"slides/{id}")["model"]["name"] for id in ids} == {"toy"}
    free.set()
    with session() as api:
        assert list(api.trained()["changed"]) == ids and states() == [["done", "done"]] * 3
        free.clear()
        api.call("POST", "training", 202, params={"slide": ids[1]})
        wait_for(lambda: states()[1][-1] == "running")
        assert api.call("POST", "training/cancel")["training"]["state"] == "done"
        assert states() == [["done", "done"]] * 3 and api.get(f"slides/{ids[1]}")["model"]["name"] == "toy"


def test_cancelled_training_leaves_no_version(api, slide, monkeypatch):
    def cancelled_at_the_end(*arguments, **named):
        done.append(adapt_tiles(*arguments, **named))
        api.call("POST", "training/cancel")
        return done[0]

    done, adapt_tiles = [], adapt.adapt_tiles
    monkeypatch.setattr(adapt, "adapt_tiles", cancelled_at_the_end)
    api.paint(api.scan(slide)["id"], 8)
    api.call("POST", "training", 202)
    assert api.trained(state="failed")["error"]["code"] == "cancelled"
    wait_for(lambda: not done[0].version.folder.exists())


def test_an_export_is_whole_though_a_slide_is_deleted_meanwhile(api, slide, workspace, monkeypatch):
    def delete_at_the_first(db, label):
        if not deleting.ident:
            deleting.start()
            wait_for(lambda: not (workspace / "jobs" / id).exists())
        return png(db, label)

    api.paint(id := api.scan(slide)["id"])
    png, deleting = labels.png_of, threading.Thread(target=api.call, args=("DELETE", f"slides/{id}?labels=delete"))
    monkeypatch.setattr(labels, "png_of", delete_at_the_first)
    archive = zipfile.ZipFile(io.BytesIO(api.get("labels.zip")))
    deleting.join()
    named = [row["path"] for row in csv.DictReader(io.StringIO(archive.read("labels.csv").decode("utf-8-sig")))]
    assert archive.testzip() is None and archive.namelist()[1:] == named and len(named) == 24
    assert api.get("labels")["counts"] == {}
