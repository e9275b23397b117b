from dataclasses import replace

import numpy as np
import pytest

import histovote
from histovote.calibration.fit import fit_trust
from histovote.calibration.ood import extend_novelty, fit_novelty, fit_reference
from histovote.model.ood import REASON_CODES, SENTENCES, Reference
from tests.synthetic import make_mosaic, make_tiles


def tissue(kind, slides, each=10, seed=0):
    """Features of one kind of tissue, in which each slide differs a little in its own way, and the slide of each."""
    directions, rng = np.random.default_rng(kind).normal(size=(8, 200)), np.random.default_rng([kind, seed])
    groups = np.arange(slides).repeat(each)
    rows = rng.normal(size=(len(groups), 8)) @ directions + rng.normal(0, 0.5, (slides, 200))[groups]
    rows = (rows + rng.normal(0, 0.3, rows.shape)).astype(np.float32)
    return {0: rows[:, :120], 2: rows[:, 120:]}, groups


def test_new_slides_of_the_same_tissue_are_known_and_other_tissue_is_not():
    reference, limit = fit_reference(*tissue(1, 30))
    same, other = (reference.novelty(tissue(kind, 200, seed=1)[0]) for kind in (1, 2))
    assert (same > limit).mean() < 0.02 and (same > 1).mean() < 0.06
    assert (other > limit).mean() > 0.95


def test_a_rows_novelty_is_the_same_alone_and_from_the_file(tmp_path):
    features, groups = tissue(1, 8)
    reference, _ = fit_reference(features, groups)
    reference.write(tmp_path / "reference.npz")
    alone = Reference.read(tmp_path / "reference.npz").novelty({member: rows[3:4] for member, rows in features.items()})
    assert alone == reference.novelty(features)[3]


def test_rows_that_are_all_alike_give_finite_novelty():
    reference, limit = fit_reference({0: np.ones((12, 5), np.float32)}, np.arange(12))
    assert reference.novelty({0: np.float32([[1] * 5, [2] * 5])}).tolist() == [0, pytest.approx(4e4, rel=0.9)]
    assert limit == 1


def test_corrections_make_their_own_tissue_known_and_no_other(tmp_path):
    first = fit_novelty(*tissue(1, 30), tmp_path)
    assert extend_novelty(first, *tissue(1, 10, seed=1), tmp_path) == first
    assert extend_novelty(first, *tissue(2, 2), tmp_path) == first
    references = [Reference.read(tmp_path / file) for file in extend_novelty(first, *tissue(2, 12), tmp_path).files]
    medians = [
        np.median(np.min([each.novelty(tissue(kind, 9, seed=2)[0]) for each in references], 0)) for kind in (1, 2, 3)
    ]
    assert [median > 1 for median in medians] == [False, False, True]


def test_tissue_from_one_slide_beside_glass_from_another_still_gives_a_reference(model, tmp_path):
    tiles, labels = make_tiles(12, ["tumor", "empty"])
    trust = fit_trust(model, tiles, 3 * labels, tmp_path, groups=list(map(str, labels)), passes=100)
    assert 1 <= trust.novelty.limit < 10


@pytest.fixture
def slide(model):
    return model.score(make_tiles(10, ["tumor", "stroma", "lympho"], seed=5)[0])


def test_a_slide_like_the_calibration_tiles_is_judged_as_its_tiles_are(model, slide):
    judged, reason = model.judge_slide(slide)
    assert reason is None and (judged.verdicts == model.judge(slide).verdicts).all()
    assert (judged.reasons == "unlike").sum() <= 1


def test_a_slide_is_unlike_as_a_whole_though_no_tile_is_alone(model, slide):
    scores = replace(slide, novelty=np.full(30, (1 + model.card.trust.novelty.limit) / 2, np.float32))
    assert set(model.judge(scores).reasons) == {""}
    assert model.judge_slide(scores[:5]).reason is None
    judged, reason = model.judge_slide(scores)
    assert "unlike the tiles that the model was calibrated on" in reason
    assert (set(judged.verdicts), set(judged.reasons)) == ({"uncertain"}, {"slide"})
    assert (judged.labels == model.judge(scores).labels).all()


@pytest.mark.parametrize(("brown", "unlike"), [(0, False), (2, False), (5, True), (30, True)])
def test_a_slide_with_much_of_another_stain_is_unlike_he(model, slide, brown, unlike):
    slide.rejections[:brown] = REASON_CODES.index("stain")
    judged, reason = model.judge_slide(slide)
    assert ("unlike H&E" in (reason or "")) == unlike == ("confident" not in judged.verdicts)
    assert set(judged.reasons[:brown]) <= {"stain"}


def with_dab(tiles):
    """The same texture in a reddish DAB, which is not brown enough to be rejected for its stain."""
    density = np.log(256 / (tiles + 1.0)).mean(3, keepdims=True)
    return (245 * np.exp(-density * (0.75, 1.15, 1.1))).astype(np.uint8)


def test_dab_in_a_third_of_the_tiles_is_unlike_he_unless_the_model_was_calibrated_on_it(model, tmp_path):
    tiles, labels = make_tiles(10, ["tumor", "stroma", "lympho"])
    tiles[::3] = with_dab(tiles[::3])
    scores = model.score(tiles)
    assert REASON_CODES.index("stain") not in scores.rejections
    assert "unlike H&E: 33%" in model.judge_slide(scores).reason
    assert fit_trust(model, tiles, labels, tmp_path, passes=100).rejection.knows_dab


@pytest.mark.parametrize(("name", "unlike"), [("control", False), ("ihc", True)])
def test_the_bundled_model_reports_a_real_slide_with_dab(real_data, name, unlike):
    scan = histovote.scan(real_data.parent / "faults" / "slides" / f"{name}.tif")
    assert (
        ("unlike H&E" in " ".join(scan.summary.warnings)) == unlike == ("confident" not in set(scan.tiles["verdict"]))
    )


def test_a_slide_with_no_tiles_has_no_reason(model, slide):
    assert model.judge_slide(slide[:0]).reason is None


@pytest.mark.parametrize("cascade", [False, True])
def test_an_image_of_other_tissue_keeps_its_label_and_is_uncertain_with_the_reason(model, cascade):
    turned = make_mosaic([["stroma"] * 5] * 5).transpose(1, 0, 2)
    for result in model.predict([turned[:64, :64], turned], mpp=0.5, cascade=cascade):
        assert (result.verdict, result.label, result.reason) == ("uncertain", "stroma", SENTENCES["unlike"])
