from types import SimpleNamespace

import pytest

import histovote
from tests.slide_models.made import write_cohort


@pytest.fixture(scope="package")
def cohort(tmp_path_factory):
    """Feature files, their table, and a registry with the models `focal` and `risk`. Change none of them."""
    root = tmp_path_factory.mktemp("cohort")
    table, place = write_cohort(root / "features", 80), {"slides": root / "features", "registry": root / "registry"}
    focal = histovote.train(table, "focal", target="kind", **place)
    risk = histovote.train(table, "risk", survival="months,died", **place)
    return SimpleNamespace(table=table, focal=focal, risk=risk, **place)
