import sys

import pytest

from histovote.errors import InputError
from histovote.imaging.files import find_images


def test_images_are_found_in_order_and_junk_is_not(tmp_path):
    images = ["a/1.PNG", "a/deep/2.ome.tif", "b.jpeg"]
    junk = ["a/._1.PNG", "a/Thumbs.db", ".DS_Store", "__MACOSX/a/1.PNG", ".cache/3.png", "@eaDir/4.jpg", "notes.txt"]
    for name in reversed(images + junk):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert find_images(tmp_path) == [tmp_path / name for name in images]


@pytest.mark.skipif(sys.platform == "win32", reason="links need privileges")
def test_links_are_followed_but_not_in_circles(tmp_path):
    for name in ("store", "data"):
        (tmp_path / name).mkdir()
    (tmp_path / "store/1.png").touch()
    (tmp_path / "data/tumor").symlink_to(tmp_path / "store")
    (tmp_path / "store/back").symlink_to(tmp_path / "data")
    assert find_images(tmp_path / "data") == [tmp_path / "data/tumor/1.png"]


def test_a_missing_folder_is_an_error(tmp_path):
    with pytest.raises(InputError, match="can't be read"):
        find_images(tmp_path / "gone")
