import io
import re
import signal
import socket
import sqlite3
from functools import partial
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import openslide
import pytest
import tifffile
from fastapi.testclient import TestClient
from openslide.deepzoom import DeepZoomGenerator
from PIL import Image

from histovote.errors import UsageError
from histovote.service.app import app_for, create_app
from histovote.service.errors import HttpError
from histovote.service.jobs.runner import Runner
from histovote.service.jobs.workspace import Workspace
from histovote.service.service import Service
from histovote.service.settings import MB, Settings
from histovote.slides import scan_slides
from tests.service.jobs.client import Api
from tests.serving import WORKERS, wait_for
from tests.slides.makers import mosaic, write_images, write_svs

TRUTH = mosaic(6, 6)[1]


def kept(workspace):
    return [path for folder in ("jobs", "uploads") for path in workspace.glob(f"{folder}/*")]


def test_without_a_workspace_the_routes_say_how_to_get_one(client):
    for method, path in [("POST", "slides"), ("GET", "slides/a/map.png"), ("GET", "cohort.csv"), ("POST", "training")]:
        error = Api(client).call(method, path, 409)["error"]
        assert error["code"] == "no_workspace" and "--workspace" in error["message"]


@pytest.mark.parametrize("options", [{}, {"cascade": True, "fusion": "mean"}])
def test_a_job_gives_the_files_of_the_command(api, slide, registry, tmp_path, options):
    job = api.scan(slide, **options)
    (result,) = scan_slides(slide, tmp_path / "out", model="toy", registry=registry.root, **options)
    for file in ("tiles.csv", "tiles.geojson", "map.png"):
        assert api.get(f"slides/{job['id']}/{file}") == (tmp_path / "out" / f"Case 7.{file}").read_bytes()
    assert job["summary"] == api.get(f"slides/{job['id']}/summary.json")
    assert job["summary"] | {"slide": 0} == result.summary.model_dump(mode="json") | {"slide": 0}
    assert job["summary"]["slide"]["path"] == job["name"] == "Case 7.svs"
    assert (job["progress"], job["size"], job["mpp"]) == ({"done": 36, "total": 36}, [640, 640], [0.5, 0.5])
    assert api.classes(job["id"]) == TRUTH
    assert api.get("slides")["slides"] == [job]


def test_answers_come_as_the_scan_goes_and_a_cancelled_one_resumes(api, slide, pause):
    id = api.send(slide)
    first = wait_for(lambda: (answers := api.get(f"slides/{id}/answers"))["stop"] >= 8 and answers)
    assert first["stop"] < first["total"] == 36
    assert api.refusal("GET", f"slides/{id}/tiles.csv", 409) == "not_done"
    cancelled = api.call("POST", f"slides/{id}/cancel")
    assert (cancelled["state"], cancelled["error"]["code"]) == ("failed", "cancelled")
    pause.over.set()
    api.call("POST", f"slides/{id}/scan", 202)
    assert api.ended(id)["revision"] == first["revision"]
    rest = api.get(f"slides/{id}/answers", start=first["stop"])
    assert list(zip(first["x"] + rest["x"], first["y"] + rest["y"], strict=True)) == list(TRUTH)
    assert api.classes(id) == TRUTH
    probability, least = first["probability"] + rest["probability"], api.get(f"slides/{id}/uncertain", limit=5)
    assert [probability[tile] for tile in least["tiles"]] == sorted(probability)[:5]


def test_deleting_a_running_job_leaves_nothing_of_its_own(api, slide, pause, workspace):
    id = api.send(slide)
    wait_for(lambda: api.get(f"slides/{id}")["progress"]["done"])
    (other := workspace / "jobs" / "someone else's").mkdir()
    api.call("DELETE", f"slides/{id}", 204)
    assert kept(workspace) == [other]
    pause.over.set()
    api.call("DELETE", f"slides/{api.scan(slide)['id']}", 204)
    assert kept(workspace) == [other]
    assert api.refusal("GET", f"slides/{id}", 404) == "slide_not_found"


def test_each_scene_gets_a_job_and_the_last_deletes_the_file(api, tmp_path, workspace):
    scenes = [mosaic(seed=seed) for seed in (1, 2)]
    job = api.scan(write_images(tmp_path / "two.ome.tif", *((pixels, 0.5, "scan") for pixels, _ in scenes)))
    first, second = job["scenes"]
    assert api.ended(second)["name"] == "two.ome.tif, scene 2"
    assert [api.classes(id) for id in (first, second)] == [truth for _, truth in scenes]
    api.call("DELETE", f"slides/{first}", 204)
    assert api.get(f"slides/{second}/slide_files/9/0_0.jpeg")
    api.call("DELETE", f"slides/{second}", 204)
    assert not kept(workspace)


def test_a_slide_with_no_scale_is_retried_without_an_upload(api, tmp_path):
    id = api.send(write_svs(tmp_path / "a.svs", mosaic(6, 6)[0], mpp=None))
    error = api.ended(id)["error"]
    assert error["code"] == "no_mpp" and error["option"] == "mpp" and "`mpp`" in error["message"]
    assert api.refusal("GET", f"slides/{id}/slide.dzi", 409) == "not_open"
    api.call("POST", f"slides/{id}/scan?mpp=0.5", 202)
    assert api.ended(id)["state"] == "done"
    api.call("PATCH", f"slides/{id}/labels", json={"0": "tumor"})
    assert api.refusal("POST", f"slides/{id}/scan?mpp=0.25", 409) == "has_labels"
    api.call("POST", f"slides/{id}/scan?fusion=mean", 202)
    assert api.ended(id)["summary"]["settings"]["fusion"] == "mean" and api.classes(id) == TRUTH


def test_glass_and_junk(api, tmp_path, workspace):
    job = api.scan(write_svs(tmp_path / "glass.svs", np.full((300, 300, 3), 243, np.uint8)))
    assert job["progress"] == {"done": 0, "total": 0}
    assert api.get(f"slides/{job['id']}/answers")["x"] == api.get(f"slides/{job['id']}/uncertain")["tiles"] == []
    junk = api.ended(api.call("POST", "slides", 202, files={"file": ("../../x.svs", b"junk")})["id"])
    assert (junk["name"], junk["error"]["code"]) == ("x.svs", "corrupt_slide")
    assert str(workspace) not in junk["error"]["message"]


def test_deep_zoom_tiles_are_those_of_openslide(api, tmp_path):
    path = write_svs(tmp_path / "a.svs", mosaic(3, 6)[0][:-3, :-5], levels=(4,))
    id, theirs = api.scan(path)["id"], DeepZoomGenerator(openslide.OpenSlide(path))
    ours = ElementTree.fromstring(api.get(f"slides/{id}/slide.dzi"))
    wanted = ElementTree.fromstring(theirs.get_dzi("jpeg"))
    assert [(each.tag, each.attrib) for each in ours.iter()] == [(each.tag, each.attrib) for each in wanted.iter()]
    for level, (columns, rows) in enumerate(theirs.level_tiles):
        for column, row in np.ndindex(columns, rows):
            tile = Image.open(io.BytesIO(api.get(f"slides/{id}/slide_files/{level}/{column}_{row}.jpeg")))
            assert tile.size == theirs.get_tile_dimensions(level, (column, row))
            if level >= 5:
                other = theirs.get_tile(level, (column, row)).resize(tile.size)
                assert np.abs(np.subtract(tile, other, dtype=int)).mean() < 12
    for place in ("11/0_0", "-1/0_0", "10/3_0", "10/0_-1", f"10/{10**30}_0"):
        assert api.refusal("GET", f"slides/{id}/slide_files/{place}.jpeg", 404) == "tile_not_found"


def test_limits_refuse_clearly_and_keep_nothing(start, workspace):
    api = Api(start(workspace=workspace, max_slide_mb=2, workspace_mb=3, max_body_mb=1))

    def unstated(size):
        head = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.svs"\r\n\r\n'
        content = iter([head, bytes(size), b"\r\n--b--\r\n"])
        return {"content": content, "headers": {"content-type": "multipart/form-data; boundary=b"}}

    for body in ({"files": {"file": bytes(3 * MB)}}, {"files": {"file": bytes(2 * MB + 1)}}, unstated(3 * MB)):
        assert api.refusal("POST", "slides", 413, **body) == "slide_too_large"
    assert api.refusal("POST", "slides", 422, files=[("file", b"a"), ("file", b"b")]) == "one_slide"
    assert api.refusal("POST", "slides", 422, files={"files": b"a"}) == "unknown_field"
    assert api.refusal("POST", "slides", 422, files={"file": b""}) == api.refusal("POST", "slides", 422) == "no_slide"
    assert api.refusal("POST", "slides?model=none", 404, files={"file": b"a"}) == "model_not_found"
    assert not kept(workspace)
    id = api.call("POST", "slides", 202, **unstated(2 * MB))["id"]
    assert (workspace / "uploads" / id / "slide.svs").stat().st_size == 2 * MB
    for body in ({"files": {"file": bytes(2 * MB)}}, unstated(2 * MB)):
        assert api.refusal("POST", "slides", 507, **body) == "workspace_full"
    api.call("DELETE", f"slides/{id}", 204)
    api.call("POST", "slides", 202, files={"file": bytes(2 * MB)})


def test_files_are_counted_seldom_far_from_the_limit_and_each_time_near_it(tmp_path, monkeypatch):
    workspace, counts, clock = Workspace.of(Settings(workspace=tmp_path, workspace_mb=10_000)), [], [0]

    def used_bytes(_):
        clock[0] += 1
        counts.append(used)
        return used

    monkeypatch.setattr(Workspace, "used_bytes", used_bytes)
    monkeypatch.setattr("histovote.service.jobs.workspace.time", SimpleNamespace(monotonic=lambda: clock[0]))
    used = 0
    for _ in range(50):
        workspace.check_room(MB)
    assert counts == [0]
    used, clock[0] = 9_998 * MB, 21
    workspace.check_room(MB)
    used += 2 * MB
    with pytest.raises(HttpError, match="workspace is full"):
        workspace.check_room(MB)


def test_a_slide_is_named_below_the_folder_and_never_outside(start, workspace, slide, tmp_path):
    root, outside = slide.parent, write_svs(tmp_path / "outside" / "secret.svs", mosaic()[0])
    (root / "link.svs").symlink_to(outside)
    (root / "linked").symlink_to(outside.parent)
    (root / "alias.svs").symlink_to(slide)
    api = Api(start(workspace=workspace, slides=root))
    assert api.get("slide-folder") == {"folders": [], "files": ["Case 7.svs", "alias.svs"]}
    for path in ("../outside/secret.svs", str(outside), "link.svs", "linked/secret.svs", "../none", "a\0"):
        assert api.refusal("POST", "slides", 422, params={"path": path}) == "outside_folder"
    assert api.refusal("GET", "slide-folder?path=linked", 422) == "outside_folder"
    assert api.refusal("POST", "slides", 404, params={"path": "a" * 300}) == "slide_not_found"
    named = {"path": "alias.svs"}
    for body in ({"params": named}, {"json": named}, {"data": named}, {"files": {"path": (None, "alias.svs")}}):
        id = api.call("POST", "slides", 202, **body)["id"]
        assert api.ended(id)["state"] == "done"
    write_svs(slide, mosaic(seed=5)[0])
    api.call("POST", f"slides/{id}/scan", 202)
    assert api.ended(id)["error"]["code"] == "slide_changed"
    assert api.again(id)["state"] == "done"  # That is the result which it had.
    (root / "alias.svs").unlink()
    (root / "alias.svs").symlink_to(outside)
    assert api.refusal("GET", f"slides/{id}/slide_files/9/0_0.jpeg", 422) == "outside_folder"
    api.call("DELETE", f"slides/{id}", 204)
    assert slide.exists()


def test_an_ome_tiff_does_not_read_the_file_that_it_names(api, tmp_path):
    for dtype in (np.uint8, np.uint16):
        pixels = mosaic()[0].astype(dtype) * (np.iinfo(dtype).max // 255)
        tifffile.imwrite(other := tmp_path / "other.ome.tif", pixels, metadata={"UUID": "urn:uuid:1"})
        xml = tifffile.tiffcomment(other).replace('UUID="urn:uuid:1"', 'UUID="urn:uuid:2"')
        xml = re.sub("<TiffData.*?/>", f'<TiffData><UUID FileName="{other}">urn:uuid:1</UUID></TiffData>', xml)
        tifffile.imwrite(tmp_path / "a.ome.tif", np.full_like(pixels, pixels.max()), description=xml, metadata=None)
        assert not api.ended(api.send(tmp_path / "a.ome.tif", mpp=0.5))["progress"]["done"]


def test_an_upload_can_not_name_another_file(api, workspace):
    index = b"[Virtual Microscope Specimen]\nNoLayers=1\nNoJpegColumns=1\nNoJpegRows=1\nImageFile=../../other.jpg\n"
    assert api.refusal("POST", "slides", 422, files={"file": ("a.png", index)}) == "outside_folder"
    assert api.refusal("POST", "slides?path=a.svs", 409) == "no_slide_folder"
    assert not kept(workspace)


WRITES = [
    ("POST", "slides"),
    ("DELETE", "slides/a"),
    ("POST", "slides/a/cancel"),
    ("POST", "slides/a/scan"),
    ("PATCH", "slides/a/labels"),
    ("POST", "labels/images"),
    ("POST", "training"),
    ("PUT", "promotion"),
]


def test_writing_needs_the_key_or_our_own_page(start, tmp_path):
    keyed, open_ = Api(start(workspace=tmp_path / "a", api_key="k")), Api(start(workspace=tmp_path / "b"))
    foreign = [
        {"origin": "http://site.example"},
        {"origin": "http://localhost:3000", "host": "localhost:8000"},
        {"origin": "http://localhost", "sec-fetch-site": "same-site"},
    ]
    for method, path in WRITES:
        assert keyed.refusal(method, path, 401) == "unauthorized"
        assert {open_.refusal(method, path, 403, headers=headers) for headers in foreign} == {"origin_not_allowed"}
    own = {"origin": "http://localhost:8000", "host": "localhost:8000", "sec-fetch-site": "same-origin"}
    assert open_.refusal("POST", "training", 422, headers=own) == "no_labels"
    assert "/api/v1/slides/{id}" in keyed.client.get("/openapi.json").json()["paths"]


def test_a_restart_goes_on_from_the_tiles_that_are_done(registry, workspace, slide, pause, monkeypatch):
    settings = Settings(ref="toy", registry=registry.root, device="cpu", workspace=workspace)
    monkeypatch.setattr("histovote.service.jobs.runner._STOP_SECONDS", 0)
    monkeypatch.setattr("histovote.service.jobs.runner._LOCK_SECONDS", 0)
    with TestClient(create_app(settings), "http://localhost") as client:
        id = Api(client).send(slide)
        wait_for(lambda: Api(client).get(f"slides/{id}")["progress"]["done"] >= 12)
        with pytest.raises(UsageError, match="Another service"):
            create_app(settings)
    pause.over.set()
    app, pause.tiles = create_app(settings), 0
    with TestClient(app, "http://localhost") as client:
        assert Api(client).ended(id)["state"] == "done" and Api(client).classes(id) == TRUTH
    assert pause.tiles < 36


def test_a_slide_that_keeps_killing_the_service_is_given_up(registry, workspace, slide):
    settings = Settings(ref="toy", registry=registry.root, device="cpu", workspace=workspace)
    runner, slides = Runner(settings, None), Workspace.of(settings)
    id = Api(TestClient(app_for(Service(settings)), "http://localhost")).send(slide)
    for _ in range(5):
        assert slides.find(id)[1].state == "queued"
        slides.db.save(slides.find(id)[1], state="running")
        runner._settle(killed=True)
    assert slides.find(id)[1].error.code == "killed"


def test_a_service_starts_on_a_full_disk_and_deleting_makes_room(session, workspace, slide, monkeypatch):
    class FullUntilDeleted(sqlite3.Connection):
        def execute(self, sql, *values):
            if not sql.startswith(("SELECT", "PRAGMA", "BEGIN")) and (workspace / "uploads" / second).exists():
                raise sqlite3.OperationalError("database or disk is full")
            return super().execute(sql, *values)

    with session() as api:
        first, second = (api.scan(slide)["id"] for _ in range(2))
    slides = Workspace.of(Settings(workspace=workspace))
    slides.db.save(slides.find(first)[1], state="running")
    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=FullUntilDeleted))
    with session() as api:
        assert api.refusal("PATCH", f"slides/{first}/labels", 507, json={"0": "tumor"}) == "write_failed"
        api.call("DELETE", f"slides/{second}", 204)
        assert api.ended(first)["state"] == "done"


def test_jobs_survive_a_kill_and_half_an_upload_does_not(serve, registry, workspace, tmp_path):
    pixels, truth = mosaic(24, 24)
    server = serve(registry.root, "--workspace", workspace)
    head = (
        b"POST /api/v1/slides HTTP/1.1\r\nHost: localhost\r\nContent-Type: multipart/form-data; boundary=b\r\n"
        b'Content-Length: 9000000\r\n\r\n--b\r\nContent-Disposition: form-data; name="file"\r\n\r\nabc'
    )
    with socket.create_connection(("127.0.0.1", server.port)) as leaving:
        leaving.sendall(head)
        wait_for(lambda: kept(workspace))
    wait_for(lambda: not kept(workspace))
    with socket.create_connection(("127.0.0.1", server.port)) as stalled:
        stalled.sendall(head)
        path = write_svs(tmp_path / "a.svs", pixels)
        ids = [Api(server.client).send(path) for _ in range(2)]
        assert Api(server.client).get("slides")["used_mb"] >= 9 and len(list(workspace.glob("uploads/*"))) == 3
        server.process.kill()
        server.process.wait()
    server = serve(registry.root, "--workspace", workspace, "--workers", WORKERS)
    for id in ids:
        assert Api(server.client).ended(id)["state"] == "done" and Api(server.client).classes(id).keys() == truth.keys()
    assert {path.name for path in kept(workspace)} == set(ids)
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(30) == 0


def test_a_dask_worker_does_the_scan(start, workspace, slide):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "processes": False, "protocol": "tcp"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        api = Api(start(workspace=workspace, scheduler=cluster.scheduler_address))
        assert api.classes(api.scan(slide)["id"]) == TRUTH
        assert cluster.workers[0].state.executed_count == 1
        junk = api.call("POST", "slides", 202, files={"file": ("a.svs", b"junk")})
        assert api.ended(junk["id"])["error"]["code"] == "corrupt_slide"
