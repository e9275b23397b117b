"""Group numbers: one for each tile, shared by those that belong together, such as copies or the tiles of a slide."""

from collections import defaultdict

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from histovote.arrays import Indices


def group_numbers(values: ArrayLike) -> Indices:
    """A number from 0 for each different value."""
    return np.unique(values, return_inverse=True)[1]


def merge_groups(first: Indices, second: Indices) -> Indices:
    """The smallest groups that keep together all that `first` or `second` does."""
    offset = int(first.max()) + 1
    return components(first, second + offset, offset + int(second.max()) + 1)[first]


def components(starts: Indices, ends: Indices, size: int) -> Indices:
    """A number for each of `size` points, shared by those that these links connect."""
    links = coo_array((np.ones(len(starts), bool), (starts, ends)), shape=(size, size))
    return np.asarray(connected_components(links, directed=False)[1], dtype=np.intp)


def group_members(group_of: Indices) -> list[list[int]]:
    """The tiles of each group, in the order of their first tiles."""
    members: dict[int, list[int]] = defaultdict(list)
    for index, group in enumerate(group_of.tolist()):
        members[group].append(index)
    return list(members.values())


def disputed(group_of: Indices, labels: Indices) -> list[list[int]]:
    """The tiles of each group whose labels are not all the same."""
    return [tiles for tiles in group_members(group_of) if len(tiles) > 1 and np.ptp(labels[tiles])]
