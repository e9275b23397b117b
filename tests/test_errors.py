from copy import copy

import pytest
from tblib import pickling_support

from histovote.errors import InputError, command_line


def test_a_copy_keeps_its_option_and_no_traceback_beside_dask():
    pickling_support.install(InputError)  # As importing Dask does.
    with pytest.raises(InputError) as caught:
        raise InputError("no_mpp", "It has no scale.", "tile_mpp")
    fresh = copy(caught.value)
    assert (type(fresh), fresh.__traceback__, fresh.args) == (InputError, None, caught.value.args)
    assert (fresh.code, fresh.message) == ("no_mpp", "It has no scale. Give it with tile_mpp=.")


@pytest.mark.parametrize(("option", "flag"), [("tile_mpp", "--tile-mpp"), ("mapping", "--map")])
def test_an_option_is_a_keyword_in_python_and_a_flag_in_a_command(option, flag):
    error = InputError("bad_option", "It is missing.", option)
    with command_line():
        assert str(error) == f"It is missing. Give it with {flag}."
        with command_line(active=False):
            assert f"{option}=" in error.message
        assert flag in error.message
    assert str(error) == f"It is missing. Give it with {option}=."
