import h5py
import numpy as np
import pytest

import histovote
from histovote.embedding.feature_files import read_features
from histovote.embedding.slides import embed_slides
from tests.registry.networks import add_transformer
from tests.slides.makers import GLASS, feature, mosaic, ring, write_geojson, write_scn, write_svs

PIXELS = mosaic(2, 4)[0]
CORNERS = [[x, y] for y in (128, 192) for x in (128, 192, 256, 320)]


def read(path):
    with h5py.File(path) as file:
        return file["features"][:], file["coords"][:].tolist(), dict(file["features"].attrs), dict(file["coords"].attrs)


@pytest.mark.parametrize(("mpp", "size", "magnification"), [(0.5, 64, 20), (0.25, 32, 40)])
def test_a_slides_file_has_tridents_layout(embed, models, tmp_path, mpp, size, magnification):
    write_svs(tmp_path / "a.svs", PIXELS, mpp)
    result = embed(tmp_path / "a.svs", "--out", tmp_path / "out", "--tile-size", size)
    assert result.exit_code == 0 and "a.h5: 8 tiles" in result.stdout
    features, coords, about_features, about_coords = read(tmp_path / "out" / "a.h5")
    assert coords == CORNERS
    crops = [PIXELS[y : y + 64, x : x + 64] for x, y in coords]
    np.testing.assert_allclose(features, histovote.load_encoder("tiny", models.root).embed(crops), atol=1e-4)
    assert (about_features["name"], about_features["encoder"]) == ("a", "tiny")
    assert about_coords == {
        "name": "a",
        "patch_level": 0,
        "patch_size": 64,
        "patch_size_level0": 64,
        "level0_magnification": magnification,
        "target_magnification": magnification,
        "overlap": 0,
        "level0_width": 512,
        "level0_height": 384,
    }


@pytest.mark.parametrize("mpp", [0.5, 0.25, 0.44])
def test_trident_stamp_and_clam_each_find_our_tiles(embed, tmp_path, mpp):
    """What each one's loader reads, and the side in micrometres that it then takes a tile to have."""
    write_svs(tmp_path / "a.svs", PIXELS, mpp)
    for folder, options in (("px", []), ("um", ["--coords-um"])):
        assert embed(tmp_path / "a.svs", "--out", tmp_path / folder, "--tile-size", 32, *options).exit_code == 0
    with h5py.File(tmp_path / "px/a.h5") as file, h5py.File(tmp_path / "um/a.h5") as for_stamp:
        about = file["coords"].attrs
        trident = about["patch_size"] * about["level0_magnification"] / about["target_magnification"] * mpp
        clam = about["patch_size"] * 4 ** about["patch_level"] * mpp
        assert [trident, clam, file.attrs["tile_size_um"]] == pytest.approx([16] * 3, rel=0.02)
        assert (file["feats"][:] == file["features"][:]).all() and "encoder" not in file.attrs
        np.testing.assert_allclose(for_stamp["coords"], file["coords"][:] * mpp)
    ours = [read_features(tmp_path / folder / "a.h5") for folder in ("px", "um")]
    assert [(each.tile_um, each.in_um, each.encoder) for each in ours] == [(16, False, "tiny"), (16, True, "tiny")]


def test_rejected_tiles_are_left_out_unless_they_are_asked_for(embed, tmp_path):
    pixels = PIXELS.copy()
    pixels[128:192, 192:256] = np.random.default_rng(0).integers(0, 256, (64, 64, 3))
    pixels[192:256, 192:256] = PIXELS[192:256, 192:256, 1:2]
    words = write_svs(tmp_path / "a.svs", pixels), "--out", tmp_path / "out", "--tile-size", 64
    assert "6 tiles, and 2 left out" in embed(*words).stdout
    assert read(tmp_path / "out/a.h5")[1] == [corner for corner in CORNERS if corner[0] != 192]
    embed(*words, "--min-tissue", 0)
    assert len(read(tmp_path / "out/a.h5")[1]) == 6
    embed(*words, "--keep-rejected")
    assert read(tmp_path / "out/a.h5")[1] == CORNERS and not list((tmp_path / "out").glob(".*.scan"))


def test_a_faded_slide_is_embedded_with_its_contrast_restored(tmp_path):
    pixels = mosaic()[0]
    slides = {"clear": pixels, "faded": (GLASS - (GLASS - pixels.astype(int)) * 0.3).astype(np.uint8)}
    clear, faded = (
        histovote.embed(write_svs(tmp_path / f"{name}.svs", each), tile_size=64) for name, each in slides.items()
    )
    as_it_is = histovote.load_encoder().embed([slides["faded"][y : y + 64, x : x + 64] for x, y in clear.coords])
    assert np.abs(faded.features - clear.features).mean() < np.abs(as_it_is - clear.features).mean() / 2


def test_coords_count_from_level_0_and_a_region_limits_them(embed, tmp_path):
    write_scn(tmp_path / "a.scn", PIXELS, (512, 256))
    write_geojson(tmp_path / "a.geojson", feature(ring(120, 120, 140, 70)))
    result = embed(tmp_path / "a.scn", "--out", tmp_path / "out", "--tile-size", 64, "--region", tmp_path / "a.geojson")
    assert result.exit_code == 0, result.output
    assert read(tmp_path / "out" / "a.h5")[1] == [[640, 384], [704, 384]]


@pytest.fixture
def cohort(tmp_path):
    for name, pixels in (("x/a", PIXELS), ("y/a", PIXELS[::-1, ::-1]), ("glass", np.full_like(PIXELS, PIXELS[0, 0]))):
        write_svs(tmp_path / "slides" / f"{name}.svs", pixels)
    (tmp_path / "slides" / "broken.svs").write_bytes(b"text")
    return tmp_path / "slides"


def test_a_rerun_does_only_what_is_missing_or_changed(models, cohort, tmp_path):
    def run(**changes):
        settings = {"encoder": "tiny", "registry": models.root, "tile_size": 64} | changes
        return embed_slides(cohort, tmp_path / "out", **settings)

    first = run()
    assert [(each.status, each.tiles) for each in first] == [("failed", None), *(("embedded", n) for n in (0, 8, 8))]
    assert len({each.file for each in first}) == 4 and read(first[1].file)[0].shape == (0, 32)
    first[2].file.unlink()
    assert [each.status for each in run()[1:]] == ["skipped", "embedded", "skipped"]
    assert [each.tiles for each in run(tile_size=128)[2:]] == [2, 2]

    add_transformer(models, tmp_path, "other", pooling="mean")
    assert "another encoder, tiny" in run(encoder="other")[1].error.message
    first[1].file.write_bytes(b"another program's")
    assert run()[1].error.code == "file_exists" and first[1].file.read_bytes() == b"another program's"
    assert run(force=True)[1].status == "embedded"
    assert len(list((tmp_path / "out").glob("*.h5"))) == 3


def test_a_cluster_writes_the_same_files(models, cohort, tmp_path):
    distributed = pytest.importorskip("distributed")
    settings = {"encoder": "tiny", "registry": models.root, "tile_size": 64}
    here = embed_slides(cohort, tmp_path / "here", **settings)
    with distributed.LocalCluster(
        n_workers=1, host="127.0.0.1", dashboard_address=None, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}
    ) as cluster:
        there = embed_slides(cohort, tmp_path / "there", scheduler=cluster, **settings)
    assert [(each.status, each.file.name) for each in there] == [(each.status, each.file.name) for each in here]
    for ours, theirs in zip(here[1:], there[1:], strict=True):
        np.testing.assert_allclose(read(ours.file)[0], read(theirs.file)[0], atol=1e-5)
