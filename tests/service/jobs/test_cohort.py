import csv
import io
import json

import openpyxl

from histovote.model.model import Model
from histovote.slides import scan_slides
from tests.slides.makers import feature, mosaic, ring, write_svs

RATIO = "tsr=stroma/(tumor+stroma)"


def collection(*features):
    return json.dumps({"type": "FeatureCollection", "features": features})


def rows(text):
    return [row | {"path": ""} for row in csv.DictReader(io.StringIO(text.decode("utf-8-sig")))]


def test_the_tables_are_those_of_the_command_with_no_new_scan(api, slide, registry, tmp_path, pause):
    pause.over.set()
    ids = [api.scan(path)["id"] for path in (slide, write_svs(slide.with_name("007.svs"), mosaic(6, 6, seed=1)[0]))]
    scanned = pause.tiles
    shapes = collection(feature(ring(128, 128, 192, 384), name="left"), feature(ring(384, 128, 128, 384), name="right"))
    (region := tmp_path / "region.geojson").write_text(shapes)
    (patients := tmp_path / "patients.csv").write_text("slide,patient,arm\nCase 7,P1,a\n007.svs,P1,a\nlost,P2,b\n")
    for id in ids:
        api.call("PUT", f"slides/{id}/annotations", 202, content=shapes)
        assert api.ended(id)["summary"]["tiles"] == 30
    api.call("PUT", "study/patients", files={"files": ("p.csv", patients.read_bytes())})
    api.call("PATCH", "study", json={"ratios": [RATIO], "min_ratio_area": 0})
    assert pause.tiles == scanned and api.get(f"slides/{ids[0]}/annotations") == shapes.encode()

    options = {"region": region, "patients": patients, "ratios": [RATIO], "min_ratio_area": 0}
    scan_slides(slide.parent, out := tmp_path / "out", model="toy", registry=registry.root, **options)
    for name in ("cohort.csv", "cohort.annotations.csv", "cohort.patients.csv"):
        assert rows(api.get(name)) == rows((out / name).read_bytes())
    one = api.get("cohort", slide=ids[0])
    assert [row["annotation"] for row in one["annotations"]["rows"]] == ["left", "right"]
    assert 0 < one["slides"]["rows"][0]["ratio_tsr"] < 1 and not one["warnings"]
    api.call("DELETE", f"slides/{ids[0]}/annotations", 202)
    assert api.ended(ids[0])["summary"]["tiles"] == 36


def test_zones_and_hotspots_are_measured_on_every_slide_with_no_new_scan(api, slide, registry, tmp_path, pause):
    pause.over.set()
    id, scanned = api.scan(slide)["id"], pause.tiles
    study = {
        "ratios": [f"{RATIO} in tumor bed", "t=tumor/(tumor+lympho)"],
        "zones": ["m=tumor:-20..20"],
        "hotspot": 100,
    }
    api.call("PATCH", "study", json=study)
    assert list(api.ended(id)["summary"]["zones"]) == ["m", "tumor bed"] and pause.tiles == scanned
    assert api.call("PATCH", "study", 422, json={"zones": ["tumor bed=stroma"]})["error"]["code"] == "bad_zone"

    scan_slides(slide, out := tmp_path / "out", model="toy", registry=registry.root, **study)
    for name in ("cohort.csv", "cohort.annotations.csv"):
        assert rows(api.get(name)) == rows((out / name).read_bytes())
    assert float(rows(api.get("cohort.csv"))[0]["ratio_t_hotspot"]) > 0.5
    assert api.get(f"slides/{id}/mask.tif") == (out / f"{slide.stem}.mask.tif").read_bytes()


def test_a_study_is_changed_in_parts_and_bad_input_changes_nothing(api, slide, workspace):
    id, book = api.scan(slide)["id"], openpyxl.Workbook()
    for row in (["Slide", "Patient"], ["Case 7", 7], ["other", "P2"]):
        book.active.append(row)
    book.save(file := io.BytesIO())
    api.call("PATCH", "study", json={"ratios": [RATIO]})
    assert api.call("PUT", "study/patients", content=file.getvalue())["patients"] == {"Case 7": "7", "other": "P2"}
    study = api.call("PATCH", "study", json={"patients": {"other": None, "new": "P3"}})
    assert study["patients"] == {"Case 7": "7", "new": "P3"} and study["ratios"][0]["name"] == "tsr"
    assert api.refusal("PATCH", "study", 422, json={"ratios": ["a/b"]}) == "bad_ratio"
    off_slide = collection(feature(ring(9000, 9000, 9, 9)))
    for path, body in [("study/patients", "a,b\n1,2"), *((f"slides/{id}/annotations", b) for b in ("{", off_slide))]:
        assert str(workspace) not in api.call("PUT", path, 422, content=body)["error"]["message"]
    assert api.get("study") == study and not api.get(f"slides/{id}")["annotated"]


def test_slides_of_one_name_and_failed_ones_have_rows(api, slide):
    ids = [api.scan(slide)["id"] for _ in range(2)]
    api.ended(api.call("POST", "slides", 202, files={"file": ("junk.svs", b"junk")})["id"])
    found = {row["slide"]: row["status"] for row in rows(api.get("cohort.csv"))}
    assert found == {f"Case 7-{id}": "ok" for id in ids} | {"junk": "error"}


def test_a_slide_of_other_tissue_says_so_in_its_status(api, slide, monkeypatch):
    judge = Model.judge_slide
    monkeypatch.setattr(Model, "judge_slide", lambda *given: judge(*given)._replace(reason="It is unlike the model's."))
    job = api.scan(slide)
    assert job["warnings"] == ["It is unlike the model's."] and job["revision"] == 2
