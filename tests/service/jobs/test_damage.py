"""A job whose files are damaged says so, and is in no other job's way."""

import shutil

from tests.service.jobs.client import Api


def cut_in_half(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def test_a_damaged_table_of_the_slide_never_gives_results(api, slide, workspace):
    id = api.scan(slide)["id"]
    for name in ("corners.rows", "overview.rows", "masks.rows"):
        whole = (file := workspace / "jobs" / id / name).read_bytes()
        for damage in (cut_in_half, lambda file: file.write_bytes(b"5\n"), lambda file: file.unlink()):
            damage(file)
            api.call("POST", f"slides/{id}/scan", 202)
            error = api.ended(id)["error"]
            assert error["code"] == "damaged_job" and name in error["message"]
        file.write_bytes(whole)


def test_routes_name_what_a_job_has_lost(api, slide, workspace):
    id = api.scan(slide)["id"]
    api.call("PATCH", f"slides/{id}/labels", json={"0": "tumor"})
    shutil.rmtree((folder := workspace / "jobs" / id) / "results-1")
    for name in ("corners.rows", "overview.rows"):
        cut_in_half(folder / name)
    for path in ("tiles.csv", "answers", "slide_files/0/0_0.jpeg"):
        assert api.refusal("GET", f"slides/{id}/{path}", 409) == "damaged_job"
    assert api.refusal("GET", "labels.zip", 409) == "damaged_job"
    for header in (b"\x93junk", b"5\n", b"[]\n"):
        (folder / "answers-1.rows").write_bytes(header)
        assert api.get("slides")["slides"][0]["progress"]["done"] == api.get(f"slides/{id}/answers")["stop"] == 0


def test_damaged_labels_hide_no_others_and_are_never_left_out_unsaid(api, slide, workspace):
    damaged, whole = api.scan(slide)["id"], api.scan(slide)["id"]
    for id in (damaged, whole):
        api.call("PATCH", f"slides/{id}/labels", json={"0": "tumor"})
    cut_in_half(workspace / "jobs" / damaged / "labels.json")
    assert api.get("labels")["slides"] == {whole: {"0": "tumor"}}
    for method, path in [("GET", "labels.csv"), ("POST", "training"), ("PATCH", f"slides/{damaged}/labels")]:
        assert damaged in api.call(method, path, 409, json={"1": "tumor"})["error"]["message"]


def test_a_job_with_a_damaged_record_can_be_deleted(api, slide, workspace):
    id = api.scan(slide)["id"]
    cut_in_half(workspace / "jobs" / id / "job.json")
    assert api.get("slides")["slides"] == []
    api.call("DELETE", f"slides/{id}", 204)
    assert not list(workspace.glob("uploads/*"))
    assert api.refusal("DELETE", f"slides/{id}", 404) == "slide_not_found"


def test_an_export_names_the_slide_that_has_gone(start, workspace, slide):
    api = Api(start(workspace=workspace, slides=slide.parent))
    id = api.ended(api.call("POST", "slides", params={"path": slide.name})["id"])["id"]
    api.call("PATCH", f"slides/{id}/labels", json={"0": "tumor"})
    slide.unlink()
    assert slide.name in api.call("GET", "labels.zip", 409)["error"]["message"]
