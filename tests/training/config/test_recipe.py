import pytest
from click.testing import CliRunner

from histovote.cli.main import main
from histovote.errors import UsageError
from histovote_train.config import load_recipe, recipe_names

TEXT = """
rate = 0.5
[augment]
flips = true
[members.a]
backbone = "resnet18"
[members.b]
backbone = "vgg16"
rate = 0.25
augment.warp = 1
"""


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text(TEXT)
    return path


def test_members_inherit_what_they_dont_set(file):
    a, b = load_recipe(file).members.values()
    assert (a.rate, a.augment.flips, a.augment.warp) == (0.5, True, 0)
    assert (b.rate, b.augment.flips, b.augment.warp) == (0.25, True, 1)


@pytest.mark.parametrize(
    ("change", "rates"),
    [("rate=0.1", [0.1, 0.1]), (" rate = 1e-1 ", [0.1, 0.1]), ("members.a.rate=0.1", [0.1, 0.25]), ("only=b", [0.25])],
)
def test_a_change_reaches_the_members_that_it_names(file, change, rates):
    assert [member.rate for member in load_recipe(file, [change]).members.values()] == rates


@pytest.mark.parametrize(
    ("text", "value"),
    [("C:\\lab\\w.safetensors", "C:\\lab\\w.safetensors"), ("'a b'", "a b"), ("a=b", "a=b"), ("a # b", "a # b")],
)
def test_text_needs_no_quotes(file, text, value):
    assert load_recipe(file, [f"weights={text}"]).members["a"].weights == value


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("epoch=3", "epoch: no such setting. Did you mean epochs"),
        ("tilesize=96", "Did you mean tile_size"),
        ("validation=0.2", "Did you mean split.validation"),
        ("zebra=1", r"no such setting\.$"),
        ("augment.wrap=1", "augment.wrap: no such setting"),
        ("rate=0,001", "'0,001'"),
        ("epochs=0", "greater than 0"),
        ("members.c.rate=1", "no member 'c'"),
        ("only=a,c", "no member 'c'"),
        ("members=a", "only=a"),
        ("rate", "KEY=VALUE"),
    ],
)
def test_a_wrong_change_is_named(file, change, cause):
    with pytest.raises(UsageError, match=cause):
        load_recipe(file, [change])


def test_a_file_saved_by_notepad_reads_the_same(file, tmp_path):
    saved = tmp_path / "notepad.toml"
    saved.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_recipe(saved) == load_recipe(file)


@pytest.mark.parametrize(
    ("content", "cause"), [(b"rate = = 1", "line 1"), (TEXT.encode("utf-16"), "UTF-8"), (b"rate = 1", "members")]
)
def test_a_broken_file_is_named(file, content, cause):
    file.write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        load_recipe(file)


@pytest.mark.parametrize("name", recipe_names())
def test_a_printed_recipe_is_the_recipe(name, tmp_path):
    (tmp_path / "copy.toml").write_text(CliRunner().invoke(main, ["recipes", name]).stdout, encoding="utf-8")
    assert load_recipe(tmp_path / "copy.toml") == load_recipe(name)


def test_the_list_has_every_recipe_and_its_paper():
    listed = CliRunner().invoke(main, ["recipes"]).stdout
    assert recipe_names() == ["deep", "deepcon", "default", "ecnet", "ecnn", "finetune", "hve"]
    assert all(name in listed for name in recipe_names())
    assert listed.count("Paper:") == 5
