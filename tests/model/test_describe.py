import numpy as np
import pytest

from histovote.model.describe import Prepared
from histovote.model.ood.reasons import REASON_CODES, REASONS
from histovote.model.scores import Scores
from tests.synthetic import CLASSES, make_mosaic, make_tile

SURE = {name: np.eye(4)[number] * 0.96 + 0.01 for number, name in enumerate(CLASSES)}


def answer(model, windows, size=None, **options):
    """The result for a row of windows, each a class or probabilities, and perhaps `blank` or a reason."""
    windows = [window if isinstance(window, tuple) else (window,) for window in windows]
    rows = [SURE[first] if isinstance(first, str) else first for first, *_ in windows]
    reasons = [REASON_CODES.index(rest[-1]) if rest and rest[-1] != "glass" else 0 for _, *rest in windows]
    scores = Scores(
        np.repeat(np.array(rows, np.float32)[:, None], 3, axis=1),
        np.array(reasons, np.uint8),
        np.array(["glass" in rest for _, *rest in windows]),
        np.zeros(len(rows), bool),
    )
    image = Prepared(0, None, model.prepare(make_tile(size=size or (64, 64 * len(rows)))))
    return model.describe([image], scores, **options)[0]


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


@pytest.mark.parametrize(("others", "verdict"), [(1, "confident"), (3, "uncertain"), (4, "mixed")])
def test_a_region_is_mixed_from_a_tenth_of_other_tissue(model, others, verdict):
    assert answer(model, ["tumor"] * (40 - others) + ["stroma"] * others).verdict == verdict


def test_overlapping_windows_are_pooled_into_one_answer(model):
    result = answer(model, ["tumor", "tumor", "stroma", "tumor"], size=96)
    assert (result.verdict, result.label, result.plausible) == ("uncertain", "tumor", ["tumor", "stroma"])
    assert (result.composition, result.scale.windows) == (None, 4)
    assert result.members["small"].probabilities["stroma"] == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("windows", "verdict", "rejected_share"),
    [
        (["tumor", "tumor", "tumor", ("stroma", "blur")], "confident", 0.25),
        (["tumor", ("stroma", "stain"), ("stroma", "stain"), ("stroma", "blur")], "rejected", 0.75),
        ([("empty", "glass")] * 3 + [("stroma", "stain")], "rejected", 0.25),
        ([("empty", "glass")] * 19 + [("stroma", "stain")], "confident", 0.05),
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
    prepared = [Prepared(number, "a.png", model.prepare(image)) for number, image in enumerate(images)]
    parts = [model.score(image.windows.tiles()) for image in prepared]
    apart = [model.describe([image], part, grid=True)[0] for image, part in zip(prepared, parts, strict=True)]
    assert model.describe(prepared, Scores.join(parts), grid=True) == apart
    with pytest.raises(ValueError, match="don't match"):
        model.describe(prepared, parts[0])


@pytest.mark.parametrize(
    ("windows", "abstained"),
    [([[0.25] * 4], True), ([[0.25] * 4] * 3, True), ([[0.25] * 4, "tumor"], False), (CLASSES, False)],
    ids=["tile", "region", "one-window-speaks", "sure-windows-that-average-out"],
)
def test_a_member_abstained_only_if_it_did_on_every_window(model, windows, abstained):
    assert [vote.abstained for vote in answer(model, windows).members.values()] == [abstained] * 3
