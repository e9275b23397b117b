import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner
from scipy import ndimage

from histovote.cli.main import main
from histovote.errors import HistovoteError
from histovote.safe_paths import file_name
from histovote.slides import scan_slides
from histovote.slides.outputs import folder
from tests.slides.makers import contents, feature, labels_of, mosaic, read_csv, ring, write_geojson, write_svs
from tests.synthetic import write_version


@pytest.fixture
def slide(tmp_path):
    return write_svs(tmp_path / "in/a.svs", mosaic()[0])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(out, model):
    return lambda *slides, **settings: [each.status for each in scan_slides(slides, out, **{"model": model} | settings)]


def test_the_command_carries_on_past_bad_slides(slide, out, registry):
    (slide.parent / "broken.svs").write_bytes(slide.read_bytes()[:100])
    write_svs(slide.parent / "unscaled.svs", mosaic()[0], mpp=None)
    write_svs(slide.parent / "z.svs", mosaic()[0])
    options = ["--out", str(out), "--model", "toy", "--registry", str(registry.root)]
    result = CliRunner().invoke(main, ["slide", str(slide.parent), "missing.svs", *options])
    assert result.exit_code == 1
    assert "a: 12 tiles" in result.stdout
    assert "2 scanned, 0 skipped, 3 failed" in result.stdout
    rows = {row["slide"]: row for row in read_csv(out / "cohort.csv")}
    assert [name for name, row in rows.items() if row["status"] == "ok"] == ["a", "z"]
    for name, cause in {"broken": "corrupt", "unscaled": "--mpp", "missing": "No such file"}.items():
        assert cause in rows[name]["error"]
        assert rows[name]["error"] in result.stderr
    assert float(rows["a"]["area_mm2"]) == pytest.approx(12 * 0.032**2)
    assert len([file for file in out.iterdir() if not file.name.startswith(".lock")]) == 2 * 7 + 3 + 1

    again = CliRunner().invoke(main, ["slide", str(slide), *options])
    assert (again.exit_code, again.stdout.splitlines()[0]) == (0, "a: finished earlier")
    assert CliRunner().invoke(main, ["slide", str(slide), *options, "--mpp", "250"]).exit_code == 2


def test_a_rerun_skips_and_changes_nothing(slide, out, run):
    assert run(slide) == ["scanned"]
    before = contents(out)
    assert run(slide) == run(slide, fusion="product") == ["skipped"]
    assert run(slide, force=True) == ["scanned"]
    assert contents(out) == before


@pytest.mark.parametrize("settings", [{"fusion": "mean"}, {"cascade": True}, {"mpp": 0.25}, {"min_tissue": 0.75}])
def test_other_settings_scan_again(slide, run, settings):
    assert run(slide) + run(slide, **settings) + run(slide, **settings) == ["scanned", "scanned", "skipped"]


def test_another_model_region_or_slide_scans_again(tmp_path, slide, out, run, registry):
    named = {"model": "toy", "registry": registry.root}
    assert run(slide, **named) == ["scanned"]
    registry.publish(tmp_path / "draft", write_version(tmp_path / "draft"))
    assert run(slide, **named) == ["skipped"]
    registry.set_alias("toy", "default", 2)
    assert run(slide, **named) == ["scanned"]
    for width in (200, 400):
        write_geojson(tmp_path / "regions/a.geojson", feature(ring(0, 0, width, 400)))
        assert run(slide, region=tmp_path / "regions") == ["scanned"]
    pixels, truth = mosaic(seed=1)
    write_svs(slide, pixels)
    assert run(slide, region=tmp_path / "regions") == ["scanned"]
    assert labels_of(out, "a") == truth


@pytest.mark.parametrize("kind", [folder.CSV, folder.GEOJSON, folder.MAP, folder.SUMMARY])
@pytest.mark.parametrize("damage", [os.unlink, lambda file: os.truncate(file, 200)])
def test_a_damaged_result_is_made_again(slide, out, run, kind, damage):
    run(slide)
    before = contents(out)
    damage(out / f"a{kind}")
    assert run(slide) == ["scanned"]
    assert contents(out) == before


@pytest.mark.parametrize("moves", range(3))
def test_a_run_that_stops_while_replacing_files_leaves_no_summary(slide, out, run, monkeypatch, moves):
    run(slide)
    before, move, left = contents(out), folder.move_durably, iter(range(moves))

    def until_full(source, target):
        if next(left, None) is None:
            raise OSError(28, "No space left on device")
        move(source, target)

    with monkeypatch.context() as patch, pytest.raises(HistovoteError, match="No space left"):
        patch.setattr(folder, "move_durably", until_full)
        run(slide, fusion="mean")
    assert read_csv(out / "cohort.csv") == []
    assert run(slide) == ["scanned"]
    assert contents(out) == before


@pytest.mark.parametrize("other", ["elsewhere/a.svs", "in/a.tif", "elsewhere/A.svs"])
@pytest.mark.parametrize("together", [True, False])
def test_slides_of_one_name_keep_their_own_results(tmp_path, slide, out, run, other, together):
    twin = write_svs(tmp_path / other, mosaic(seed=1)[0])
    assert (run(slide, twin) if together else run(slide) + run(twin)) == ["scanned"] * 2
    assert run(twin) + run(twin, slide) == ["skipped"] * 3
    names = {row["path"]: row["slide"] for row in read_csv(out / "cohort.csv")}
    assert len({name.casefold() for name in names.values()}) == 2
    assert labels_of(out, names[str(slide)]) == mosaic()[1]
    assert labels_of(out, names[str(twin)]) == mosaic(seed=1)[1]


def test_a_name_that_a_concurrent_run_took_is_not_overwritten(tmp_path, slide, out, run, model):
    first, twin = (write_svs(tmp_path / name, mosaic(seed=1)[0]) for name in ("first.svs", "other/a.svs"))
    results = scan_slides([first, slide], out, model=model, report=lambda _: run(twin))
    assert labels_of(out, results[1].name) == mosaic()[1]
    assert labels_of(out, "a") == mosaic(seed=1)[1]


def test_a_moved_cohort_is_neither_scanned_nor_counted_twice(tmp_path, slide, out, run):
    run(slide)
    shutil.move(slide.parent, tmp_path / "moved")
    assert run(tmp_path / "moved") == ["skipped"]
    assert [row["path"] for row in read_csv(out / "cohort.csv")] == [str(tmp_path / "moved/a.svs")]


def test_a_folder_that_has_gone_is_answered_again_from_its_stored_scans(tmp_path, slide, out, run):
    run(slide.parent)
    shutil.rmtree(slide.parent)
    assert run(slide.parent, fusion="mean") == ["scanned"]
    assert [(row["slide"], row["fusion"]) for row in read_csv(out / "cohort.csv")] == [("a", "mean")]
    assert run(tmp_path / "i") == ["failed"]


def test_results_beside_the_slides_replace_no_input(slide, model):
    region = write_geojson(slide.with_suffix(".geojson"), feature(ring(0, 0, 400, 400)))
    before = region.read_bytes()
    for status in ("scanned", "skipped"):
        (result,) = scan_slides(slide.parent, slide.parent, model=model, region=slide.parent)
        assert result.status == status
    assert region.read_bytes() == before


@pytest.mark.parametrize("name", ["=1+1", "cohort", "a [1], b", "Größe 腫瘍", "x" * 240])
def test_any_slide_name_works(tmp_path, out, run, name):
    slide = write_svs(tmp_path / f"{name}.svs", mosaic()[0])
    assert run(slide) + run(slide) == ["scanned", "skipped"]
    (row,) = read_csv(out / "cohort.csv")
    assert not row["slide"].startswith("=")
    assert labels_of(out, row["slide"]) == mosaic()[1]


@pytest.mark.parametrize(
    ("text", "name"), [("../up", "%2E.%2Fup"), ("a: b", "a%3A b"), ("NUL", "_NUL"), ("", "_"), ("a\udcff", "a%5Cudcff")]
)
def test_file_names_are_safe(text, name):
    assert file_name(text) == name


@pytest.mark.parametrize("place", ["in/a.svs", "elsewhere/a.svs"])
def test_a_slide_of_the_same_name_size_and_time_is_scanned(tmp_path, out, run, place):
    def write(path, seed):
        os.utime(write_svs(path, mosaic(seed=seed)[0], compression=None), ns=(10**18, 10**18))
        return path

    run(first := write(tmp_path / "in/a.svs", 0))
    first.unlink()
    second = write(tmp_path / place, 1)
    assert run(second) == ["scanned"]
    (name,) = [row["slide"] for row in read_csv(out / "cohort.csv") if row["path"] == str(second)]
    assert labels_of(out, name) == mosaic(seed=1)[1]


def test_a_failed_rerun_stays_failed_until_the_slide_is_scanned(tmp_path, slide, out, run):
    def statuses():
        return [(row["slide"], row["status"], bool(row["tiles"])) for row in read_csv(out / "cohort.csv")]

    run(slide)
    assert run(slide, tmp_path / "typo.svs", mpp=10) == ["failed"] * 2
    run(write_svs(tmp_path / "b.svs", mosaic()[0]))
    assert statuses() == [("a", "error", False), ("b", "ok", True)]
    run(slide)
    assert statuses() == [("a", "ok", True), ("b", "ok", True)]


def test_four_runs_can_share_a_folder(slide, out, run):
    for name in "bc":
        write_svs(slide.with_stem(name), mosaic()[0])
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: run(slide.parent, force=True), range(4))) == [["scanned"] * 3] * 4
    assert run(slide.parent) == ["skipped"] * 3
    assert not list(out.glob(".*part*"))


def test_an_error_that_nobody_foresaw_fails_one_slide(slide, run, monkeypatch):
    errors, label = [MemoryError()], ndimage.label

    def fail_once(*arguments):
        if errors:
            raise errors.pop()
        return label(*arguments)

    monkeypatch.setattr(ndimage, "label", fail_once)
    assert run(slide, write_svs(slide.with_stem("b"), mosaic()[0])) == ["failed", "scanned"]


def test_a_path_that_cannot_be_followed_fails_alone(tmp_path, model):
    write_svs(tmp_path / "in" / "a.svs", mosaic()[0])
    (tmp_path / "in" / "loop.svs").symlink_to("loop.svs")
    places = [tmp_path / "in", tmp_path / f"{'long' * 80}.svs"]
    for status in ("scanned", "skipped"):
        results = scan_slides(places, tmp_path / "out", model=model)
        assert [result.status for result in results] == [status, "failed", "failed"]
