"""A slide whose files are damaged says so, and is in no other slide's way."""

import shutil

import pytest

from histovote.errors import HistovoteError
from tests.slides.makers import mosaic


def cut_in_half(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


@pytest.mark.parametrize("damage", [cut_in_half, lambda file: file.write_bytes(b"5" * 999), lambda file: file.unlink()])
def test_a_damaged_stored_scan_hides_nothing_and_is_made_again(api, slide, workspace, damage):
    id = api.scan(slide)["id"]
    api.paint(id, 3)
    table = api.get(f"slides/{id}/tiles.csv")
    damage(*workspace.glob("jobs/*/scan-*"))
    assert api.get("slides")["slides"][0]["progress"]["done"] == 0
    assert api.get(f"slides/{id}/tiles.csv") == table and len(api.export().namelist()) == 4
    assert api.refusal("GET", f"slides/{id}/slide_files/0/0_0.jpeg", 409) == "not_open"
    assert api.again(id)["state"] == "done" and api.classes(id) == mosaic(6, 6)[1]


def test_lost_files_are_named_and_written_again(api, slide, workspace):
    id = api.scan(slide)["id"]
    shutil.rmtree(*workspace.glob("jobs/*/results-*"))
    assert api.refusal("GET", f"slides/{id}/tiles.csv", 409) == "damaged_job"
    assert "tiles.csv" in api.again(id)["files"]
    assert api.refusal("GET", f"slides/{id}/other.csv", 404) == "not_found"


def test_a_damaged_or_lost_database_costs_no_file(session, slide, workspace):
    with session() as api:
        api.scan(slide)
    files = {*workspace.glob("jobs/*/*"), *workspace.glob("uploads/*/slide.*")}
    (workspace / "workspace.sqlite").write_bytes(b"junk" * 999)
    with pytest.raises(HistovoteError, match=r"workspace\.sqlite is damaged"), session():
        pass
    (workspace / "workspace.sqlite").unlink()
    with session() as api:
        api.scan(slide)
    assert all(file.exists() for file in files)
