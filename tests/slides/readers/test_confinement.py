import os

import pytest

from histovote.errors import InputError
from histovote.slides.readers.confinement import check_inside


@pytest.fixture
def root(tmp_path):
    (tmp_path / "secret").write_bytes(b"secret")
    (tmp_path / "root" / "a").mkdir(parents=True)
    return tmp_path / "root"


def mirax(root, file="Data0000.dat"):
    (root / "a" / "Slidedat.ini").write_bytes(f"\ufeff[DATAFILE]\r\nFILE_COUNT = 1\r\nFILE_0 = {file}\r\n".encode())
    (root / "a.mrxs").write_bytes(b"\xff\xd8")
    return root / "a.mrxs"


def refused(path, root, code="outside_folder"):
    with pytest.raises(InputError) as caught:
        check_inside(path, root)
    return caught.value.code == code


def test_an_index_may_name_only_files_inside(root):
    check_inside(mirax(root), root)
    assert refused(mirax(root, "../../secret"), root)
    (root / "a" / "a b").symlink_to(root.parent)
    assert refused(mirax(root, r"a\sb/secret"), root)
    (root / "b.vms").write_text(
        "[Virtual Microscope Specimen]\nNoJpegColumns=1\nNoJpegRows=1\nImageFile(0,0)=../secret\n"
    )
    assert refused(root / "b.vms", root)


def test_a_data_folder_may_not_be_a_link_to_outside(root, tmp_path):
    path = mirax(root)
    (root / "a").rename(tmp_path / "moved")
    (root / "a").symlink_to(tmp_path / "moved")
    assert refused(path, root)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="There are no named pipes")
def test_a_pipe_is_not_opened(root):
    os.mkfifo(root / "a" / "pipe")
    assert refused(root / "a" / "pipe", root, "unreadable") and refused(mirax(root, "pipe"), root, "unreadable")


def test_dicom_reads_every_file_beside_it(root, monkeypatch):
    monkeypatch.setattr("openslide.OpenSlide.detect_format", lambda _: "dicom")
    (root / "1.dcm").touch()
    check_inside(root / "1.dcm", root)
    (root / "2").symlink_to(root.parent / "secret")
    assert refused(root / "1.dcm", root)
