import pytest
from click.testing import CliRunner

from histovote import registry as registry_module
from histovote.calibration import recalibrate
from histovote.cli.main import main
from histovote.data.duplicates import exact_keys
from histovote.data.seen import write_seen_keys
from histovote.registry import Registry
from tests.synthetic import MPP, TILE_SIZE, make_tile, make_tiles, write_dataset, write_version


@pytest.fixture(autouse=True)
def _few_passes(monkeypatch):
    monkeypatch.setattr(recalibrate, "PASSES", 200)


def calibrate(registry, data, *arguments):
    start = ["calibrate", str(data), "--registry", str(registry.root), "--model", "toy"]
    return CliRunner().invoke(main, [*start, *arguments], catch_exceptions=False)


def test_a_new_version_is_measured_on_tiles_that_it_was_not_fitted_on(registry, tmp_path):
    done = calibrate(registry, write_dataset(tmp_path, 20), "--coverage", "0.95", "--group-by", r"slide(\d)")
    old, new = registry.load("toy", "cpu"), registry.load("toy@2", "cpu")
    assert done.exit_code == 0
    assert "histovote models alias toy default 2" in done.stdout
    assert (old.card.version, new.card.members) == (1, old.card.members)
    assert (new.card.trust.coverage, new.card.trust.tiles, new.card.metrics["tiles"]) == (0.95, 60, 20)
    assert new.card.data["calibration"]["digest"] == old.digest
    assert "report/report.html" in new.card.files
    assert new.predict(make_tile("stroma", seed=99))[0].plausible == ["stroma"]


def test_tiles_that_trained_the_members_are_left_out_but_earlier_calibration_tiles_are_not(tmp_path):
    (draft := tmp_path / "draft").mkdir()
    write_seen_keys(draft, exact_keys(make_tiles(3)[0]))
    registry = Registry(tmp_path / "registry")
    registry.publish(draft, write_version(draft))
    for ref in ("toy@1", "toy@2"):
        done = calibrate(registry, write_dataset(tmp_path / "data", 8), "--model", ref)
        assert "12 of 32 tiles were left out" in done.stdout
    refused = calibrate(registry, write_dataset(tmp_path / "seen", 3))
    assert (refused.exit_code, len(registry.versions("toy"))) == (1, 3)
    assert "new to the model, and has 0" in refused.stderr


def test_images_that_state_no_scale_are_read_as_predict_reads_them(tmp_path):
    (draft := tmp_path / "draft").mkdir()
    registry = Registry(tmp_path / "registry")
    registry.publish(draft, write_version(draft).model_copy(update={"image_mpp": MPP / 2}))
    data = write_dataset(tmp_path / "data", 4, size=2 * TILE_SIZE)
    calibrate(registry, data)
    calibrate(registry, data, "--mpp", str(MPP / 2))
    assumed, given = (registry.resolve(ref).card().data["calibration"] for ref in ("toy@2", "toy@3"))
    assert assumed["fingerprint"] == given["fingerprint"]


@pytest.mark.parametrize(("per_class", "measured"), [(26, False), (30, True)])
def test_measuring_never_costs_the_conformal_sets(registry, tmp_path, per_class, measured):
    calibrate(registry, write_dataset(tmp_path, per_class, groups=2), "--group-by", r"slide(\d)")
    card = registry.resolve("toy@2").card()
    assert card.trust.rules["product"].threshold is not None
    assert bool(card.metrics) == measured


def test_few_tiles_get_the_coverage_that_they_support(registry, tmp_path):
    write_dataset(tmp_path, 6)
    write_dataset(tmp_path / "masks", 1)
    done = calibrate(registry, tmp_path, "--exclude", "masks/*")
    assert "plausible ones for 95% of tiles" in done.stdout
    assert registry.load("toy@2", "cpu").predict(make_tile("stroma", seed=99), mpp=0.5)[0].verdict == "confident"


def test_a_bundled_model_is_published_under_a_name_of_its_own(registry, tmp_path, monkeypatch):
    monkeypatch.setattr(registry_module, "BUNDLED", registry.root)
    own, data = Registry(tmp_path / "own"), write_dataset(tmp_path / "data", 3)
    assert "Published toy-calibrated@1" in calibrate(own, data).stdout
    assert calibrate(own, data, "--name", "toy").exit_code == 2


def test_classes_are_matched_by_name(registry, tmp_path):
    write_dataset(tmp_path, 10, classes=("lympho", "tumor"))
    (tmp_path / "02_TUMOR").rename(tmp_path / "cancer")
    assert "no class 'cancer'" in calibrate(registry, tmp_path).stderr
    done = calibrate(registry, tmp_path, "--map", "cancer=tumor", "--coverage", "0.9")
    assert "have no stroma, empty" in done.stdout
    results = registry.load("toy@2", "cpu").predict([make_tile("tumor", seed=99), make_tile("empty")])
    assert [result.label for result in results] == ["tumor", "empty"]
