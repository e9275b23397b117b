import json
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from histovote.errors import ModelError, NotFoundError, UsageError
from histovote.registry import Registry
from histovote.registry.version import parse_ref
from tests.synthetic import make_tile


def named(card, name):
    return card.model_copy(update={"name": name})


def test_only_the_first_version_becomes_the_default(empty, draft):
    assert [str(empty.publish(*draft)) for _ in range(2)] == ["toy@1", "toy@2"]
    assert empty.aliases("toy") == {"default": 1}
    with empty.load("toy@2", "cpu") as model:
        assert model.card.version == 2
        assert model.predict([make_tile("stroma")])[0].label == "stroma"


@pytest.mark.parametrize(("ref", "number"), [("toy", 1), ("toy@default", 1), ("toy@2", 2), ("toy@next", 2)])
def test_references(registry, draft, ref, number):
    registry.publish(*draft)
    registry.set_alias("toy", "next", 2)
    assert registry.resolve(ref).folder == registry.root / "toy" / str(number)


@pytest.mark.parametrize(
    ("ref", "hint"),
    [("other", "Models: toy"), ("toy@7", "Versions: 1"), ("toy@prod", "Aliases: default")]
    + [(ref, "name@3") for ref in ["", "toy@", "toy@0", "toy@01", "toy@1@1", "../toy", "toy/1", "toy\n", "toy@²"]],
)
def test_a_wrong_reference_says_what_would_be_right(registry, ref, hint):
    with pytest.raises(NotFoundError, match=hint):
        registry.resolve(ref)


@given(st.text("a1.@/\\: \n\0-", max_size=8) | st.text())
def test_no_reference_leaves_the_registry(ref):
    try:
        name, _ = parse_ref(ref)
    except NotFoundError:
        return
    assert name[0].isalnum() and not set(name) & set("/\\:\0\n")


@pytest.mark.parametrize("name", ["../x", "/x", "a/b", "a\\b", ".runs", "a.", "a b", "a@1", "nul", "COM1.x", "x" * 65])
def test_bad_names_write_nothing(empty, draft, name):
    with pytest.raises(UsageError, match="can't name a model"):
        empty.publish(draft[0], named(draft[1], name))
    assert not empty.root.exists()


def test_names_must_differ_by_more_than_case(registry):
    with pytest.raises(UsageError, match="only in case"):
        registry.check_publishable("Toy")


@pytest.mark.parametrize("alias", ["2", "", "a@b", "../a"])
def test_bad_aliases(registry, alias):
    with pytest.raises(UsageError, match="can't be an alias"):
        registry.set_alias("toy", alias, 1)


def test_an_alias_will_not_move_to_a_corrupt_version(registry, draft):
    graph = registry.publish(*draft).folder / "small.onnx"
    graph.write_bytes(graph.read_bytes()[:-9])
    with pytest.raises(ModelError, match=r"small\.onnx"):
        registry.set_alias("toy", "default", 2)
    assert registry.resolve("toy").number == 1


def test_remove_spares_aliased_versions(registry, draft):
    registry.publish(*draft)
    registry.set_alias("toy", "next", 2)
    for ref in ("toy", "toy@1", "toy@2"):
        with pytest.raises(UsageError, match="has the alias"):
            registry.remove(ref)
    with pytest.raises(UsageError, match="Move it instead"):
        registry.remove_alias("toy", "default")
    registry.remove_alias("toy", "next")
    assert not registry.remove("toy@2").folder.exists()


def test_numbers_are_never_reused(registry, draft):
    registry.remove(str(registry.publish(*draft)))
    shutil.rmtree(registry.publish(*draft).folder)
    assert registry.publish(*draft).number == 4
    registry.remove_model("toy")
    assert registry.names() == []
    assert registry.publish(*draft) == registry.resolve("toy") == registry.resolve("toy@5")


def test_a_failed_publish_leaves_no_trace(empty, draft):
    folder, card = draft
    with pytest.raises(ModelError, match="2 classes"):
        empty.publish(folder, card.model_copy(update={"classes": ["a", "b"]}))
    assert [path.name for path in empty.root.iterdir() if path.suffix != ".lock"] == []
    assert empty.publish(folder, card).number == 1


def test_reading_creates_nothing(empty):
    assert empty.names() == []
    assert not empty.root.exists()


def test_other_things_in_the_folder_are_not_models(registry):
    for folder in (".runs/1", "notes/drafts", "toy/2.partial", "lost+found/1"):
        (registry.root / folder).mkdir(parents=True)
    (registry.root / "README").touch()
    assert registry.names() == ["toy"]
    assert [version.number for version in registry.versions("toy")] == [1]


def test_a_copied_folder_does_not_answer_under_the_wrong_number(registry):
    shutil.copytree(registry.root / "toy/1", registry.root / "toy/2")
    with pytest.raises(ModelError, match="holds the card of toy@1"):
        registry.load("toy@2")


@pytest.mark.parametrize("text", ["", "[]", '{"aliases": {"default": "../1"}}'])
def test_a_damaged_index_is_never_overwritten(registry, draft, text):
    index = registry.root / "toy/index.json"
    index.write_text(text)
    for action in (lambda: registry.resolve("toy"), lambda: registry.publish(*draft)):
        with pytest.raises(ModelError, match=r"index\.json"):
            action()
    assert index.read_text() == text
    assert registry.resolve("toy@1").number == 1


def test_the_index_is_as_documented_and_keeps_unknown_keys(registry, draft):
    index = registry.root / "toy/index.json"
    index.write_text('{"aliases": {"default": 1}, "issued": [1, 2], "later": true}')
    registry.publish(*draft)
    assert json.loads(index.read_text()) == {"aliases": {"default": 1}, "issued": [1, 2, 3], "later": True}


def test_bundled_models_are_visible_and_read_only(empty, draft, bundled, tmp_path):
    shutil.copytree(Registry(tmp_path / "scratch").publish(*draft).folder.parent, bundled / "toy")
    assert empty.names() == ["toy"]
    assert empty.resolve("toy").folder == bundled / "toy/1"
    for change in (
        lambda: empty.publish(*draft),
        lambda: empty.check_publishable("TOY"),
        lambda: empty.set_alias("toy", "mine", 1),
        lambda: empty.remove("toy@1"),
        lambda: empty.remove_model("toy"),
    ):
        with pytest.raises(UsageError, match="bundled"):
            change()


def test_a_users_model_outlives_a_later_bundled_namesake(registry, draft, bundled):
    shutil.copytree(registry.root / "toy", bundled / "toy")
    assert registry.resolve("toy").folder == registry.root / "toy/1"
    assert registry.publish(*draft).number == 2


def test_an_unreadable_registry_names_the_cause_and_hides_no_bundled_model(registry, bundled, tmp_path):
    shutil.copytree(registry.root / "toy", bundled / "toy")
    (tmp_path / "loop").symlink_to("loop")
    unreadable = Registry(tmp_path / "loop")
    assert unreadable.resolve("toy").folder == bundled / "toy/1"
    with pytest.raises(ModelError, match="Can't read the registry's folder 'lab'"):
        unreadable.resolve("lab")


def test_the_variable_names_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HISTOVOTE_REGISTRY", str(tmp_path))
    assert Registry().root == tmp_path
    monkeypatch.delenv("HISTOVOTE_REGISTRY")
    assert Registry().root.parts[-2:] == ("histovote", "registry")


def test_private_drafts_are_published_for_all_to_read(empty, draft):
    for path in (draft[0], *draft[0].iterdir()):
        path.chmod(0o700)
    before = os.umask(0o022)
    try:
        empty.publish(*draft)
    finally:
        os.umask(before)
    for path in (empty.root, *empty.root.rglob("*")):
        assert path.stat().st_mode & 0o777 == (0o755 if path.is_dir() else 0o644), path


@pytest.mark.parametrize("exists", [False, True])
def test_a_missing_model_blames_a_missing_registry(tmp_path, exists):
    with pytest.raises(NotFoundError) as raised:
        Registry(tmp_path if exists else tmp_path / "mistyped").resolve("lab")
    assert ("check registry=" in raised.value.message) != exists
    assert str(tmp_path) not in raised.value.message
