import shutil

import numpy as np
import pytest
import shapely
import tifffile

import histovote
from histovote.data.labelled import read_labelled
from histovote.errors import InputError
from histovote.slides.polygons import rasterise
from histovote.slides.training_tiles.cut import cut_tiles
from histovote.slides.training_tiles.outlined import OutlinedTiles
from tests.slides.makers import feature, ring, write_geojson, write_svs
from tests.synthetic import make_tile

TUMOR = shapely.Point(250, 260).buffer(170)
TRUTH = rasterise(TUMOR, (512, 512))


def slide_at(path, seed):
    return write_svs(path, np.where(TRUTH[..., None], make_tile("tumor", 512, seed), make_tile("stroma", 512, seed)))


@pytest.fixture
def tiles(tmp_path):
    drawn = feature(ring(0, 0, 512, 512), label="Stroma"), feature(list(TUMOR.exterior.coords), label="Tumor")
    file = write_geojson(tmp_path / "a.geojson", *drawn)
    cut_tiles(slide_at(tmp_path / "a.svs", 0), file, tmp_path / "set", tile_size=64, tile_mpp=0.5)
    return tmp_path / "set"


def test_outlines_are_believed_except_where_the_user_changed_a_tile(tiles):
    data = read_labelled(tiles)
    masks = OutlinedTiles.read(data, 64, 0.5).masks
    assert len(masks) == 64 and (masks == data.classes.index("tumor") + 1).mean() == pytest.approx(TRUTH.mean(), 0.01)
    assert 60 <= len(OutlinedTiles.read(data.subset(range(1, len(data))), 64, 0.5).masks) < 64
    assert OutlinedTiles.read(data, 64, 1.0) is None
    (file := tiles / ".outlines/a.npz").write_bytes(file.read_bytes()[:1000])
    with pytest.raises(InputError, match="cut its slide again"):
        OutlinedTiles.read(data, 64, 0.5)


def test_outlines_change_the_map_and_no_tiles_answer(tiles, tmp_path):
    slide, found = slide_at(tmp_path / "b.svs", 1), []
    for name in ("with", "without"):
        model = histovote.train(tiles, name, encoders="kather-mobilenetv2", registry=tmp_path / "registry")
        answers = histovote.scan(slide, model, out=tmp_path / name).tiles
        found.append((answers.prob_tumor, tifffile.imread(tmp_path / name / "b.mask.tif") == 2))
        shutil.rmtree(tiles / ".outlines", ignore_errors=True)
    (answers, mask), (plain_answers, plain_mask) = found
    np.testing.assert_allclose(answers, plain_answers, atol=1e-4)
    assert (mask != plain_mask).any() and (mask & TRUTH).sum() / (mask | TRUTH).sum() > 0.9
