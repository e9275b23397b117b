import hashlib
import io
import shutil
import zipfile
from collections import Counter

import numpy as np
import pytest
from click.testing import CliRunner
from fastapi.testclient import TestClient

from histovote.cli.main import main
from histovote.errors import InputError
from histovote.heads.adaptation.adapt import adapt_tiles
from histovote.service.app import create_app
from histovote.service.jobs.records import Label
from histovote.service.jobs.training import choose
from histovote.service.settings import Settings
from histovote.slides import scan_slides
from tests.heads import conftest as heads
from tests.service.jobs.client import Api
from tests.serving import WORKERS, encode, form, wait_for
from tests.slides.makers import contents, enlarge, mosaic, reduce
from tests.synthetic import make_tile, write_dataset

TRUTH = mosaic(6, 6)[1]
add_encoder = heads.add_encoder


def run(*arguments):
    result = CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def paint(api, id, **renamed):
    """Label the first 24 tiles, with some classes under new names. Returns what all 36 should then be."""
    wanted = {corner: renamed.get(name, name) for corner, name in TRUTH.items()}
    api.call("PATCH", f"slides/{id}/labels", json=dict(enumerate(list(wanted.values())[:24])))
    return wanted


def answering(api):
    model = api.call("POST", "predict", content=encode(make_tile()))["model"]
    return f"{model['name']}@{model['version']}"


def test_labels_are_saved_undone_and_checked(api, slide):
    id = api.scan(slide)["id"]
    path = f"slides/{id}/labels"
    api.call("PATCH", path, json={"0": " Tumor", "1": "Hair  Follicle"})
    undo = api.call("PATCH", path, json={"0": None, "1": "stroma", "2": "stroma"})
    assert api.get("labels")["counts"] == {"stroma": 2}
    api.call("PATCH", path, json=undo["previous"])
    for wrong, code in [({"36": "a"}, "unknown_tile"), ({"-1": "a"}, "unknown_tile"), ({"a": "a"}, "bad_labels")]:
        assert api.refusal("PATCH", path, 422, json={"5": "tumor"} | wrong) == code
    for name in ("", " ", "a" * 65, "a\0", "Rejected"):
        assert api.refusal("PATCH", path, 422, json={"5": name}) == "bad_label"
    assert api.get("labels")["slides"] == {id: {"0": "tumor", "1": "hair follicle"}}


def test_an_image_is_kept_only_while_it_has_a_label(api, workspace):
    image = encode(make_tile(), "JPEG", comment="A patient's name")
    first = api.call("POST", "labels/images?label=stroma", content=image)
    assert first == {"image": hashlib.sha256(image).hexdigest(), "label": "stroma", "previous": None}
    assert api.call("POST", "labels/images?label=tumor", files=form([image]))["previous"] == "stroma"
    assert api.get("labels")["images"] == {first["image"]: "tumor"}
    assert not any(b"patient" in data for data in contents(workspace).values() if data)
    assert api.get(f"labels/images/{first['image']}").startswith(b"\x89PNG")
    assert api.call("POST", "labels/images?label=a", 422, content=b"junk")
    api.call("DELETE", f"labels/images/{first['image']}", 204)
    assert not any(b"PNG" in data for data in contents(workspace).values() if data)
    assert api.refusal("DELETE", f"labels/images/{first['image']}", 404) == "label_not_found"


def test_image_labels_follow_a_corrected_scale_and_have_no_groups(api, monkeypatch):
    def spy(model, tiles, *arguments, groups, **named):
        seen.append((tiles, groups))
        return adapt_tiles(model, tiles, *arguments, groups=groups, **named)

    seen, tiles = [], [make_tile("lympho", seed=seed) for seed in range(4)]
    monkeypatch.setattr("histovote.heads.adaptation.adapt.adapt_tiles", spy)
    for number, tile in enumerate(tiles):
        api.call("POST", f"labels/images?label=a&mpp=0.5&name={number}.png", content=encode(enlarge(tile, 2)))
    listed = api.get("labels/images", limit=3)
    assert [each["name"] for each in listed["images"]] == ["3.png", "2.png", "1.png"] and listed["total"] == 4
    images = list(api.get("labels")["images"])
    assert api.refusal("PATCH", "labels/images", 404, json={"images": [*images, "x"], "mpp": 1}) == "label_not_found"
    api.call("PATCH", "labels/images", 204, json={"images": images, "mpp": 0.25, "label": "Follicle"})
    round = api.train()
    ((learnt, groups),) = seen
    assert np.abs(learnt - np.stack(tiles).astype(int)).mean() < 6 and not any(groups)
    assert any("0.25 mpp" in note for note in round["notes"]) and round["classes"][-1] == "follicle"
    assert b",follicle,,0.25,0.png" in api.get("labels.csv")
    api.call("PATCH", "labels/images", 204, json={"images": images, "mpp": None})
    assert b"0.25" not in api.get("labels.csv")


def test_train_reads_the_export(api, slide, registry, tmp_path):
    paint(api, api.scan(slide)["id"], lympho="+ve, é")
    api.call("POST", "labels/images?label=tumor&mpp=0.25", content=encode(make_tile(size=128, seed=9)))
    zipfile.ZipFile(io.BytesIO(api.get("labels.zip"))).extractall(out := tmp_path / "export")
    assert (out / "labels.csv").read_bytes() == api.get("labels.csv") and b"'+ve" in api.get("labels.csv")
    assert "with 25 tiles" in run(
        "train", out / "labels.csv", "--from", "toy", "--name", "a", "--registry", registry.root
    )
    assert registry.resolve("a").card().classes[-1] == "+ve, é"


@pytest.mark.parametrize("base", ["toy", "heads"])
def test_two_rounds_redraw_the_map_with_no_new_scan(
    api, slide, registry, workspace, tmp_path, pause, add_encoder, base
):
    if base == "heads":
        add_encoder("tiny", float32=0, int8=0)
        tiles = write_dataset(tmp_path / "tiles", per_class=20)
        run("train", tiles, "--name", base, "--encoder", "tiny", "--mpp", 0.5, "--registry", registry.root)
    pause.over.set()
    id = api.scan(slide, model=base)["id"]
    before, scanned, served = api.classes(id), pause.tiles, contents(registry.root)
    for number, renamed in enumerate([{"lympho": "follicle"}, {"lympho": "follicle", "stroma": "dermis"}], 1):
        wanted = paint(api, id, **renamed)
        round = api.train(slide=id)
        after = api.classes(id)
        assert (round["base"], round["model"]["version"]) == (f"{base}@1", number)
        assert np.mean([after[corner] == name for corner, name in wanted.items()]) > 0.9
        assert round["changed"] == {id: sum(after[corner] != name for corner, name in before.items())}
        new = round["held_back"]["follicle"]
        assert new["before"] == 0 and new["after"] > 0.7 * new["tiles"] > 0
        areas = {each["name"]: (each["area_before"], each["area_after"]) for each in round["effect"]["classes"]}
        assert areas["follicle"][0] == 0 < areas["follicle"][1] and round["effect"]["tiles"] == 36 - 24
        job, before = api.ended(id), after
        assert (job["revision"], job["summary"]["model"]) == (number + 1, round["model"])
    assert pause.tiles == scanned and contents(registry.root) == served and answering(api) == "toy@1"

    ref = f"{base}-corrected@2"
    (direct,) = scan_slides(slide, tmp_path / "out", model=ref, registry=workspace / "registry")
    classes = direct.summary.model_dump()["classes"]
    assert job["summary"]["classes"] == api.scan(slide, model=ref)["summary"]["classes"] == classes
    api.call("POST", f"slides/{id}/scan?model={base}", 202)
    assert "follicle" not in api.ended(id)["summary"]["classes"]


def test_training_redraws_half_a_scan_and_then_finishes_it(api, slide, pause):
    pause.after = 28
    id = api.send(slide)
    wait_for(lambda: api.get(f"slides/{id}")["progress"]["done"] >= 8)
    wanted = paint(api, id, lympho="follicle")
    api.call("POST", "training", 202, params={"slide": id})
    wait_for(lambda: api.get("training")["training"]["model"])
    pause.over.set()
    assert api.trained()["changed"][id] > 0
    assert api.ended(id)["progress"] == {"done": 36, "total": 36}
    assert np.mean([api.classes(id)[corner] == name for corner, name in wanted.items()]) > 0.9


def test_a_model_of_another_scale_learns_from_the_slide_at_that_scale(api, slide, publish, monkeypatch):
    def spy(model, tiles, *_, **__):
        seen.append(tiles)
        raise InputError("enough", "The tiles have been seen.")

    seen, id = [], api.scan(slide)["id"]
    publish("wide", mpp=1.0)
    monkeypatch.setattr("histovote.heads.adaptation.adapt.adapt_tiles", spy)
    api.call("PATCH", f"slides/{id}/labels", json={"7": "tumor"})
    api.call("POST", "training?model=wide", 202)
    x, y = list(TRUTH)[7]
    wanted = reduce(mosaic(6, 6)[0][y - 32 : y + 96, x - 32 : x + 96], 2)
    assert np.abs(wait_for(lambda: seen)[0][0] - wanted.astype(int)).mean() < 6


def test_promotion_lasts_until_it_is_taken_back(serve, registry, workspace, publish):
    server = serve(registry.root, "--workspace", workspace, "--workers", WORKERS, "--poll-interval", 0.05)
    api = Api(server.client)
    for seed in range(6):
        api.call("POST", "labels/images?label=follicle", content=encode(make_tile("lympho", seed=seed)))
    api.train()
    assert "toy-corrected" in [model["name"] for model in api.get("models")["models"]]
    result = api.call("POST", "models/toy-corrected@1/predict", content=encode(make_tile("lympho", seed=50)))
    assert result["results"][0]["label"] == "follicle" and answering(api) == "toy@1"
    assert api.refusal("PUT", "promotion?model=toy-corrected@2", 404) == "model_not_found"
    assert api.call("PUT", "promotion?model=toy-corrected@1") == api.get("promotion") == {"model": "toy-corrected@1"}
    assert answering(api) == api.get("models")["default"] == "toy-corrected@1"
    assert api.get("models/toy")["name"] == "toy"
    server.process.kill()
    server.process.wait()

    def restarted(ref="toy"):
        settings = Settings(ref=ref, registry=registry.root, workspace=workspace, poll_interval=0.02)
        return TestClient(create_app(settings), "http://localhost")

    publish("other")
    with restarted("other") as client:
        assert answering(Api(client)) == "other@1"
    with restarted() as client:
        assert answering(Api(client)) == "toy-corrected@1" and Api(client).get("labels")["counts"] == {"follicle": 6}
        assert Api(client).call("DELETE", "promotion") == {"model": None} and answering(Api(client)) == "toy@1"
        Api(client).call("PUT", "promotion?model=toy-corrected@1")
    shutil.rmtree(workspace / "registry")
    with restarted() as client:
        assert answering(Api(client)) == "toy@1"


def test_a_few_labels_are_not_lost_among_many():
    examples = [
        Label(id="", label=label, group=group)
        for label, group, n in [("a", "1", 900), ("a", "2", 3), ("b", "1", 5)]
        for _ in range(n)
    ]
    assert Counter((each.label, each.group) for each in choose(examples, 50)) == {
        ("a", "1"): 42,
        ("a", "2"): 3,
        ("b", "1"): 5,
    }
