import subprocess
import sys

import pytest

from histovote.files import replacing


def test_two_writers_of_one_file_each_publish_their_own(tmp_path):
    path = tmp_path / ("x" * 255)
    with replacing(path) as first:
        first.write_text("first")
        with replacing(path) as second:
            second.write_text("second")
        assert path.read_text() == "second"
    assert path.read_text() == "first" and list(tmp_path.iterdir()) == [path]


def test_the_next_writer_removes_what_a_killed_one_left(tmp_path):
    code = (
        "import os, pathlib, sys; from histovote.files import replacing\n"
        "with replacing(pathlib.Path(sys.argv[1])) as file: file.write_text('half'); os._exit(1)"
    )
    subprocess.run([sys.executable, "-c", code, path := tmp_path / "a[1].h5"], check=False)
    assert list(tmp_path.iterdir()) and not path.exists()
    with replacing(path) as file:
        file.write_text("whole")
    assert list(tmp_path.iterdir()) == [path]


def test_a_folder_that_was_deleted_is_not_made_again(tmp_path):
    with pytest.raises(FileNotFoundError), replacing(tmp_path / "gone/a"):
        pass
    assert not list(tmp_path.iterdir())
