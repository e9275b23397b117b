import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import histovote
from histovote.errors import InputError
from histovote.heads.adaptation.adapt import adapt_tiles
from histovote.model.model import Model
from histovote.progress import Progress
from histovote.runtime import streams
from histovote.slides.annotations import read_areas
from histovote.slides.outputs.results import Results
from histovote.slides.readers.find import Scene
from histovote.slides.readers.slide import Slide
from histovote.slides.scan import ScanTask, scan_settings, scan_slide
from histovote.slides.stored_scan import StoredScan, answers_key
from tests.slides.makers import contents, feature, labels_of, mosaic, ring, write_geojson, write_svs
from tests.synthetic import make_tiles, write_dataset

PIXELS, TRUTH = mosaic()


@pytest.fixture
def slide(tmp_path):
    return write_svs(tmp_path / "a.svs", PIXELS)


@pytest.fixture
def task(slide, model):
    return ScanTask.of(Scene(slide), scan_settings(model.card), slide.with_suffix(".scan"))


@pytest.fixture
def tiles_read(monkeypatch):
    """Every corner that is read, in batches of four tiles."""
    read, corners = Slide.tiles, []
    monkeypatch.setattr(streams, "SUBMISSION_TILES", 4)
    monkeypatch.setattr(Slide, "tiles", lambda self, some, *more: corners.extend(some) or read(self, some, *more))
    return corners


def probabilities(result):
    return result.tiles.filter(like="prob_").to_numpy()


def test_a_scan_is_read_while_it_runs_and_goes_on_where_it_was_stopped(task, model, tiles_read):
    key, seen = answers_key(model.identity, task.settings), []

    def watch(status):
        with StoredScan(task.store) as reader:
            seen.append((status.done, reader.answered(key)))
        if status.done >= 8:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        scan_slide(task, model, Progress(callback=watch))
    assert seen[-2:] == [(4, 4), (8, 8)]
    tiles_read.clear()
    with scan_slide(task, model) as stored:
        assert [model.classes[label] for label in stored.answers(key).labels] == list(TRUTH.values())
        assert stored.rows(*model.needs, *model.map_needs) == 12
    assert sorted(map(tuple, tiles_read)) == sorted(list(TRUTH)[8:])


def test_a_kill_in_the_middle_of_a_write_loses_only_that_batch(tmp_path, slide, registry, tiles_read):
    code = f"""
import os, histovote
from histovote.runtime import streams
from histovote.slides.stored_scan import StoredScan
streams.SUBMISSION_TILES, append = 4, StoredScan.append
def die(self, start, columns):
    with self._transaction(write=True) as database:
        database.execute("PRAGMA cache_size = 1")
        append(self, start, columns)
        if start == 8:
            os._exit(9)
StoredScan.append = die
histovote.scan({str(slide)!r}, "toy", registry={str(registry.root)!r}, out={str(tmp_path / "out")!r})"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 9
    histovote.scan(slide, "toy", registry=registry.root, out=tmp_path / "out")
    assert len(tiles_read) == 4
    histovote.scan(slide, "toy", registry=registry.root, out=tmp_path / "clean")
    assert contents(tmp_path / "out") == contents(tmp_path / "clean")


@pytest.mark.parametrize("keep_features", [True, False])
def test_another_fusion_rule_needs_neither_slide_nor_networks(tmp_path, slide, model, monkeypatch, keep_features):
    histovote.scan(slide, model, out=tmp_path / "fresh", fusion="majority")
    first = histovote.scan(slide, model, out=tmp_path / "out", keep_features=keep_features)
    assert bool(first.stored.rows(*model.feature_keys)) == keep_features and first.stored.rows(*model.map_needs) == 12
    slide.unlink()
    monkeypatch.delattr(Model, "engine")
    histovote.scan(slide, model, out=tmp_path / "out", fusion="majority")
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_a_corrected_model_reads_no_pixels_and_keeps_the_first_ones_answers(tmp_path, slide, registry, tiles_read):
    tiles, labels = make_tiles(6, ["tumor", "stroma"])
    with registry.load("toy") as model:
        adapt_tiles(model, tiles, np.array(["new", "stroma"])[labels].tolist(), registry, "corrected")
    fresh = histovote.scan(slide, "corrected", registry=registry.root)
    first = histovote.scan(slide, "toy", registry=registry.root, out=tmp_path)
    tiles_read.clear()
    again = histovote.scan(slide, "corrected", registry=registry.root, out=tmp_path)
    assert not tiles_read and "new" in set(again.tiles.label)
    np.testing.assert_allclose(probabilities(again), probabilities(fresh), atol=2e-3)
    assert list(first.tiles.label) == list(TRUTH.values())


def test_another_head_reads_pixels_for_its_fine_map_and_does_without_if_the_slide_has_gone(tmp_path, slide, tiles_read):
    one, other = (
        histovote.train(write_dataset(tmp_path / name, 4, ["stroma", name]), mpp=0.5, encoders=["kather-mobilenetv2"])
        for name in ("tumor", "lympho")
    )
    fresh = histovote.scan(slide, other)
    for out in ("a", "b"):
        histovote.scan(slide, one, out=tmp_path / out)
    assert histovote.scan(slide, other, out=tmp_path / "a").summary.classes == fresh.summary.classes
    slide.unlink()
    again = histovote.scan(slide, other, out=tmp_path / "b")
    assert (again.summary.model, again.summary.map, fresh.summary.map) == (fresh.summary.model, "tiles", "fine")
    np.testing.assert_allclose(probabilities(again), probabilities(fresh), atol=2e-3)


def test_annotations_can_be_applied_to_a_whole_scan_afterwards(tmp_path, slide, task, model):
    region = write_geojson(tmp_path / "r.geojson", feature(ring(128, 128, 128, 192), name="Core"))
    expected = histovote.scan(slide, model, region=region).summary
    with scan_slide(task, model) as stored:
        assert Results(stored, model.identity, expected.settings, read_areas(region, (0, 0))).summary == expected


@pytest.mark.parametrize("damage", ["cut", "text", "bit"])
def test_a_damaged_scan_is_made_again(tmp_path, slide, model, damage):
    first = histovote.scan(slide, model, out=tmp_path)
    data, scores = (tmp_path / "a.scan").read_bytes(), first.stored.read([f"{model.digest}/all/scores/members"])
    first.stored.close()
    part = next(iter(scores.values())).tobytes()[:16]
    assert part in data
    flipped = data.replace(part, bytes([part[0] ^ 1]) + part[1:])
    (tmp_path / "a.scan").write_bytes({"cut": data[:20_000], "text": b"text" * 999, "bit": flipped}[damage])
    again = histovote.scan(slide, model, out=tmp_path, fusion="mean")
    assert labels_of(tmp_path, "a") == TRUTH
    assert (probabilities(again) == probabilities(histovote.scan(slide, model, fusion="mean"))).all()


def test_a_writer_stops_once_another_has_started_the_scan_again(slide, task, model):
    with scan_slide(task, model) as stale:
        assert stale.layout.tiles == 12
        scan_slide(ScanTask.of(Scene(slide), scan_settings(model.card, mpp=0.25), task.store), model)
        with pytest.raises(InputError, match="again"):
            stale.append(0, {"late": np.zeros(12)})


@pytest.fixture(scope="module")
def in_memory(tmp_path_factory, model):
    return histovote.scan(write_svs(tmp_path_factory.mktemp("slide") / "a.svs", PIXELS), model).stored


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(1, 9))), st.integers(0, 20), st.integers(0, 20))
def test_any_order_of_writes_gives_a_column_with_no_gap_and_no_row_twice(in_memory, writes, start, count):
    column, held = np.arange(90, dtype=np.float16).reshape(30, 3), 1
    in_memory.forget("test")
    for first, rows in [(0, 1), *writes]:
        in_memory.append(first, {"test": column[first : first + rows]})
        held = max(held, first + rows) if first <= held else held
    assert in_memory.rows("test") == held
    start = min(start, held)
    assert np.array_equal(in_memory.read(["test"], start, start + count)["test"], column[:held][start : start + count])
