import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histovote.data.splits import Splitter
from histovote.errors import InputError, UsageError
from tests.data.test_duplicates import find_copies
from tests.evaluation.made import make_labelled


def parts_of(split):
    return split.train, split.validation, split.test


def noise(count):
    return np.random.default_rng(0).integers(256, size=(count, 16, 16, 3), dtype=np.uint8)


@pytest.mark.parametrize(("per_class", "sizes"), [(100, [70, 10, 20]), (12, [9, 1, 2]), (3, [1, 1, 1])])
def test_every_class_is_split_in_proportion(per_class, sizes):
    data = make_labelled([0, 1, 2] * per_class)
    split = Splitter(data, None, 0).split(0.1, 0.2)
    assert [np.bincount(data.labels[part]).tolist() for part in parts_of(split)] == [[size] * 3 for size in sizes]


def test_a_seed_always_gives_this_split():
    """Published figures are reproduced from a seed, so these numbers must never change."""
    data = make_labelled([0, 1] * 10)
    tested = [Splitter(data, None, seed).split(0.1, 0.2).test.tolist() for seed in (0, 1)]
    assert tested == [[0, 9, 16, 17], [2, 12, 15, 19]]


def test_the_order_of_the_files_does_not_matter():
    data = make_labelled([0, 1] * 20)
    back = data.subset(np.arange(40)[::-1])
    tested = [{each.paths[index] for index in Splitter(each, None, 3).split(0.1, 0.2).test} for each in (data, back)]
    assert tested[0] == tested[1]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 11)), min_size=20, max_size=80), st.integers(0, 99))
def test_groups_stay_whole_and_training_has_every_class(tiles, seed):
    labels, groups = map(np.array, zip(*tiles, strict=True))
    data = make_labelled(labels, groups)
    try:
        folds = Splitter(data, None, seed).folds(3, 0.15)
        single = Splitter(data, None, seed).split(0.15, 0.15)
    except InputError:
        assert min(len(set(groups[labels == label])) for label in set(labels)) < 4
        return
    assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(len(data)))
    for split in (single, *folds):
        assert sorted(np.concatenate(parts_of(split))) == list(range(len(data)))
        assert sum(len(set(groups[part])) for part in parts_of(split)) == len(set(groups))
        assert set(labels[split.train]) == set(labels)
        assert all(map(len, parts_of(split)))


def test_a_class_of_one_group_goes_to_training_and_is_named():
    data = make_labelled([0] * 8 + [1], range(9))
    split = Splitter(data, None, 0).split(0.2, 0.2)
    assert 8 in split.train
    assert "The test part has no tiles of c1." in split.notes
    with pytest.raises(InputError, match="all tiles of c1 fall in one fold"):
        Splitter(data, None, 0).folds(3, 0.2)


def test_too_few_groups_are_refused_unless_they_are_ignored():
    data = make_labelled([0, 1] * 10, [0] * 10 + [1] * 10)
    with pytest.raises(InputError, match="three slides or patients"):
        Splitter(data, None, 0).split(0.1, 0.2)
    split = Splitter(data, None, 0, by_group=False).split(0.1, 0.2)
    assert "split is by tile" in split.notes[-1]


@pytest.mark.parametrize("guard", [True, False])
def test_copies_stay_on_one_side(guard):
    tiles = np.concatenate([np.rot90(noise(20), turn, (1, 2)) for turn in range(4)])
    split = Splitter(make_labelled([0, 1] * 40), find_copies(tiles) if guard else None, 0).split(0.2, 0.2)
    assert (sum(len(set(part % 20)) for part in parts_of(split)) == 20) == guard
    assert ("80 tiles in 20 sets" if guard else "was off") in split.notes[0]


def test_a_ready_made_test_part_is_kept_and_its_copies_leave_training():
    tiles = noise(24)
    tiles[0] = np.fliplr(tiles[20])
    data = make_labelled([0, 1] * 12, parts=["train"] * 20 + ["test"] * 4)
    split = Splitter(data, find_copies(tiles), 0).split(0.2, 0.5)
    assert split.test.tolist() == [20, 21, 22, 23]
    assert sorted([*split.train, *split.validation]) == list(range(1, 20))
    assert len(split.validation) == 4
    assert any("were left out" in note for note in split.notes)


def test_ready_made_parts_that_share_every_group_are_refused():
    data = make_labelled([0, 1] * 4, ["one"] * 8, ["train"] * 6 + ["test"] * 2)
    with pytest.raises(InputError, match=r"train part has no tiles of c0, c1.*shares a slide"):
        Splitter(data, None, 0).split(0.2, 0.2)


@pytest.mark.parametrize(("validation", "test"), [(0.5, 0.5), (-0.1, 0.2), (float("nan"), 0.1)])
def test_impossible_shares(validation, test):
    with pytest.raises(UsageError, match="shares"):
        Splitter(make_labelled([0, 1] * 9), None, 0).split(validation, test)
