import h5py
import numpy as np
import pytest

import histovote
from histovote.embedding.slides import embed_slides
from tests.registry.networks import add_transformer
from tests.slides.makers import feature, mosaic, ring, write_geojson, write_scn, write_svs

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
