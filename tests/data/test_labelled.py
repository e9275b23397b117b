import pytest

from histovote.data.class_names import class_name
from histovote.data.labelled import read_labelled
from histovote.errors import InputError, UsageError


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def labels_of(data):
    return {name: data.classes[label] for name, label in zip(data.names(), data.labels, strict=True)}


def write(root, text, name="tiles.csv", encoding="utf-8"):
    (root / name).write_bytes(text.encode(encoding))
    return root / name


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("01_TUMOR", "tumor"),
        ("2 - Normal  Mucosa", "normal mucosa"),
        ("3.stroma", "stroma"),
        ("Ne\u0301crose", "n\u00e9crose"),
        *((same, same) for same in ("3", "3+4", "3-4", "3_4", "0.5", "10x", "grade3")),
    ],
)
def test_class_names(spelling, name):
    assert class_name(spelling) == name


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        (["10_a", "2_b", "c"], ("b", "a", "c")),
        (["10", "9", "0"], ("0", "9", "10")),
        (["4+3", "3+4", "Benign"], ("3+4", "4+3", "benign")),
        (["1_grade", "2_GRADE", "3_other"], ("1_grade", "2_grade", "other")),
        (["01_TUMOR", "tumor", "stroma"], ("tumor", "stroma")),
    ],
)
def test_class_order_and_clashes(tmp_path, folders, classes):
    data = read_labelled(touch(tmp_path, *(f"{folder}/a.png" for folder in folders)))
    assert data.classes == classes
    assert bool(data.notes) == (folders[0] in ("1_grade", "01_TUMOR"))


def test_folders_as_people_keep_them(tmp_path):
    junk = [".DS_Store", "a/Thumbs.db", "a/._1.png", "__MACOSX/a/1.png", ".ipynb_checkpoints/1.png", "notes/read.txt"]
    data = read_labelled(touch(tmp_path, "a/1.PNG", "a/slide 1/deep/2.Tif", "b/3.JPG", "overview.png", *junk))
    assert labels_of(data) == {"a/1.PNG": "a", "a/slide 1/deep/2.Tif": "a", "b/3.JPG": "b"}
    assert "in no class folder" in data.notes[0]


def test_ready_made_parts_match_classes_by_name(tmp_path):
    data = read_labelled(touch(tmp_path, "Train/1_a/1.png", "Train/2_b/2.png", "val/b/3.png", "test/1_b/4.png"))
    assert data.classes == ("a", "b")
    assert data.parts == ("train", "train", "test", "validation")
    assert labels_of(data.part("test")) == {"test/1_b/4.png": "b"}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/a/1.png", "holdout/a/2.png"], "beside other folders"),
        (["1.png"], "in no class folder"),
        (["train/1.png", "test/2.png"], "in no class folder"),
        (["a/notes.txt"], "holds no images"),
        (["a/train/1.png", "a/test/2.png", "b/train/3.png", "b/test/4.png"], None),
    ],
)
def test_other_layouts(tmp_path, names, message):
    if message is None:
        assert read_labelled(touch(tmp_path, *names)).parts == ("test", "train", "test", "train")
        return
    with pytest.raises(InputError, match=message):
        read_labelled(touch(tmp_path, *names))


def test_a_folder_of_one_data_set_is_not_one_class(tmp_path):
    data = read_labelled(touch(tmp_path, "unzipped/a/1.png", "unzipped/b/2.png"))
    assert data.classes == ("unzipped",)
    assert "name that folder" in data.notes[0]


@pytest.mark.parametrize(
    "text",
    [
        "path,label,group,mpp\na/1.png,01_Tumor,s1,0.5\nb/2.png,stroma,s2,0.25\n",
        "\ufeffPath;Label;Group;MPP\r\na\\1.png;01_Tumor;s1;0,5\r\n;;;\r\nb\\2.png;stroma;s2;0,25\r\n",
        'sep=,\nMy tiles,,\n\n,mpp,class,"File name",Slide ID\n0,0.5,01_Tumor,a/1.png,s1\n1,.25, stroma ,./b/2.png,s2',
        "path\tlabel\tgroup\tmpp\ra/1.png\t01_Tumor\ts1\t0.5\rb/2.png\tstroma\ts2\t0.25\rb/2.png\tstroma\ts2\t0.25\r",
    ],
)
def test_csv_as_spreadsheets_save_it(tmp_path, text):
    data = read_labelled(write(tmp_path, text))
    assert labels_of(data) == {"a/1.png": "tumor", "b/2.png": "stroma"}
    assert (data.groups, data.mpp) == (("s1", "s2"), (0.5, 0.25))


def test_csv_without_a_header_keeps_its_first_line(tmp_path):
    data = read_labelled(write(tmp_path, "1.png,a,s1\n2.png,b,s2\n"))
    assert (labels_of(data), data.groups) == ({"1.png": "a", "2.png": "b"}, ("s1", "s2"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\n1.png,a\n2.png,\n", "line 3: the label is empty"),
        ("path,label\n1.png,a\n2.png,#N/A\n", "line 3: the label is '#N/A'"),
        ("path,label\n1.png,a\n1.png,b\n", "line 3: an earlier line"),
        ("path,label\n1,5.png,a\n", "line 2: it has more cells"),
        ('path,label\n1.png,"a\n2.png,b\n', "quote"),
        ("path,label,group\n1.png,a,s\n2.png,b,\n", "1 of 2 tiles have no slide or patient"),
        ("path,label,mpp\n1.png,a,40x\n", "'40x' is no mpp"),
        ("path,label,mpp\n1.png,a,nan\n", "'nan' is no mpp"),
        ("path,label,split\n1.png,a,fold1\n", "'fold1' is not train"),
        ("x,y\n1,2\n", "no header"),
        ("path,label\n", "lists no tiles"),
        ("path,label\n1.png,n\u00e9crose\n", "CSV UTF-8"),
    ],
)
def test_bad_csv_names_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_labelled(write(tmp_path, text, encoding="cp1252"))


def test_labels_csv_gives_groups_to_folders_that_were_tidied_by_hand(tmp_path):
    touch(tmp_path, "a/1.png", "a/2.png", "b/3.png", "b/moved.png")
    lines = ["path,label,group,mpp", "a/1.png,a,s1,0.5", "a/2.png,a,s1,0.5", "b/3.png,b,s2,0.5"]
    write(tmp_path, "\n".join([*lines, "a/moved.png,a,s3,0.5", "a/deleted.png,a,s4,0.5"]), "labels.csv")
    data = read_labelled(tmp_path)
    assert labels_of(data) == {"a/1.png": "a", "a/2.png": "a", "b/3.png": "b", "b/moved.png": "b"}
    assert (data.groups, data.mpp) == (("s1", "s1", "s2", "s3"), (0.5,) * 4)
    assert "labels.csv gives the slides or patients and the scales" in data.notes[0]

    touch(tmp_path, "b/new.png")
    with pytest.raises(InputError, match=r"no slide or patient, such as .*new\.png"):
        read_labelled(tmp_path)
    assert read_labelled(tmp_path, "^(.)").groups == tuple("aabbb")


def test_labels_csv_gives_the_classes_when_folders_do_not(tmp_path):
    write(touch(tmp_path, "slide1/1.png", "slide1/2.png"), "path,label\nslide1/1.png,a\nslide1/2.png,b", "labels.csv")
    assert read_labelled(tmp_path).classes == ("a", "b")


def test_labels_csv_that_contradicts_a_folder_is_refused(tmp_path):
    touch(tmp_path, "a/1.png", "a/2.png", "b/3.png")
    write(tmp_path, "path,label\na/1.png,a\na/2.png,b\nb/3.png,b", "labels.csv")
    with pytest.raises(InputError, match="but its folder says 'a'"):
        read_labelled(tmp_path)


@pytest.mark.parametrize(("regex", "groups"), [(r"p(\d)", ("1", "2")), (r"p\d", ("p1", "p2")), ("^(.)/", ("a", "b"))])
def test_group_by_looks_only_below_the_root(tmp_path, regex, groups):
    assert read_labelled(touch(tmp_path / "p9", "a/p1.png", "b/p2.png"), regex).groups == groups


@pytest.mark.parametrize(("regex", "message"), [("(", "not a regular expression"), ("p1", r"1 of 2 .* b/p2\.png")])
def test_bad_group_by(tmp_path, regex, message):
    with pytest.raises(UsageError, match=message):
        read_labelled(touch(tmp_path, "a/p1.png", "b/p2.png"), regex)


def test_classes_are_matched_by_name(tmp_path):
    data = read_labelled(touch(tmp_path, "MUS/1.png", "NORM/2.png", "stroma/3.png"))
    classes = ["tumor", "stroma", "mucosa"]
    assert data.match(classes, {"MUS": "stroma", "norm": "Mucosa"}).labels.tolist() == [1, 2, 1]
    assert data.subset([2]).match(classes).labels.tolist() == [1]
    with pytest.raises(InputError, match=r"no class 'mus', 'norm'.*mapping="):
        data.match(classes)
    with pytest.raises(UsageError, match="The model has no class 'muscle'"):
        data.match(classes, {"mus": "muscle"})


def test_a_models_classes_may_keep_their_prefixes(tmp_path):
    data = read_labelled(touch(tmp_path, "01_TUMOR/1.png", "02_STROMA/2.png"))
    assert data.match(["02_STROMA", "01_TUMOR"]).labels.tolist() == [1, 0]
    with pytest.raises(InputError, match="no class 'tumor'"):
        data.match(["stroma", "1_tumor", "2_tumor"])
