import numpy as np
import openpyxl
import pandas as pd
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from histovote.data.labelled import read_labelled
from histovote.data.tile_table import labels_csv
from histovote.errors import InputError, UsageError
from histovote.slides.cohort.tables import pair_slides, read_patients
from histovote.spreadsheet import cell, from_cell
from tests.data.test_labelled import labels_of, touch, write


def workbook(path, rows, merged=None):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("data")
    for row in rows:
        sheet.append(row)
    if merged:
        sheet.merge_cells(merged)
    book.save(path)
    return path


def test_a_workbook_as_people_make_it(tmp_path):
    rows = [["My study"], [], [None, "Patient", "Slide", "Age", "Block"]]
    rows += [[None, "001", "007", 61, "A"], [None, None, 7, 61, "B"], [None, "01", "07", 70.5, None]]
    patients, columns = read_patients(workbook(tmp_path / "t.xlsx", rows, merged="B4:B5"))
    assert patients == {"007": "001", "7": "001", "07": "01"}
    assert columns == {"001": {"Age": "61", "Block": "A; B"}, "01": {"Age": "70.5", "Block": ""}}


def test_a_damaged_workbook_names_the_file(tmp_path):
    with pytest.raises(InputError, match=r"Can't read .*t\.xlsx"):
        read_patients(write(tmp_path, "slide,patient", "t.xlsx"))


def test_a_workbook_in_a_folder_labels_its_tiles(tmp_path):
    workbook(touch(tmp_path, "x/1.png", "x/2.png") / "grades.xlsx", [["name", "grade"], [1, 3], [2, 4]])
    assert labels_of(read_labelled(tmp_path)) == {"x/1.png": "3", "x/2.png": "4"}


def test_a_data_frame_is_read_like_its_file(tmp_path):
    paths = [touch(tmp_path, name) / name for name in ("1.png", "2.png")]
    frame = pd.DataFrame({"path": paths, "label": pd.Categorical([3.0, 4.0]), "case": ["001", "01"]})
    data = read_labelled(frame.assign(mpp=[0.5, np.nan]).set_index("path"))
    assert (data.paths, data.classes, data.groups, data.mpp) == (tuple(paths), ("3", "4"), ("001", "01"), (0.5, None))
    with pytest.raises(InputError, match="the data frame, line 2: the label is empty"):
        read_labelled(frame.assign(label=["a", pd.NA]))
    with pytest.raises(UsageError, match="not list"):
        read_patients(["a"])


@given(st.text("'+= a\t"))
@settings(derandomize=True)
def test_escaped_text_is_read_back(text):
    assert from_cell(cell(text)) == text


@pytest.mark.parametrize("labels", [["1 tumor", "tumor"], ["'+ve", "+ve", "-ve"], ["nan", "na", "?"], ["a", "b"]])
def test_exported_labels_are_read_back_as_the_same_classes(tmp_path, labels):
    rows = [[f"tiles/{number}.png", label] for number, label in enumerate(labels)]
    write(touch(tmp_path, *dict(rows)), labels_csv(["path", "label"], rows), "labels.csv")
    assert labels_of(read_labelled(tmp_path)) == dict(rows)


@pytest.mark.parametrize("text", ["slide,label\na,x", "file,label\na,x", "path,label\nb.svs,x", "file,label\nb.h5,x"])
def test_a_table_of_slides_points_to_slide_models(tmp_path, text):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((600, 600, 3), np.uint8), tile=(256, 256))
    with pytest.raises(InputError, match="with slides= and target="):
        read_labelled(write(tmp_path, text))


def test_class_folders_of_slides_point_there_too_and_tiled_tiles_do_not(tmp_path):
    with pytest.raises(InputError, match="with slides= and target="):
        read_labelled(touch(tmp_path, "x/a.svs", "y/b.svs"))
    tifffile.imwrite(tmp_path / "x/a.tif", np.zeros((512, 512, 3), np.uint8), tile=(256, 256))
    assert read_labelled(tmp_path).names() == ["x/a.tif"]


@pytest.mark.parametrize(("name", "count"), [("patients.xlsx", 2), ("feature_files.csv", 5)])
def test_real_tables(real_data, name, count):
    folder = real_data.parent / "faults/tables"
    paired = pair_slides(read_patients(folder / name)[0], {p.name: str(p) for p in (folder / "slides").iterdir()})
    assert not paired.unmatched and not paired.problems
    assert {"001", "01"} <= set(paired.values.values()) and len(set(paired.values.values())) >= count
