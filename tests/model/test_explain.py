import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import histovote
from histovote.errors import InputError, UsageError
from histovote.imaging.decode import Picture, read_image
from histovote.imaging.resample import resize
from histovote.imaging.stain import fit_target, normalise
from histovote.imaging.windows import cut_windows
from histovote.model import explain as evidence
from histovote.model.explain import stitch
from histovote.model.model import Model
from tests.model.mapless import write_version_without_a_map
from tests.synthetic import MEMBERS, MPP, TILE_SIZE, make_mosaic, make_tile, write_version


def split(first, second, size=(TILE_SIZE, TILE_SIZE), at=0.5):
    """`first` on the left and `second` on the right."""
    left = np.arange(size[1])[:, None] < at * size[1]
    return np.where(left, make_tile(first, size), make_tile(second, size))


def border(model, image, **options):
    """Where the evidence passes from tumor to stroma, as a share of the width."""
    tumor, stroma = (model.explain(image, label=label, **options).fused for label in ("tumor", "stroma"))
    lead = (tumor - stroma).mean(0)
    return (np.cumsum(lead - (lead[:3].mean() + lead[-3:].mean()) / 2).argmax() + 1) / len(lead)


@pytest.mark.parametrize("axis", [0, 1], ids=["one above the other", "side by side"])
@pytest.mark.parametrize("pair", [("tumor", "stroma"), ("stroma", "tumor"), ("lympho", "stroma")])
def test_each_half_of_a_tile_holds_its_own_tissues_evidence(model, pair, axis):
    tile = np.concatenate([np.split(make_tile(name), 2, axis)[0] for name in pair], axis)
    for side, label in enumerate(pair):
        found = model.explain(tile, label=label)
        for values in (found.fused, *found.members.values()):
            halves = [half.mean() for half in np.split(values, 2, axis)]
            assert halves[side] > 1.5 * halves[1 - side]


def test_a_members_map_is_its_graphs_after_relu_and_no_class_is_stretched_past_the_likeliest(model):
    tile = split("stroma", "tumor", at=0.8)
    maps = [out["class_maps"][0].clip(0) for out in model.engine.run(tile[None], outputs=["class_maps"])]
    for number, label in enumerate(model.classes):
        found = model.explain(tile, label=label)
        expected = [each[..., number] / each[..., [number, model.classes.index("stroma")]].max() for each in maps]
        np.testing.assert_allclose([found.members[name] for name in MEMBERS], expected, atol=1e-5)
        np.testing.assert_allclose(found.fused, np.mean(expected, axis=0), atol=1e-5)


@pytest.mark.parametrize(
    ("rows", "label"), [([["lympho"]], "lympho"), ([["tumor", "stroma", "stroma"]], "stroma")], ids=["tile", "mixed"]
)
def test_the_default_class_is_the_likeliest_and_the_result_is_predicts(model, rows, label):
    image = make_mosaic(rows)
    found = model.explain(image, fusion="mean")
    assert (found.label, found.fusion, found.model) == (label, "mean", model.identity)
    assert found.result == model.predict(image, fusion="mean")[0]


def test_each_window_goes_through_the_members_once(model, monkeypatch):
    run, sizes = model.engine.run, []
    monkeypatch.setattr(model.engine, "run", lambda tiles, *rest: sizes.append(len(tiles)) or run(tiles, *rest))
    model.explain(make_tile("tumor", (128, 192)))
    assert sum(sizes) == 6


@pytest.mark.parametrize("at", [0.3, 0.62])
@pytest.mark.parametrize(
    ("size", "zoom"),
    [((64, 64), 1), ((64, 68), 1), ((40, 50), 1), ((100, 230), 1), ((300, 130), 1), ((90, 150), 2), ((128, 256), 0.75)],
)
def test_maps_line_up_with_the_pixels(model, size, zoom, at):
    image = resize(split("tumor", "stroma", size, at), round(size[0] * zoom), round(size[1] * zoom))
    assert border(model, image, mpp=MPP / zoom) * size[1] == pytest.approx(at * size[1], abs=6)


def test_a_model_without_a_scale_maps_the_whole_image(tmp_path):
    with Model(tmp_path, write_version(tmp_path, mpp=None, trust=False)) as model:
        image = resize(split("tumor", "stroma", at=0.3), 90, 300)
        assert border(model, image) == pytest.approx(0.3, abs=0.08)
        assert model.explain(image).overlay().size == (300, 90)


@given(st.integers(32, 400), st.integers(32, 400), st.integers(1, 20), st.integers(1, 20))
def test_stitching_restores_a_plane_that_every_window_saw(height, width, down, across):
    windows = cut_windows(Picture(np.zeros((height, width, 3), np.uint8)), 64, 0.5)

    def plane(ys, xs):
        return (ys[:, None] + 2 * xs) / 1500

    def centres(cells, length):
        return (np.arange(cells) + 0.5) * length / cells

    maps = [plane(y + centres(down, 64), x + centres(across, 64)) for x, y, _, _ in windows.boxes]
    (found,) = stitch([np.array(maps, np.float32)], windows)
    expected = plane(centres(len(found), height), centres(found.shape[1], width))
    # Past a window's outermost cells, and in an uncovered margin of up to 4 pixels, the nearest value is kept.
    assert abs(found - expected).max() * 1500 <= (32 / down + 4) + 2 * (32 / across + 4)


def test_members_of_different_coarseness_share_one_grid():
    windows = cut_windows(Picture(np.zeros((64, 128, 3), np.uint8)), 64, 0.5)
    coarse, fine = stitch([np.full((2, 5, 5), 0.5, np.float32), np.ones((2, 20, 20), np.float32)], windows)
    np.testing.assert_allclose([coarse * 2, fine], np.ones((2, 20, 40)), atol=1e-5)


def test_a_rejected_window_holds_no_evidence(model):
    image = make_mosaic([["tumor"] * 4])
    image[:, -64:] = np.random.default_rng(0).integers(0, 256, (64, 64, 3))
    found = model.explain(image)
    assert found.result.rejected_share == 0.25
    assert not found.fused[:, -16:].any()
    assert all(part.max() > 0.5 for part in np.hsplit(found.fused[:, :-16], 3))
    assert model.explain(image[:, -64:]).result.verdict == "rejected"


def test_maps_are_of_the_normalised_tile_and_the_overlay_of_the_original(model, tmp_path):
    tile, target = split("tumor", "stroma"), fit_target("reinhard", make_tile("lympho")[None])
    with Model(tmp_path, write_version(tmp_path, stain=target)) as normalising:
        found = normalising.explain(tile, label="tumor")
    np.testing.assert_allclose(found.fused, model.explain(normalise(tile[None], target)[0], label="tumor").fused)
    assert (found.pixels == tile).all()


def test_a_member_without_maps_says_so_and_the_others_are_fused(tmp_path):
    with Model(tmp_path, write_version_without_a_map(tmp_path)) as model:
        found = model.explain(make_tile())
    assert found.members["medium"] is None
    np.testing.assert_allclose(found.fused, (found.members["small"] + found.members["large"]) / 2)
    members = found.record().members
    assert [(each.map is None, each.reason) for each in members.values()] == [
        (False, None),
        (True, evidence.NO_MAP),
        (False, None),
    ]
    with pytest.raises(InputError, match="'medium' can't give a map"):
        found.overlay("medium")


def test_a_model_without_maps_still_answers(tmp_path):
    with Model(tmp_path, write_version(tmp_path, outputs=["probabilities"], trust=False)) as model:
        found = model.explain(make_tile())
    assert (found.result.label, found.fused, found.record().fused) == ("tumor", None, None)
    with pytest.raises(InputError, match="No member can give a map"):
        found.overlay()


def test_the_overlay_is_yellow_over_the_evidence_and_blue_elsewhere(model):
    overlay = np.asarray(model.explain(split("stroma", "lympho", (64, 128)), label="stroma").overlay()).astype(int)
    assert overlay.shape == (64, 128, 3)
    left, right = np.hsplit(overlay[..., 1] - overlay[..., 2], 2)
    assert left.max() > 50
    assert np.median(right) < 0


def test_the_overlay_of_a_large_image_is_reduced(model):
    image = resize(make_tile("tumor", (64, 640)), 256, 2560)
    assert model.explain(image, mpp=MPP / 4).overlay().size == (2048, 205)


def test_refusals_name_their_cause(model, monkeypatch):
    with pytest.raises(UsageError, match=r"no class 'Tumour'.*'tumor', 'stroma'"):
        model.explain(make_tile(), label="Tumour")
    with pytest.raises(UsageError, match=r"no member 'tiny'.*'small'"):
        model.explain(make_tile()).overlay("tiny")
    with pytest.raises(InputError, match="not an image"):
        model.explain(b"some text that is no image")
    monkeypatch.setattr(evidence, "MAX_WINDOWS", 3)
    with pytest.raises(InputError, match="takes 4 windows, and the limit is 3"):
        model.explain(Image.fromarray(make_tile(size=128)))


@pytest.mark.parametrize("pair", [("tumor", "stroma"), ("lympho", "adipose"), ("mucosa", "debris")])
def test_the_bundled_model_finds_each_half_of_real_tiles(real_data, pair):
    folders = [next((real_data / "kather2016").glob(f"*_{name.upper()}")) for name in pair]
    right = []
    with histovote.load(device="cpu") as model:
        for paths in zip(*(sorted(folder.iterdir())[::50] for folder in folders), strict=True):
            first, second = (read_image(path).pixels for path in paths)
            for side, label in enumerate(pair):
                halves = np.hsplit(model.explain(np.hstack([first[:, :75], second[:, 75:]]), label=label).fused, 2)
                right.append(halves[side].sum() > halves[1 - side].sum())
    assert np.mean(right) >= 0.9
