import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic_core import to_json

from histovote.model.answers import SMALL_TISSUE, ResultBuilder
from histovote.model.legacy import voters
from histovote.model.ood import REASON_CODES, REASONS, WRONG_SCALE
from histovote.model.results import Result
from histovote.model.scores import Scores
from histovote.model.trust import Calibration
from histovote.runtime.tables import join
from histovote.runtime.work import PreparedImage
from tests.synthetic import CLASSES, make_mosaic, make_tile

SURE = {name: np.eye(4)[number] * 0.96 + 0.01 for number, name in enumerate(CLASSES)}


def answer(model, windows, size=None, mpp=None, card=None):
    """The result for a row of windows: each a class or probabilities, and perhaps `glass`, `scale` or a reason."""
    card = card or model.card
    windows = [window if isinstance(window, tuple) else (window,) for window in windows]
    rows = [SURE[first] if isinstance(first, str) else first for first, *_ in windows]
    reasons = [REASON_CODES.index(rest[-1]) if rest and rest[-1] in REASONS else 0 for _, *rest in windows]
    members = np.repeat(np.array(rows, np.float32)[:, None], 3, axis=1)
    glass, scale = (np.array([word in rest for _, *rest in windows]) for word in ("glass", "scale"))
    scores = Scores(
        members,
        np.uint8(reasons),
        glass,
        glass & False,
        voters(card, members),
        scale,
    )
    image = PreparedImage(0, None, model.prepare(np.zeros((*(size or (64, 64 * len(rows))), 3), np.uint8), mpp))
    return Result.model_validate(ResultBuilder("", card.fusion, True, card)([image], scores)[0])


def test_several_plausible_classes_are_uncertain_and_listed_likeliest_first(model):
    result = answer(model, [[0.32, 0.01, 0.35, 0.32 + 1e-3]])
    assert (result.verdict, result.label, result.plausible) == ("uncertain", "lympho", ["lympho", "empty", "tumor"])


def test_a_rejected_tile_has_a_reason_and_no_label(model):
    result = answer(model, [("tumor", "blur")])
    assert (result.status, result.verdict, result.label, result.reason) == ("ok", "rejected", None, REASONS["blur"])


def test_a_mosaic_is_mixed_with_its_composition_and_grid(model):
    rows = [["tumor", "stroma", "stroma"], ["lympho", "stroma", "empty"]]
    result = model.predict(make_mosaic(rows), grid=True)[0]
    assert (result.verdict, result.label, result.rejected_share) == ("mixed", None, 0)
    assert result.composition == pytest.approx({"tumor": 1 / 6, "stroma": 0.5, "lympho": 1 / 6, "empty": 1 / 6}, 1e-5)
    assert (result.grid.rows, result.grid.cols, result.scale.windows) == (2, 3, 6)
    assert [(window.x, window.y, window.label) for window in result.grid.windows] == [
        (64 * x, 64 * y, name) for y, row in enumerate(rows) for x, name in enumerate(row)
    ]


@pytest.mark.parametrize("rows", [[["tumor", "lympho"]], [["tumor"], ["lympho"]]])
def test_two_tissues_side_by_side_are_mixed(model, rows):
    assert model.predict(make_mosaic(rows))[0].verdict == "mixed"


def test_a_region_of_one_tissue_has_its_label(model):
    result = model.predict(make_tile("lympho", 300))[0]
    assert (result.verdict, result.label, result.composition["lympho"]) == ("confident", "lympho", 1)


GLASS, BLURRED = ("empty", "glass"), ("stroma", "blur")
UNSURE, NOT_TUMOR = [0.45, 0.53, 0.01, 0.01], [1e-6, 0.52, 0.48, 1e-6]
EDGE = [1e-6, 0.52, 1e-6, 0.48]


@pytest.mark.parametrize(
    ("windows", "verdict", "label", "plausible"),
    [
        (["stroma"] * 98 + ["tumor"] * 2, "mixed", None, ["stroma", "tumor"]),
        (["stroma"] * 399 + ["tumor"], "mixed", None, ["stroma", "tumor"]),
        (["tumor"] * 99 + [UNSURE], "confident", "tumor", ["tumor"]),
        (["tumor"] * 99 + [NOT_TUMOR], "uncertain", "tumor", ["tumor", "stroma"]),
        (["tumor"] * 36 + [UNSURE] * 4, "mixed", None, ["tumor", "stroma"]),
        ([GLASS] * 98 + ["tumor"] * 2, "confident", "tumor", ["tumor"]),
        (["empty"] * 98 + ["tumor"] * 2, "confident", "tumor", ["tumor"]),
        ([GLASS] * 98 + ["tumor", "stroma"], "mixed", None, ["tumor", "stroma"]),
        ([GLASS] * 99 + [UNSURE], "uncertain", "stroma", ["stroma", "tumor"]),
        ([GLASS] * 5 + ["tumor"] * 3 + [EDGE] * 4, "uncertain", "tumor", ["tumor", "stroma"]),
        ([GLASS] * 9, "confident", "empty", ["empty"]),
        (["tumor"] * 9 + [BLURRED], "confident", "tumor", ["tumor"]),
        (["tumor"] * 6 + [BLURRED] * 4, "uncertain", "tumor", ["tumor"]),
        ([GLASS] * 95 + ["tumor"] * 4 + [BLURRED], "uncertain", "tumor", ["tumor"]),
    ],
)
def test_a_region_is_confident_only_of_all_its_tissue(model, windows, verdict, label, plausible):
    result = answer(model, windows)
    assert (result.verdict, result.label, result.plausible) == (verdict, label, plausible)


def test_a_region_says_how_much_of_its_tissue_was_not_read(model):
    assert answer(model, [GLASS] * 5 + ["tumor"] * 6 + [BLURRED] * 4).reason == "40% of its tissue could not be read."


def test_unreadable_tissue_on_glass_is_not_called_glass(model):
    result = answer(model, [GLASS] * 99 + [BLURRED])
    assert (result.verdict, result.reason) == ("rejected", REASONS["blur"])


@pytest.mark.parametrize(("side", "verdict"), [(6, "confident"), (26, "rejected")])
def test_glass_is_not_the_answer_for_a_small_piece_of_tissue(model, side, verdict):
    pixels = make_mosaic([["empty"] * 3] * 3).copy()
    pixels[51 : 51 + side, 51 : 51 + side] = make_tile("tumor")[:side, :side]
    image = PreparedImage(0, None, model.prepare(pixels))
    (result,) = model.result_builder()([image], model.score(np.stack([make_tile("empty")] * 9)))
    assert (result["verdict"], result["reason"]) == (verdict, SMALL_TISSUE if verdict == "rejected" else None)


def test_glass_is_known_by_its_look_whatever_its_class_is_called(model):
    card = model.card.model_copy(update={"classes": ["tumor", "stroma", "lympho", "leer"]})
    assert answer(model, [GLASS] * 9 + ["tumor"], card=card).label == "tumor"


@given(st.lists(st.sampled_from([*CLASSES[:2], GLASS, BLURRED, ("tumor", "stain"), UNSURE]), min_size=2, max_size=30))
def test_no_confident_region_hides_a_window(model, windows):
    result = answer(model, windows)
    tissue = [window for window in result.grid.windows if window.label != "empty"]
    if result.label == "empty":
        assert all(window.verdict == "rejected" for window in tissue)
    if result.verdict == "confident" and tissue:
        assert {window.label for window in tissue if window.verdict == "confident"} <= {result.label}
        assert np.mean([window.verdict != "rejected" for window in tissue]) >= 0.9


@pytest.mark.parametrize(
    ("windows", "mpp", "verdict"),
    [
        ([("tumor", "scale")], None, "uncertain"),
        ([("tumor", "scale")], 0.5, "confident"),
        ([GLASS] * 5 + [("tumor", "scale")] * 2 + ["tumor"], None, "uncertain"),
        ([("tumor", "scale")] + ["tumor"] * 3, None, "confident"),
    ],
)
def test_an_assumed_scale_that_looks_wrong_is_not_confident(model, windows, mpp, verdict):
    result = answer(model, windows, mpp=mpp)
    assert (result.verdict, result.label) == (verdict, "tumor")
    assert result.reason == (WRONG_SCALE if verdict == "uncertain" else None)
    assert {window.verdict for window in result.grid.windows if window.label == "tumor"} == {verdict}


def test_overlapping_windows_are_pooled_into_one_answer(model):
    result = answer(model, ["tumor", "tumor", "stroma", "tumor"], size=(96, 96))
    assert (result.verdict, result.label, result.plausible) == ("uncertain", "tumor", ["tumor", "stroma"])
    assert (result.composition, result.scale.windows) == (None, 4)
    assert result.members["small"].probabilities["stroma"] == pytest.approx(0.25)


def pooling_card(model, geometric_mean):
    """Classes over 10% are plausible, and three equal members keep their probabilities."""
    rules = dict.fromkeys(model.card.trust.rules, Calibration(temperature=3, threshold=0.1))
    trust = model.card.trust.model_copy(update={"rules": rules, "geometric_mean": geometric_mean})
    return model.card.model_copy(update={"trust": trust})


@pytest.mark.parametrize(
    ("geometric_mean", "size", "verdict", "stroma"),
    [(True, 96, "confident", 0.0288), (False, 96, "uncertain", 0.1075), (True, 128, "uncertain", 0.1075)],
)
def test_only_overlapping_windows_of_a_newer_model_are_pooled_by_their_geometric_mean(
    model, geometric_mean, size, verdict, stroma
):
    windows = [[0.99, 0.01, 0, 0]] * 3 + [[0.6, 0.4, 0, 0]]
    result = answer(model, windows, size=(size, size), card=pooling_card(model, geometric_mean))
    assert (result.verdict, result.label) == (verdict, "tumor")
    assert result.probabilities["stroma"] == pytest.approx(stroma, abs=1e-3)


@pytest.mark.parametrize(
    "windows",
    [[[0.9999, 0.0001, 0, 0]] * 3 + [[0.4, 0.6, 0, 0]], [[0.99, 0, 0.01, 0]] * 2 + [[0, 0.98, 0.02, 0]] * 2],
)
def test_overlapping_windows_that_disagree_keep_the_plain_mean(model, windows):
    result = answer(model, windows, size=(96, 96), card=pooling_card(model, True))
    assert (result.verdict, result.plausible) == ("uncertain", ["tumor", "stroma"])
    assert list(result.probabilities.values()) == pytest.approx(np.mean(windows, axis=0), abs=1e-3)


@pytest.mark.parametrize(
    ("windows", "verdict", "rejected_share"),
    [
        (["tumor", "tumor", "tumor", ("stroma", "blur")], "uncertain", 0.25),
        (["tumor", ("stroma", "stain"), ("stroma", "stain"), ("stroma", "blur")], "rejected", 0.75),
        ([("empty", "glass")] * 3 + [("stroma", "stain")], "rejected", 0.25),
        ([("empty", "glass")] * 19 + [("stroma", "stain")], "uncertain", 0.05),
        ([("stroma", "glass", "blank")] * 3 + ["tumor"], "confident", 0.75),
        ([("stroma", "glass", "blank")] * 4, "rejected", 1),
    ],
    ids=["a-fold", "mostly-foreign", "page-with-margins", "speck-on-glass", "tissue-on-unknown-glass", "only-glass"],
)
def test_a_region_is_rejected_by_its_marked_windows(model, windows, verdict, rejected_share):
    result = answer(model, windows)
    assert (result.verdict, result.rejected_share) == (verdict, rejected_share)
    if verdict == "rejected":
        assert (result.reason, result.composition) == (
            REASONS[windows[-2][-1] if rejected_share > 0.5 else "stain"],
            None,
        )
    else:
        assert result.composition["stroma"] == 0


def test_images_described_together_match_those_described_apart(model):
    images = [make_tile("tumor"), make_mosaic([["tumor", "empty"]]), make_tile("lympho", 96), make_tile("empty")]
    prepared = [PreparedImage(number, "a.png", model.prepare(image)) for number, image in enumerate(images)]
    parts, build = [model.score(image.windows.tiles()) for image in prepared], model.result_builder(grid=True)
    apart = [build([image], part)[0] for image, part in zip(prepared, parts, strict=True)]
    assert build(prepared, join(parts)) == apart
    with pytest.raises(ValueError, match="don't match"):
        build(prepared, parts[0])


def test_the_dicts_that_http_writes_are_results_exactly(model):
    images = [make_tile("tumor"), make_mosaic([["tumor", "empty"]]), make_tile()[..., ::-1]]
    prepared = [PreparedImage(number, None, model.prepare(image, 1)) for number, image in enumerate(images)]
    for fields in model.result_builder(grid=True)(prepared, join([model.score(i.windows.tiles()) for i in prepared])):
        assert to_json(fields).decode() == Result.model_validate(fields).model_dump_json()


@pytest.mark.parametrize(
    ("windows", "abstained"),
    [([[0.25] * 4], True), ([[0.25] * 4] * 3, True), ([[0.25] * 4, "tumor"], False), (CLASSES, False)],
    ids=["tile", "region", "one-window-speaks", "sure-windows-that-average-out"],
)
def test_a_member_abstained_only_if_it_can_and_did_on_every_window(model, windows, abstained):
    members = [*model.card.members[:2], model.card.members[2].model_copy(update={"abstains": True})]
    result = answer(model, windows, card=model.card.model_copy(update={"members": members}))
    assert [vote.abstained for vote in result.members.values()] == [False, False, abstained]
