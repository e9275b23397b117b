import pytest

from histovote_train.config import load_recipe
from histovote_train.pipeline import coverage_warning


@pytest.mark.parametrize(("tiles", "coverage"), [(98, 0.95), (19, 0.95), (18, 0.9), (4, 0.8)])
def test_too_few_validation_tiles_get_a_coverage_that_they_can_keep(tiles, coverage):
    assert f"settings=['coverage={coverage}']," in coverage_warning(tiles, load_recipe("deep", ["coverage=0.99"]))
    assert coverage_warning(tiles, load_recipe("deep", [f"coverage={coverage}"])) is None


def test_a_handful_of_tiles_can_only_be_made_more():
    assert "add settings=['split.validation" in coverage_warning(3, load_recipe("deep", ["coverage=0.99"]))


def test_enough_tiles_need_no_warning():
    assert coverage_warning(99, load_recipe("deep", ["coverage=0.99"])) is None
