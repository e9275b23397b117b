import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image

import histovote
from histovote.cli.main import main
from histovote.errors import InputError, UsageError
from tests.slides.makers import mosaic, read_csv, write_scn, write_svs
from tests.synthetic import make_tiles, write_dataset

PIXELS, TRUTH = mosaic()
NOISY = PIXELS.copy()
NOISY[192:256, 192:256] = np.random.default_rng(0).integers(0, 256, (64, 64, 3))


def test_a_scan_gives_the_csvs_table_and_a_row_of_features_for_each_tile(tmp_path, model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    slide = write_scn(tmp_path / "a&b.scn", NOISY, (300, 200))
    scan = histovote.scan(slide, model=model)
    assert list(tmp_path.iterdir()) == [slide]
    for status in ("scanned", "skipped"):
        written = histovote.scan(slide, model, out="out")
        assert (written.status, written.summary.classes) == (status, scan.summary.classes)
        pd.testing.assert_frame_equal(written.tiles, scan.tiles)
    table = pd.read_csv("out/a&b.tiles.csv")
    pd.testing.assert_frame_equal(
        scan.tiles.fillna({"label": ""}), table.fillna({"label": ""}), check_dtype=False, atol=1e-6
    )
    encoded = model.encode(np.stack([NOISY[y : y + 64, x : x + 64] for x, y in TRUTH]))
    np.testing.assert_allclose(scan.features, np.hstack([encoded[key] for key in model.feature_keys]), 1e-3, 1e-6)
    assert "a&amp;b: 12 tiles" in scan._repr_html_() and "<img" in scan._repr_html_()


def test_a_scan_converts_to_anndata(tmp_path, model):
    anndata = pytest.importorskip("anndata")
    scan = histovote.scan(NOISY, model, mpp=0.5)
    scan.to_anndata().write_h5ad(tmp_path / "a.h5ad")
    data = anndata.read_h5ad(tmp_path / "a.h5ad")
    assert data.obsm["spatial"].tolist() == [[x + 32, y + 32] for x, y in TRUTH] and (scan.features == data.X).all()
    assert list(data.obs.verdict) == list(scan.tiles.verdict)


def test_one_bad_slide_raises_and_so_do_features_that_were_not_kept(tmp_path, model):
    with pytest.raises(InputError, match="No such file"):
        histovote.scan(tmp_path / "a.svs", model)
    with pytest.raises(InputError, match="kept no features"):
        _ = histovote.scan(PIXELS, model, mpp=0.5, keep_features=False).features


def test_a_cohort_takes_and_gives_data_frames(tmp_path, model):
    paths = [write_svs(tmp_path / f"in/{name}.svs", PIXELS) for name in "ab"] + [tmp_path / "in/c.svs"]
    table = pd.DataFrame({"slide": paths, "patient": ["001", "001", "01"], "arm": ["x", "x", "y"]})
    cohort = histovote.scan(table, model, patients=table, ratios="r=tumor/(tumor+stroma+lympho)")
    assert list(cohort.to_frame().status) == ["ok", "ok", "error"] and "<table" in cohort._repr_html_()
    patients = cohort.to_frame("patient")
    assert patients[["patient", "arm", "slides"]].to_numpy().tolist() == [["001", "x", 2], ["01", "y", 0]]
    assert patients.ratio_r[0] == pytest.approx(list(TRUTH.values()).count("tumor") / 12, 0.01)
    histovote.scan(table.slide.to_numpy(), model, out=tmp_path, patients=table, ratios="r=tumor/(tumor+stroma+lympho)")
    assert list(read_csv(tmp_path / "cohort.patients.csv")[0]) == list(patients.columns)


def test_a_cohorts_rows_keep_their_order_and_a_patients_columns_their_kind(tmp_path, model):
    paths = [write_svs(tmp_path / f"{name}.svs", PIXELS) for name in "ba"]
    others = {"age": [61, None], "msi": [False, True], "code": ["007", "12"], "tiles": [0.5, -2.0], "none": ["", ""]}
    cohort = histovote.scan(paths, model, patients=pd.DataFrame({"slide": paths, "patient": [1, 2]} | others))
    assert list(cohort.to_frame().slide) == [each.name for each in cohort] == ["b", "a"]
    patients = cohort.to_frame("patient")
    assert (list(patients.patient), list(patients.code)) == (["1", "2"], ["007", "12"])
    assert (patients.age.sum(), list(patients.msi), list(patients.table_tiles)) == (61, [False, True], [0.5, -2])
    with pytest.raises(UsageError, match="Choose 'slide'"):
        cohort.to_frame("patients")


def test_a_result_whose_tiles_were_replaced_says_so(tmp_path, model):
    slide = write_svs(tmp_path / "a.svs", PIXELS)
    first, second = (histovote.scan(slide, model, mpp=mpp, out=tmp_path / "out") for mpp in (0.5, 0.7))
    assert len(second.tiles) == second.summary.tiles != first.summary.tiles
    with pytest.raises(InputError, match="later scan"):
        _ = first.tiles


def test_a_data_frames_scale_is_used_if_it_has_one(tmp_path, model):
    frame = pd.DataFrame({"path": [write_svs(tmp_path / f"{name}.svs", PIXELS) for name in "ab"], "mpp": 0.7})
    assert list(histovote.scan(frame, model).to_frame().mpp) == [0.7, 0.7]
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    frame["path"] = tmp_path / "a.png"
    assert model.predict(frame)[0].scale == model.predict(frame.path, mpp=0.7)[0].scale
    assert model.predict(frame)[0].scale != model.predict(frame, mpp=0.5)[0].scale
    with pytest.raises(UsageError, match="several values"):
        model.predict(frame.assign(mpp=[0.5, 0.7]))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"ratio": "a"}, "Did you mean ratios="), ({"nothing": 1}, "no option nothing="), ({"mpp": "20x"}, "not '20x'")],
)
def test_a_wrong_keyword_or_scale_is_named(tmp_path, model, options, message):
    with pytest.raises(UsageError, match=message):
        histovote.scan(write_svs(tmp_path / "a.svs", PIXELS), model, **options)


def test_a_slide_that_is_unlike_h_and_e_says_so_everywhere(tmp_path, registry):
    other = PIXELS.copy()
    other[128:256] = other[128:256, :, [1, 0, 2]]
    slides = [str(write_svs(tmp_path / f"{name}.svs", pixels)) for name, pixels in (("a", other), ("b", PIXELS))]
    (tmp_path / "p.csv").write_text("slide,patient\na,P\nb,P")
    words = ["slide", *slides, "--out", str(tmp_path), "--model", "toy", "--registry", str(registry.root)]
    for _ in range(2):
        first, second, *_ = (
            CliRunner().invoke(main, [*words, "--patients", str(tmp_path / "p.csv")]).stdout.splitlines()
        )
        assert "unlike H&E" in first and "unlike" not in second
    assert "unlike H&E" in (tmp_path / "a.summary.json").read_text()
    assert [bool(row["warning"]) for row in read_csv(tmp_path / "cohort.csv")] == [True, False]
    assert read_csv(tmp_path / "cohort.patients.csv")[0]["warning"].startswith("a: The slide is unlike H&E")
    assert "confident" not in {row["verdict"] for row in read_csv(tmp_path / "a.tiles.csv")}
    heads = [np.asarray(Image.open(tmp_path / f"{name}.map.png"))[80:110] for name in "ab"]
    assert [bool((head == (176, 32, 32)).all(-1).any()) for head in heads] == [True, False]


def test_tiles_are_embedded_from_a_folder_a_frame_or_an_array(tmp_path):
    found = histovote.embed(write_dataset(tmp_path / "tiles", 1))
    expected = histovote.load_encoder().embed(found.paths)
    assert len(found) == 4 and list(found.to_frame().index) == found.paths
    images = np.stack([Image.open(path) for path in found.paths])
    frame = pd.DataFrame({"path": found.paths})
    for each in (found, histovote.embed(images), histovote.embed(frame, out=tmp_path / "a.h5")):
        np.testing.assert_allclose(each, expected, atol=1e-5)
    with pytest.raises(InputError, match="image 1"):
        histovote.embed([make_tiles(1)[0][0], b"text"])


def test_a_slide_is_embedded_without_a_file(tmp_path):
    slide = write_svs(tmp_path / "a.svs", NOISY)
    held = histovote.embed(slide, tile_size=64)
    assert list(tmp_path.iterdir()) == [slide] and histovote.embed(slide).scene.path == slide
    written = histovote.embed(slide, out=tmp_path / "out", tile_size=64)
    assert held.coords.tolist() == written.coords.tolist() and (held.features == written.features).all()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_full_disk_gives_a_message_and_no_crash(tmp_path):
    code = (
        "import resource, sys; from histovote.cli.main import main\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)); main(sys.argv[1:])"
    )
    (out := tmp_path / "out/a.h5").parent.mkdir()
    words = [sys.executable, "-Bc", code, "embed", write_dataset(tmp_path / "tiles", 2), "--out", out]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and "Can't write to" in done.stderr
    assert not list(out.parent.iterdir())
