from copy import copy

import pytest
from tblib import pickling_support

from histovote.errors import InputError


def test_a_copy_keeps_its_option_and_no_traceback_beside_dask():
    pickling_support.install(InputError)  # As importing Dask does.
    with pytest.raises(InputError) as caught:
        raise InputError("no_mpp", "It has no scale.", "tile_mpp")
    fresh = copy(caught.value)
    assert (type(fresh), fresh.__traceback__, fresh.args) == (InputError, None, caught.value.args)
    assert (fresh.code, fresh.message) == ("no_mpp", "It has no scale. Give it with --tile-mpp.")
