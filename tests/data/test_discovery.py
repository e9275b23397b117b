import numpy as np
import pytest
from PIL import Image

from histovote.data.labelled import read_labelled
from histovote.errors import InputError, UsageError
from tests.data.test_labelled import labels_of, touch, write
from tests.synthetic import make_tile

TABLE = "patient ID,name,grade\nP1,a.1,2\np1,B,2\nP2,c,0\n"
IMAGES = ("images/x/a.1.png", "images/x/b.JPG", "images/y/deep/c.tif")


def save(path, pixels, mode="RGB"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).convert(mode).save(path)


@pytest.mark.parametrize(
    ("tile", "mask", "mode", "glob"),
    [
        ("{}/image/1.png", "{}/label/1.png", "L", "*/label/*"),
        ("{}/image/1.png", "{}/label/1.png", "RGB", "*/label/*"),
        ("{}/1.png", "{}/1_mask.jpg", "RGB", "*_mask.*"),
        ("{}/1.png", "Masks/{}.png", "P", "*/Masks/*"),
        ("train/{}/1.png", "GT_01/{}/1.png", "1", "*/GT_*/*"),
    ],
)
def test_masks_are_named_once_with_the_option_that_leaves_them_out(tmp_path, tile, mask, mode, glob):
    shape = np.zeros((64, 64, 3), np.uint8)
    shape[16:48, 10:30] = (255, 200, 0)
    for grade in ("low", "high"):
        save(tmp_path / tile.format(grade), make_tile("tumor"))
        save(tmp_path / mask.format(grade), shape, mode)
    with pytest.raises(InputError, match="2 of 4 images look like masks") as caught:
        read_labelled(tmp_path)
    assert caught.value.message.endswith(f"exclude= '{glob}'")
    assert labels_of(read_labelled(tmp_path, exclude=[glob])) == {tile.format(name): name for name in ("low", "high")}


def test_tissue_and_glass_are_not_masks(tmp_path):
    save(tmp_path / "label 1/1.png", make_tile("tumor"))
    save(tmp_path / "label 2/1.png", np.full((64, 64, 3), 255, np.uint8))
    save(tmp_path / "empty/1.png", np.full((64, 64, 3), 255, np.uint8))
    assert len(read_labelled(tmp_path)) == 3


@pytest.mark.parametrize("glob", ["*/old/*", "old", "a/old/", "./a/old", "a\\old\\*", "2.png", "*2*"])
def test_exclude_as_people_type_it(tmp_path, glob):
    touch(tmp_path, "a/1.png", "a/old/2.png", "bold/3.png")
    table = write(tmp_path, "path,label\na/1.png,a\na/old/2.png,a\nbold/3.png,bold")
    for place in (tmp_path, table):
        assert read_labelled(place, exclude=[glob]).names() == ["a/1.png", "bold/3.png"]
        with pytest.raises(InputError, match="leaves none"):
            read_labelled(place, exclude=["*.png"])


@pytest.mark.parametrize(("name", "give_folder"), [("labels.csv", True), ("Grades.CSV", True), ("grades.csv", False)])
def test_names_without_folder_or_suffix(tmp_path, name, give_folder):
    table = write(touch(tmp_path, *IMAGES), TABLE, name)
    data = read_labelled(tmp_path if give_folder else table)
    assert (labels_of(data), data.groups) == (dict(zip(IMAGES, "220", strict=True)), ("P1", "P1", "P2"))


def test_a_shared_name_is_settled_by_its_folder_or_refused(tmp_path):
    table = write(touch(tmp_path, "p1/1.png", "p2/1.png"), "name,class,Patient No.\n1,a,p2\n1,b,p1")
    assert labels_of(read_labelled(table)) == {"p2/1.png": "a", "p1/1.png": "b"}
    with pytest.raises(InputError, match="line 2: the name fits both"):
        read_labelled(write(tmp_path, "name,class\n1,a"))
    assert read_labelled(table, exclude=["p1"]).names() == ["p2/1.png"]


def test_a_name_that_fits_no_image_is_kept_to_be_reported(tmp_path):
    assert read_labelled(write(touch(tmp_path, "b/1.png"), "path,label\na/1.png,a")).names() == ["a/1.png"]


def test_a_models_answers_are_not_taken_for_labels(tmp_path):
    write(touch(tmp_path, "a/1.png", "b/2.png"), "path,verdict,label\na/1.png,confident,x\nb/2.png,confident,y")
    write(tmp_path, "id,grade,diagnosis\nP7,x,y", "patients.csv")
    assert read_labelled(tmp_path).classes == ("a", "b")


@pytest.mark.parametrize("give_folder", [False, True])
def test_ambiguous_columns_name_the_option(tmp_path, give_folder):
    table = write(touch(tmp_path, "x/1.png", "y/2.png"), "name,ISUP grade,diagnosis,donor\n1,3,cancer,d\n2,0,benign,e")
    place = tmp_path if give_folder else table
    with pytest.raises(InputError, match=r"'ISUP grade' or 'diagnosis'.*columns=, as label=HEADER"):
        read_labelled(place)
    data = read_labelled(place, columns={"label": "isup_grade", "group": ""})
    assert (data.classes, data.groups) == (("0", "3"), None)
    with pytest.raises(InputError, match=r"a column 'stage'\. Its columns are 'name'"):
        read_labelled(place, columns={"label": "stage"})
    with pytest.raises(UsageError, match="no role 'grade'"):
        read_labelled(place, columns={"grade": "diagnosis"})


def test_many_lines_with_one_fault_make_one_message(tmp_path):
    with pytest.raises(InputError, match=r"line 2: the label is empty.* 40 lines have this fault"):
        read_labelled(write(tmp_path, "path,label\n" + "".join(f"{number}.png,\n" for number in range(40))))


def test_grades_put_the_classes_in_order(tmp_path):
    touch(tmp_path, "High/1.png", "Low/2.png", "Normal/3.png")
    data = read_labelled(tmp_path, grades=["normal", "LOW", "middle", "High"])
    assert (data.classes, data.labels.tolist(), data.ordinal) == (("normal", "low", "high"), [2, 1, 0], True)
    assert data.match(["bad", "good", "low"], {"normal": "good", "high": "bad"}).grades == ("good", "low", "bad")
    with pytest.raises(UsageError, match="lacks 'normal'"):
        read_labelled(tmp_path, grades=["low", "high"])


def test_a_name_may_have_lost_its_leading_zeros(tmp_path):
    assert read_labelled(write(touch(tmp_path, "x/007.png", "x/70.png"), "id,label\n7,a")).names() == ["x/007.png"]
