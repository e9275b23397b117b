"""From made slides and a workbook to a served answer with its map."""

import io
import shutil
import time

import h5py
import pandas as pd
import pytest
from PIL import Image

import histovote
from histovote.embedding.slides import Encoders
from tests.slide_models.made import WIDTH, make_bag, write_features, write_slide
from tests.slide_models.test_training import command


def send(client, path, model):
    sent = client.post("/api/v1/slides", params={"model": model}, files={"file": (path.name, path.read_bytes())})
    assert sent.status_code == 202, sent.text
    for _ in range(2400):
        if (slide := client.get(f"/api/v1/slides/{sent.json()['id']}").json())["state"] in ("done", "failed"):
            return slide
        time.sleep(0.05)
    pytest.fail("The job did not end.")


def test_from_slides_and_a_workbook_to_a_served_answer(cohort, tmp_path, serve, monkeypatch):
    names = [write_slide(tmp_path / f"slides/case{n}.svs", n % 2, n).name for n in range(10)]
    pd.DataFrame({"Slide": names, "Tumour": ["no", "yes"] * 5}).to_excel(book := tmp_path / "labels.xlsx", index=False)
    options = "--slides", tmp_path / "slides", "--target", "tumour", "--name", "tumour"
    assert "Published tumour@1" in command(tmp_path / "lab", "train", book, *options)
    with monkeypatch.context() as patch:
        patch.delattr(Encoders, "encode")  # Each slide is embedded once.
        again = histovote.evaluate(book, "tumour", slides=tmp_path / "slides", registry=tmp_path / "lab")
    assert again.metrics["auc"] == 1
    command(tmp_path / "lab", "models", "pack", "tumour", "--out", tmp_path / "tumour.zip")
    command(registry := tmp_path / "clinic", "models", "import", tmp_path / "tumour.zip")
    cohort.risk.publish("risk", registry)

    client = serve(registry, "--workspace", str(tmp_path / "work"), model="kather-crc").client
    slide = send(client, new := write_slide(tmp_path / "new.svs", True, 50), "tumour")
    answer, here = slide["summary"], histovote.scan(new, "tumour", registry=registry)
    assert (answer["label"], answer["top_tiles"][0]["box"]) == ("yes", [224, 0, 224, 224])
    assert answer["probabilities"] == pytest.approx(here.summary.probabilities, abs=1e-4)
    assert (len(answer["members"]), slide["progress"]) == (5, {"done": 4, "total": 4})
    below = f"/api/v1/slides/{slide['id']}"
    assert Image.open(io.BytesIO(client.get(f"{below}/map.png").content)).size == here.map().size
    assert client.get(f"{below}/tiles.geojson").json()["features"][1]["properties"]["name"] == "top 1"
    assert client.patch("/api/v1/study", json={"patients": {"new": "Ann"}}).status_code == 200
    assert client.get("/api/v1/cohort").json()["patients"]["rows"][0]["label"] == "yes"

    kinds = {each["name"]: each["kind"] for each in client.get("/api/v1/models").json()["models"]}
    assert kinds == {"kather-crc": "tiles", "risk": "slide", "tumour": "slide"}
    assert client.get("/api/v1/models/tumour").json()["classes"] == ["no", "yes"]
    assert "Kaplan-Meier" in client.get("/api/v1/models/risk/report").text
    for refused in (
        client.post("/api/v1/models/tumour/predict", files={"files": ("a.tif", new.read_bytes())}),
        client.patch(f"{below}/labels?revision=1", json={"0": "yes"}),
    ):
        assert (refused.status_code, refused.json()["error"]["code"]) == (422, "slide_model")

    risk = send(client, write_features(tmp_path / "bag.h5", make_bag(7000, 3)), "risk")["summary"]
    assert risk["risk"] == cohort.risk.model.predict(make_bag(7000, 3)).risk
    (tmp_path / "other").write_bytes(make_bag(1).tobytes())
    with h5py.File(tmp_path / "points-away.h5", "w") as file:
        file.create_dataset("features", (30, WIDTH), "f4", external=str(tmp_path / "other"))
    assert "another file" in send(client, tmp_path / "points-away.h5", "risk")["error"]["message"]


def test_a_model_that_takes_another_ones_name_and_number_gives_its_own_answers(cohort, tmp_path, serve):
    cohort.focal.publish("lab", registry := tmp_path / "models")
    client = serve(registry, "--workspace", str(tmp_path / "work"), model="kather-crc").client
    first = send(client, write_features(tmp_path / "a.h5", make_bag(7000, 3)), "lab")["summary"]
    assert first["label"] == cohort.focal.model.predict(make_bag(7000, 3)).label

    shutil.rmtree(registry / "lab")
    cohort.risk.publish("lab", registry)
    second = send(client, write_features(tmp_path / "b.h5", make_bag(7001, 3)), "lab")["summary"]
    assert second["risk"] == cohort.risk.model.predict(make_bag(7001, 3)).risk
