"""The model that ships. Its floors are just under the figures of docs/kather-crc.md."""

import csv

import numpy as np
import pytest

import histovote
from histovote.data.duplicates import exact_keys
from histovote.data.labelled import read_labelled
from histovote.data.seen import were_seen
from histovote.data.tile_store import in_batches, store_tiles
from histovote.names import DEFAULT_MODEL
from tests.serving import form
from tests.synthetic import make_tile


@pytest.fixture(scope="module")
def bundled():
    with histovote.load(DEFAULT_MODEL, device="cpu") as model:
        yield model


def test_it_is_small_quick_and_credited(bundled):
    card = bundled.card
    assert card.classes == ["tumor", "stroma", "complex", "lympho", "debris", "mucosa", "adipose", "empty"]
    assert all(set(member.graphs) == {"float32", "int8", "float16"} for member in card.members)
    assert sum(path.stat().st_size for path in bundled.folder.rglob("*")) <= 15_000_000
    assert "CC BY 4.0" in card.data["credit"]
    assert (card.version, list(card.class_descriptions)) == (3, card.classes)
    assert card.organ
    assert card.metrics["external"]
    assert "another cohort" in " ".join(card.metrics["caveats"])


@pytest.mark.parametrize(("version", "floor"), [(1, 0.96), (2, 0.945)])
def test_unseen_kather_tiles_over_http(bundled, real_data, serve, tmp_path, version, floor):
    data = read_labelled(real_data / "kather2016")
    tiles = store_tiles(data, tmp_path, bundled.card.tile_size, None)
    seen = np.concatenate([were_seen(bundled.folder, exact_keys(batch)) for batch in in_batches(tiles)])
    unseen = data.subset(np.flatnonzero(~seen))
    client = serve(tmp_path / "registry", "--device", "cpu", model=f"{DEFAULT_MODEL}@{version}").client

    results = []
    for start in range(0, len(unseen), 50):
        files = form(path.read_bytes() for path in unseen.paths[start : start + 50])
        results += client.post("/api/v1/predict", files=files).json()["results"]

    pairs = [(result, unseen.classes[label]) for result, label in zip(results, unseen.labels, strict=True)]
    assert len(pairs) >= 400
    assert np.mean([result["label"] == truth for result, truth in pairs]) >= floor
    assert np.mean([truth in (result["plausible"] or []) for result, truth in pairs]) >= 0.98
    assert np.mean([result["verdict"] == "confident" for result in results]) >= 0.85


def test_another_cohort_is_not_thrown_out_and_is_mostly_confident(bundled, real_data):
    results = bundled.predict(sorted((real_data / "nct_crc").glob("*/*.jpg")))
    assert np.mean([result.verdict == "rejected" for result in results]) <= 0.05
    assert np.mean([result.verdict == "confident" for result in results]) >= 0.6


def test_tiles_at_another_magnification_are_not_confident_and_wrong(bundled, real_data):
    paths = sorted((real_data.parent / "faults" / "scale").glob("*.png"))
    if not paths:
        pytest.skip("There are no tiles at other magnifications beside the data")
    for path, result in zip(paths, bundled.predict(paths), strict=True):
        assert result.verdict != "confident" or path.name.startswith(result.label)


def test_awkward_files_give_their_results(bundled, real_data):
    folder = real_data.parent / "awkward"
    if not folder.exists():
        pytest.skip("There are no awkward files beside the data")
    with (folder / "expected.csv").open(newline="") as file:
        expected = {row["file"]: row["expected"] for row in csv.DictReader(file)}
    results = dict(zip(expected, bundled.predict([folder / name for name in expected]), strict=True))

    def holds(result, kind):
        label = result.label is not None and result.label == results["reference.png"].label
        return {
            "same": result.probabilities == pytest.approx(results["reference.png"].probabilities, abs=1e-3),
            "white": result.probabilities == pytest.approx(results["on-white.png"].probabilities, abs=1e-3),
            "label": label and result.scale.windows == 1,
            "label-or-error": label or result.error is not None,
            "no-label": result.error is not None or result.verdict == "rejected",
            "error": result.error is not None,
        }[kind]

    assert expected
    assert [name for name, kind in expected.items() if not holds(results[name], kind)] == []


def test_version_1_stays_and_its_colour_member_still_abstains_on_other_colours():
    paler = (255 * (make_tile("tumor", 150) / 255) ** [0.5, 0.35, 0.15]).astype(np.uint8)
    with histovote.load(f"{DEFAULT_MODEL}@1", device="cpu") as model:
        evidence = model.explain(paler)
    first, second, abstaining = evidence.members.values()
    assert [vote.abstained for vote in evidence.result.members.values()] == [False, False, True]
    assert not abstaining.any()
    np.testing.assert_allclose(evidence.fused, (first + second) / 2, atol=1e-6)
