"""Adapting a model, from the command line and from arrays."""

import json
import re
from operator import truediv
from pathlib import Path

import numpy as np
import pytest

from benchmarks.corrections import Polyp, recoloured_tumour_kept, teach_muscle, tumour_kept
from histovote.data.labelled import read_labelled
from histovote.errors import InputError
from histovote.evaluation.scoring import score_labelled
from histovote.heads.adaptation.adapt import AdaptSettings, adapt, adapt_tiles
from histovote.heads.adaptation.exemplars import read_exemplars
from histovote.recipes.workflow import TrainRequest
from histovote.registry import Registry
from histovote.slides.readers.find import Scene
from histovote.slides.training_tiles.training_set import claim_name
from tests.slides.makers import write_svs
from tests.synthetic import CLASSES, MPP, make_mosaic, make_tiles, write_dataset, write_version


def strands(count, seed, size=64):
    """Bands of lymphocytes on glass: a class that the toy model lacks."""
    tiles = make_tiles(count, ("lympho",), size, seed)[0]
    tiles[:, np.arange(size) % 16 < 8] = 240
    return tiles


def labels_of(model, tiles):
    return [model.classes[label] for label in model.judge(model.score(tiles)).labels]


def test_tiles_of_a_new_class_alone_teach_it_and_the_old_classes_stay(registry, model):
    steps = []
    done = adapt_tiles(model, strands(12, 1), ["Strands"] * 12, registry, "lab", callback=steps.append)
    assert done.classes == [*CLASSES, "strands"]
    assert np.mean(done.before == done.labels) == 0 and np.mean(done.after == done.labels) > 0.8
    assert len({step.step for step in steps}) > 1 and max(step.fraction for step in steps) == 1

    old = make_tiles(10, seed=5)[0]
    with done.version.open("cpu") as adapted:
        assert labels_of(adapted, strands(10, 2)).count("strands") >= 9
        assert np.mean(np.array(labels_of(adapted, old)) == labels_of(model, old)) >= 0.95
        assert adapted.engine.run(old[:1], [0], ["class_maps"])[0]["class_maps"].shape[-1] == 5
        trust, earlier = adapted.card.trust, model.card.trust
        assert adapted.card.data["adapted"] == "Adapted from toy@1 with 12 labelled tiles of strands"
    assert (trust.coverage, trust.rules) == (earlier.coverage, earlier.rules)
    assert done.trained.metrics["groups"] is None and not done.effect.warnings


def test_tiles_that_were_encoded_once_give_the_scores_and_maps_of_every_later_correction(registry, model):
    tiles = np.concatenate([make_tiles(2, seed=5)[0], strands(4, 2)])
    with adapt_tiles(model, strands(6, 1), ["strands"] * 6, registry, "lab").version.open("cpu") as once:
        more = make_tiles(3, ("lympho", "stroma"), seed=3)[0]
        second = adapt_tiles(once, more, ["follicle", "stroma"] * 3, registry, "lab").version
    with second.open("cpu") as twice:
        encoded, expected = model.encode(tiles, maps=True), twice.score(tiles)
        assert (twice.needs, twice.map_needs) == (model.needs, model.map_needs)
        np.testing.assert_allclose(twice.score_encoded(encoded).members, expected.members, atol=1e-4)
        np.testing.assert_array_equal(twice.score_encoded(encoded).rejections, expected.rejections)
        maps = twice.engine.run(tiles, [1], ["class_maps"])[0]["class_maps"]
        np.testing.assert_allclose(twice.class_maps(encoded)[1], maps, atol=1e-3)
        assert labels_of(twice, tiles)[-2:] == ["strands"] * 2 and not len(twice.score(tiles[:0]))


def test_evidence_for_a_new_class_lies_on_its_tissue(registry, model):
    done = adapt_tiles(model, strands(12, 1), ["strands"] * 12, registry, "lab")
    image = np.hstack([*strands(2, 2), *make_tiles(2, ("tumor",), seed=5)[0]])
    with done.version.open("cpu") as adapted:
        left, right = np.array_split(adapted.explain(image, label="strands", mpp=MPP).fused, 2, axis=1)
    assert left.max() > 0.5 and left.mean() > 4 * right.mean()


@pytest.mark.parametrize("seed", range(3))
def test_any_three_labels_are_learnt_and_leave_other_tiles_as_sure_as_they_were(registry, model, seed):
    rng, tiles = np.random.default_rng(seed), make_tiles(30, seed=7)[0]
    places, names = rng.choice(len(tiles), 3, replace=False), rng.choice([*CLASSES, "new"], 3).tolist()
    others = model.encode(np.delete(tiles, places, 0))
    done = adapt_tiles(model, tiles[places], names, registry, "lab", untouched=others)
    with done.version.open("cpu") as adapted:
        assert labels_of(adapted, tiles[places]) == names
        after = adapted.judge(adapted.score_encoded(others))
    effect = done.effect
    assert effect.uncertain_after == pytest.approx(np.mean(after.verdicts == "uncertain"), abs=0.01)
    areas = np.bincount(after.labels, minlength=len(done.classes)) / len(after.labels)
    np.testing.assert_allclose([each.area_after for each in effect.classes], areas, atol=0.01)
    assert abs(effect.uncertain_after - effect.uncertain_before) <= 0.05
    assert "too few labels" in " ".join(done.version.card().warnings)


@pytest.mark.parametrize("name", ["networks", "heads"])
def test_versions_that_an_earlier_release_adapted_answer_alike_and_can_be_corrected(registry, name):
    folder = Path(__file__).parent / "format_2"
    with Registry(folder).load(name, "cpu") as old:
        size = old.card.tile_size
        tiles = np.concatenate([make_tiles(1, size=size, seed=5)[0], strands(2, 2, size)])
        for found, was in zip(old.predict(tiles), json.loads((folder / "answers.json").read_text())[name], strict=True):
            assert (found.label, found.verdict) == (was["label"], was["verdict"])
            np.testing.assert_allclose(list(found.probabilities.values()), was["probabilities"], atol=2e-3)
        done = adapt_tiles(old, make_tiles(10, ("lympho",), size, seed=3)[0], ["follicle"] * 10, registry, "lab")
        with done.version.open("cpu") as again:
            assert labels_of(again, make_tiles(10, ("lympho",), size, seed=5)[0]).count("follicle") >= 8
            assert labels_of(again, np.delete(tiles, 2, 0)) == labels_of(old, np.delete(tiles, 2, 0))


def test_one_tile_is_enough_to_publish_with_a_warning(registry, model):
    done = adapt_tiles(model, strands(1, 1), ["strands"], registry, "lab")
    with done.version.open("cpu") as adapted:
        assert labels_of(adapted, strands(1, 1)) == ["strands"]
    assert "There are too few labels of strands (1). Give each class 10 or more." in done.effect.warnings


def test_a_callback_can_stop_it(registry, model):
    def stop(status):
        if status.done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        adapt_tiles(model, strands(4, 1), ["strands"] * 4, registry, "lab", callback=stop)
    assert "lab" not in registry.names() and not list((registry.root / ".runs").rglob("*.npy"))


@pytest.mark.parametrize(("side", "labels"), [(32, ["a", "b"]), (64, ["a"]), (64, ["a", " "])])
def test_wrong_arrays_are_refused(registry, model, side, labels):
    with pytest.raises(InputError):
        adapt_tiles(model, np.zeros((2, side, side, 3), np.uint8), labels, registry, "lab")


@pytest.mark.parametrize("outputs", [("probabilities", "features"), ("probabilities",)])
def test_map_renames_classes_to_old_or_new_ones(train, registry, tmp_path, outputs):
    parent = tmp_path / "parent"
    registry.publish(parent, write_version(parent, "three", classes=CLASSES[:3], outputs=outputs))
    data = write_dataset(tmp_path / "set", per_class=10, classes=("stroma", "empty"), seed=2)
    done = train(data, "--from", "three", "--map", "empty=glass")
    assert "New: glass." in done.stdout and re.search(r"\nglass +10 +0 +\d+ +0.0% +\d+", done.stdout)
    with registry.load("lab", "cpu") as adapted:
        assert [result.label for result in adapted.predict(make_tiles(1, seed=9)[0])] == [*CLASSES[:3], "glass"]


def test_heads_on_an_encoder_can_be_adapted(train, tiles, registry, add_encoder, tmp_path):
    add_encoder("tiny", float32=0, int8=0)
    train(tiles, "--encoder", "tiny", "--exclude", "*LYMPHO/*")
    train(write_dataset(tmp_path / "set", classes=("lympho", "tumor"), size=32, seed=2), "--from", "lab")
    with registry.load("lab@2", "cpu") as adapted:
        assert labels_of(adapted, make_tiles(2, size=32, seed=9)[0]) == list(CLASSES) * 2


def test_exemplars_keep_a_class_like_the_new_tiles_or_say_that_it_got_worse(train, tiles, registry, add_encoder):
    add_encoder("tiny", float32=0, int8=0)
    train(tiles, "--encoder", "tiny")
    old, same = (make_tiles(count, ("stroma",), size=32, seed=count)[0] for count in (20, 60))
    with registry.load("lab", "cpu") as model:
        done = adapt_tiles(model, same[:24] // 20 * 19, ["muscle"] * 24, registry, "adapted")
        assert np.mean(done.after == done.labels) >= 0.9
        with done.version.open("cpu") as adapted:
            assert labels_of(adapted, old).count("stroma") >= 18
        effect = adapt_tiles(model, same, ["tumor"] * 60, registry, "spoilt").effect
    spoilt = [each.name for each in effect.classes if each.exemplars_kept < each.exemplars / 2]
    assert spoilt == ["stroma"] and "stroma got worse" in effect.warnings[0] and "become tumor" in effect.warnings[0]
    assert set(read_exemplars(done.version.folder, [48]).labels) == set(range(len(CLASSES) + 1))


def test_areas_are_measured_on_the_slides_that_are_given(registry, model, tmp_path):
    write_svs(tmp_path / "a.svs", make_mosaic([["tumor"] * 6] * 3 + [["stroma"] * 6]), mpp=MPP)
    data = read_labelled(write_dataset(tmp_path / "set", 12, ("stroma",), seed=2))
    request = TrainRequest("lab", registry)
    done = adapt(model, data, request, AdaptSettings(), {"stroma": "muscle"}, [tmp_path / "a.svs"])
    areas = {each.name: (each.area_before, each.area_after) for each in done.effect.classes}
    assert areas["tumor"] == (0.75, 0.75) and areas["stroma"][0] == 0.25 and areas["muscle"][1] > 0.15
    assert "shares of 24 of the slides' tiles" in done.trained.notes[-1]


def test_areas_of_the_labelled_tiles_are_not_passed_off_as_a_maps(registry, model, tmp_path):
    data = read_labelled(write_dataset(tmp_path / "set", 3, ("stroma",), seed=2))
    notes = adapt(model, data, TrainRequest("lab", registry), AdaptSettings(), {"stroma": "muscle"}).trained.notes
    assert "of the labelled tiles" in notes[-2] and "whole map, add slides=" in notes[-1]


def test_a_set_that_was_cut_from_a_slide_is_measured_on_it(registry, model, tmp_path):
    slide = write_svs(tmp_path / "a.svs", make_mosaic([["tumor"] * 6] * 3 + [["stroma"] * 6]), mpp=MPP)
    claim_name(write_dataset(tmp_path / "set", 3, ("stroma",), seed=2), Scene(slide))
    done = adapt(model, read_labelled(tmp_path / "set"), TrainRequest("lab", registry), AdaptSettings(), {})
    assert done.effect.tiles == 24 and "of the slides' tiles" in done.trained.notes[-1]


def test_a_coverage_calibrates_it_again(train, registry, tmp_path):
    train(write_dataset(tmp_path / "set", seed=2), "--from", "toy", "--set", "coverage=0.9")
    trust = registry.resolve("lab").card().trust
    assert (trust.coverage, trust.tiles, trust.cascade) == (0.9, 32, None)


def test_adapting_a_model_of_the_first_release_keeps_its_plain_mean_and_abstentions(registry):
    with registry.load("kather-crc@1", "cpu") as model:
        done = adapt_tiles(model, make_tiles(2, ("stroma",), size=150)[0], ["muscle"] * 2, registry, "lab")
    assert not done.version.card().trust.geometric_mean
    with registry.load("kather-crc@1", "cpu") as model, done.version.open("cpu") as adapted:
        tiles = make_tiles(2, size=150)[0][..., ::-1]
        before, after = ~model.score(tiles).voters, ~adapted.score(tiles).voters
    assert before.any() and (before == after).all()


@pytest.mark.parametrize("parent", ["kather-crc@1", "kather-crc@2"])
def test_twenty_tiles_each_teach_the_bundled_model_muscle(parent, train, registry, real_data, tmp_path):
    names = {"MUS": "muscle", "NORM": "mucosa", "STR": "stroma"}
    for part, start in (("learn", 0), ("test", 1)):
        rows = [f"{path},{names[c]}" for c in names for path in sorted((real_data / "nct_crc" / c).iterdir())[start::2]]
        (tmp_path / f"{part}.csv").write_text("\n".join(["path,label", *rows]))
    train(tmp_path / "learn.csv", "--from", parent)
    kather = read_labelled(real_data / "kather2016").subset(range(0, 4000, 10))

    def accuracy(ref, data, **same):
        with registry.load(ref, "cpu") as model:
            found = score_labelled(model, data)
        names = np.array([same.get(name, name) for name in model.classes])
        return np.mean(names[found.of("model")[1]] == names[found.truth])

    assert accuracy("lab", read_labelled(tmp_path / "test.csv")) >= 0.8
    # Kather's stroma includes smooth muscle.
    assert accuracy("lab", kather, muscle="stroma") >= accuracy(parent, kather) - 0.01


def test_corrections_of_a_polyp_are_learnt_and_spoil_little_else(registry, real_data, tmp_path):
    with registry.load("kather-crc", "cpu") as model:
        polyp = Polyp(real_data / "polyp", model, registry)
        sets = mucus, adenoma, no_tumour = [*map(polyp.paint_set, ["mucus_and_muscle", "adenoma", "no_tumour"])]
        lc25000 = sorted((real_data / "lc25000_colon" / "colon_aca").iterdir())[::10]
        for images in (sorted((real_data / "tcga_crc").rglob("*.jp*g")), lc25000):
            assert truediv(*tumour_kept(model, no_tumour.done, images)) >= 0.8
        assert truediv(*recoloured_tumour_kept(real_data, polyp, no_tumour, tmp_path)) >= 0.75
        assert "True tumor that is stained like them may lose its answer" in " ".join(no_tumour.done.effect.warnings)
        assert max(polyp.moved_by_strays("lympho", seed) for seed in range(2)) <= 0.05
        assert abs(polyp.paint_three(0).uncertain) <= 0.05
        stroke = np.concatenate([np.flatnonzero(polyp.was("stroma"))[-12:], np.flatnonzero(polyp.was("lympho"))[-2:]])
        assert truediv(*polyp.changed(polyp.paint(stroke, ["muscle"] * 14), polyp.was("lympho"))) <= 0.05
    assert truediv(*polyp.changed(mucus, polyp.was("mucosa") & (polyp.before.verdicts == "confident"))) <= 0.01
    assert mucus.uncertain <= 0.1 and truediv(*mucus.followed) >= 0.5
    assert truediv(*polyp.changed(adenoma, polyp.was("lympho"))) <= 0.05
    assert all(each.taken >= 0.9 for each in sets)


def test_teaching_muscle_either_way_round_costs_the_old_classes_little(registry, real_data, tmp_path):
    with registry.load("kather-crc", "cpu") as model:
        for _, taught, before, after in teach_muscle(real_data, model, registry, tmp_path):
            assert taught >= 0.8 and after >= before - 0.02
