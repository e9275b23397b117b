"""Adapting a model, from the command line and from arrays."""

import numpy as np
import pytest

from histovote.data.labelled import read_labelled
from histovote.errors import InputError, UsageError
from histovote.evaluation.scoring import score_labelled
from histovote.heads.adaptation.adapt import adapt_tiles
from histovote.heads.adaptation.exemplars import EXEMPLARS_FILE, Exemplars, read_exemplars
from histovote.heads.adaptation.rescore import Rescorer
from histovote.model.ood.image_stats import image_stats
from tests.synthetic import CLASSES, make_tiles, write_dataset, write_version


def strands(count, seed):
    """Bands of lymphocytes on glass: a class that the toy model lacks."""
    tiles = make_tiles(count, ("lympho",), seed=seed)[0]
    tiles[:, np.arange(64) % 16 < 8] = 240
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
    assert trust.coverage == 0.9 and "90%" in " ".join(done.trained.notes)
    assert trust.rules["product"].temperature >= earlier.rules["product"].temperature


def test_stored_outputs_give_the_scores_of_every_later_adaptation(registry):
    tiles = np.concatenate([make_tiles(2, seed=5)[0], strands(4, 2)])
    with registry.load("toy", "cpu") as toy:
        first = adapt_tiles(toy, strands(6, 1), ["strands"] * 6, registry, "lab").version
        with first.open("cpu") as once:
            more = make_tiles(3, ("lympho", "stroma"), seed=3)[0]
            second = adapt_tiles(once, more, ["follicle", "stroma"] * 3, registry, "lab").version
            with second.open("cpu") as twice:
                expected = twice.score(tiles)
                for earlier in (toy, once, twice):
                    found = Rescorer(second, earlier.digest).score(earlier.engine.run(tiles), image_stats(tiles))
                    np.testing.assert_allclose(found.members, expected.members, atol=1e-4)
                    np.testing.assert_array_equal(found.rejections, expected.rejections)
    with pytest.raises(UsageError, match="not adapted from"):
        Rescorer(first, twice.digest)


def test_one_tile_is_enough_to_publish_but_not_to_be_confident(registry, model):
    done = adapt_tiles(model, strands(1, 1), ["strands"], registry, "lab")
    with done.version.open("cpu") as adapted:
        [result] = adapted.predict(strands(1, 1))
    assert (result.label, result.verdict) == ("strands", "uncertain")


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
    assert "New: glass." in done.stdout and "95%" in done.stdout
    with registry.load("lab", "cpu") as adapted:
        assert [result.label for result in adapted.predict(make_tiles(1, seed=9)[0])] == [*CLASSES[:3], "glass"]


def test_heads_on_an_encoder_can_be_adapted(train, tiles, registry, add_encoder, tmp_path):
    add_encoder("tiny", float32=0, int8=0)
    train(tiles, "--encoder", "tiny", "--exclude", "*LYMPHO/*")
    train(write_dataset(tmp_path / "set", classes=("lympho", "tumor"), size=32, seed=2), "--from", "lab")
    with registry.load("lab@2", "cpu") as adapted:
        assert labels_of(adapted, make_tiles(2, size=32, seed=9)[0]) == list(CLASSES) * 2


def test_exemplars_keep_a_class_that_resembles_the_new_tiles(train, tiles, registry, add_encoder):
    add_encoder("tiny", float32=0, int8=0)
    train(tiles, "--encoder", "tiny")
    old = make_tiles(20, ("stroma",), size=32, seed=9)[0]
    new = make_tiles(24, ("stroma",), size=32, seed=2)[0] // 20 * 19

    def stroma_after_adapting(model):
        done = adapt_tiles(model, new, ["muscle"] * len(new), registry, "adapted")
        assert np.mean(done.after == done.labels) >= 0.9
        with done.version.open("cpu") as adapted:
            return labels_of(adapted, old).count("stroma"), read_exemplars(adapted.folder)

    with registry.load("lab", "cpu") as model:
        kept, exemplars = stroma_after_adapting(model)
        (model.folder / EXEMPLARS_FILE).rename(model.folder.parent / "aside")
        assert stroma_after_adapting(model)[0] < 18 <= kept
    assert set(exemplars.labels) == set(range(len(CLASSES) + 1))


def test_a_few_tiles_of_a_class_replace_only_as_many_exemplars():
    exemplars = Exemplars(np.repeat([0, 1, 2], 12), {0: np.arange(36, dtype=np.float32)[:, None]})
    kept = exemplars.not_replaced_by(np.repeat([1, 2, 3], [2, 30, 5]))
    assert np.bincount(kept.labels).tolist() == [12, 10]
    assert (kept.features[0][:, 0] // 12 == kept.labels).all()


def test_adapting_a_model_of_the_first_release_keeps_its_plain_mean(registry):
    with registry.load("kather-crc@1", "cpu") as model:
        done = adapt_tiles(model, make_tiles(2, ("stroma",), size=150)[0], ["muscle"] * 2, registry, "lab")
    assert not done.version.card().trust.geometric_mean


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
