"""A workspace that 553e7fc made opens whole. `frozen/make.py` says what it holds."""

import json
import shutil
import zlib
from pathlib import Path
from unittest.mock import Mock

import pytest
from PIL import Image

from histovote.service.jobs import migration


@pytest.fixture
def old(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "frozen" / "workspace-553e7fc.zip", tmp_path)
    return json.loads((tmp_path / "answered.json").read_text())


@pytest.fixture
def opened(session, old, tmp_path):
    return lambda: session(registry=tmp_path / "registry", slides=tmp_path / "slides")


@pytest.fixture
def ids(old):
    return {Path(job["name"]).stem: job["id"] for job in old["slides"]["slides"]}


def holds(found, wanted):
    """Answers may have gained fields."""
    if isinstance(wanted, dict):
        return all(key in found and holds(found[key], each) for key, each in wanted.items())
    if isinstance(wanted, list):
        return len(found) == len(wanted) and all(map(holds, found, wanted))
    return found == wanted


def exported(api):
    archive = api.export()
    tiles = [name for name in archive.namelist() if name.startswith("tiles/")]
    return {name: zlib.crc32(Image.open(archive.open(name)).tobytes()) for name in tiles}


def test_every_answer_file_and_label_is_as_it_was(opened, old, workspace, tmp_path):
    files = {
        (path.parts[-3], path.name.partition(".")[2]): path.read_bytes() for path in workspace.glob("jobs/*/*/[!.]*")
    }
    del old["slides"]["used_mb"]
    for _ in range(2):
        with opened() as api:
            assert api.get("models")["default"] == "toy-corrected@1"
            for path, answer in old.items():
                assert holds(api.get(path), answer), path
            for (id, file), data in files.items():
                assert api.client.get(f"/api/v1/slides/{id}/{file}").content == data
            assert exported(api) == json.loads((tmp_path / "tiles.json").read_text())
    assert len(files) == 16 and not [*workspace.rglob("*.rows"), *workspace.rglob("job.json")]


def test_work_goes_on_and_a_moved_slides_labels_wait_for_it(opened, ids, tmp_path):
    (moved := tmp_path / "slides" / "moves.svs").rename(away := tmp_path / "away.svs")
    with opened() as api:
        before = api.classes(ids["moves"])
        assert len(exported(api)) == 16 and b"moves" in api.export().read("left-out.txt")
        round = api.train(slide=ids["Case 7"])
        assert round["model"]["version"] == 2 and any("moves were left out" in note for note in round["notes"])
        assert round["changed"].keys() == {ids["Case 7"], ids["stays"]} and api.classes(ids["moves"]) == before
        assert len(api.classes(ids["Case 7"], model="toy-corrected@1")) == 12
        assert api.again(ids["no scale"], mpp=0.5)["state"] == "done"
        assert api.get(f"slides/{ids['stays']}/slide_files/8/0_0.jpeg")
        away.rename(moved)
        assert len(exported(api)) == 23


def test_a_scan_that_was_half_done_is_finished_with_its_labels(opened, old, ids, workspace):
    folder = workspace / "jobs" / (id := ids["Case 7"])
    shutil.rmtree(folder / "results-2")
    (folder / "job.json").write_text((folder / "job.json").read_text().replace('"done"', '"running"'))
    (folder / "answers-2.rows").write_bytes((folder / "answers-2.rows").read_bytes()[:-200])
    with opened() as api:
        assert api.ended(id)["state"] == "done" and api.get("labels") == old["labels"]
        assert api.get(f"slides/{id}/answers")["label"] == old[f"slides/{id}/answers"]["label"]


def test_what_can_not_be_read_stays_and_a_failed_migration_changes_nothing(opened, ids, workspace, monkeypatch):
    (workspace / "jobs" / ids["Case 7"] / "job.json").write_text("{")
    (workspace / "jobs" / ids["stays"] / "labels.json").write_text("{")
    with monkeypatch.context() as patch:
        patch.setattr(migration, "Promotion", Mock(side_effect=RuntimeError))
        with pytest.raises(RuntimeError), opened():
            pass
    with opened() as api:
        assert api.get("slides")["total"] == 4 and api.get("labels")["slides"].keys() == {ids["moves"]}
        assert len(list(workspace.glob("jobs/*/labels.json"))) == 2
        api.call("DELETE", f"slides/{ids['Case 7']}", 204)
        assert not list(workspace.glob(f"*/{ids['Case 7']}"))
