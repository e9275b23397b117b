import hashlib
import json
import random
import shutil
import stat
import zipfile

import onnx
import pytest

from histovote.errors import ModelError, UsageError
from histovote.registry import Registry, pack
from histovote.registry.pack import import_pack, write_pack
from tests.registry.test_graphs import keep_weights_in
from tests.synthetic import write_version


@pytest.fixture
def packed(registry, draft, tmp_path):
    """A pack of toy@2, which has a subfolder."""
    (draft[0] / "report").mkdir()
    (draft[0] / "report/report.html").write_text("<p>Fine.")
    write_pack(registry.publish(*draft), tmp_path / "toy.zip")
    return tmp_path / "toy.zip"


def rezip(path, files=(), edit=None, method=zipfile.ZIP_DEFLATED):
    """Write a pack again with other files (None drops one), and a card whose hashes agree."""
    with zipfile.ZipFile(path) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()} | dict(files)
    card = json.loads(contents["card.json"])
    if edit:
        card["files"] |= {name: hashlib.sha256(data).hexdigest() for name, data in dict(files).items()}
        edit(card)
        contents["card.json"] = json.dumps(card)
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in contents.items():
            if data is not None:
                archive.writestr(name, data)


def refused(registry, path, match):
    with pytest.raises(ModelError, match=match):
        import_pack(registry, path)
    assert registry.names() == []


def test_a_version_arrives_with_its_number_and_digest(registry, empty, packed, tmp_path):
    version = import_pack(empty, packed)
    assert version == empty.resolve("toy") == empty.resolve("toy@2")
    assert version.digest() == registry.resolve("toy@2").digest()
    write_pack(version, tmp_path / "again.zip")
    assert (tmp_path / "again.zip").read_bytes() == packed.read_bytes()


@pytest.mark.parametrize("name", [None, "copy"])
def test_importing_twice_adds_one_version(empty, packed, name):
    assert import_pack(empty, packed, name) == import_pack(empty, packed, name)


def test_a_damaged_copy_is_imported_anew(empty, packed):
    (import_pack(empty, packed).folder / "small.onnx").unlink()
    assert import_pack(empty, packed).number == 3


def test_a_used_number_is_not_taken(empty, packed, tmp_path):
    card = write_version(tmp_path / "other", seed=1, trust=False)
    empty.publish(tmp_path / "other", card)
    empty.remove(str(empty.publish(tmp_path / "other", card)))
    assert import_pack(empty, packed).card().version == 3
    assert empty.aliases("toy") == {"default": 1}


def test_a_bundled_model_needs_a_new_name(registry, empty, packed, bundled):
    shutil.copytree(registry.root / "toy", bundled / "toy")
    with pytest.raises(UsageError, match="another name="):
        import_pack(empty, packed)
    assert import_pack(empty, packed, "mine") == empty.resolve("mine@1")
    assert empty.load("mine").card.name == "mine"


def test_packing_overwrites_only_when_told(registry, packed):
    before = packed.read_bytes()
    with pytest.raises(UsageError, match="exists already"):
        write_pack(registry.resolve("toy"), packed)
    assert packed.read_bytes() == before
    write_pack(registry.resolve("toy"), packed, overwrite=True)
    assert packed.read_bytes() != before


def test_a_corrupt_version_is_not_packed(registry, tmp_path):
    (registry.resolve("toy").folder / "small.onnx").unlink()
    with pytest.raises(ModelError, match=r"small\.onnx"):
        write_pack(registry.resolve("toy"), tmp_path / "toy.zip")
    assert not list(tmp_path.iterdir())


def test_a_pack_may_be_zipped_again(empty, packed):
    rezip(packed, {"report/": b""})
    assert import_pack(empty, packed).number == 2


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("name", ["../../stray", "{}/stray", "a/../../../stray", "..\\stray", "C:stray", "aux.txt"])
def test_no_entry_leaves_the_folder(empty, packed, tmp_path, name, listed):
    rezip(packed, {name.format(tmp_path): b"x"}, edit=dict if listed else None)
    refused(empty, packed, "not a plain path")
    assert not list(tmp_path.rglob("*stray"))


def test_no_name_leaves_the_registry(empty, packed, tmp_path):
    rezip(packed, edit=lambda card: card.update(name="../stray"))
    with pytest.raises(UsageError, match="can't name a model"):
        import_pack(empty, packed)
    assert not (tmp_path / "stray").exists()


def test_no_weights_lie_outside(empty, packed, draft):
    keep_weights_in(draft[0] / "small.onnx", "../../draft/weights.bin")
    rezip(packed, {"small.onnx": (draft[0] / "small.onnx").read_bytes()}, edit=dict)
    refused(empty, packed, "not a plain path")


def test_a_graph_that_the_runtime_refuses(empty, packed, draft):
    graph = onnx.load(draft[0] / "small.onnx")
    graph.opset_import[0].version = 999
    rezip(packed, {"small.onnx": graph.SerializeToString()}, edit=dict)
    refused(empty, packed, "Can't run toy@2")


def test_no_entry_is_a_link(empty, packed):
    link = zipfile.ZipInfo("link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    rezip(packed, {link: b".."})
    refused(empty, packed, "is a link")


@pytest.mark.parametrize(
    ("change", "match"),
    [
        ({"files": {"report/report.html": b"changed"}}, "does not match its hash"),
        ({"files": {"small.onnx": None}}, "lacks 'small.onnx'"),
        ({"files": {"extra": b""}}, "does not list"),
        ({"files": {"small.onnx": b"\xff" * 9}, "edit": dict}, "not an ONNX file"),
        ({"edit": lambda card: card.update(format=99)}, "Upgrade histovote"),
        ({"edit": lambda card: card.update(version=10**9)}, "nine digits"),
        ({"edit": lambda card: card["members"][0]["graphs"]["float32"]["expected"].reverse()}, "self-test"),
        ({"method": zipfile.ZIP_BZIP2}, "not deflated"),
        ({"files": {f"{n}": b"" for n in range(1000)}}, "limit is 1,000"),
        ({"files": {"zeros": bytes(pack.SMALL_BYTES)}}, "20 times its own size"),
    ],
)
def test_a_changed_pack_is_refused(empty, packed, change, match):
    rezip(packed, **change)
    refused(empty, packed, match)


def test_the_size_limit_holds_both_ways(registry, empty, packed, tmp_path, monkeypatch):
    monkeypatch.setattr(pack, "MAX_BYTES", 999)
    refused(empty, packed, "limit is 999")
    with pytest.raises(ModelError, match="limit is 999"):
        write_pack(registry.resolve("toy"), tmp_path / "large.zip")


def test_a_cut_pack_says_so(empty, packed):
    packed.write_bytes(packed.read_bytes()[:-100])
    refused(empty, packed, "cut short")


def test_a_checkpoint_is_told_from_a_pack(empty, tmp_path):
    with zipfile.ZipFile(tmp_path / "net.pt", "w") as archive:
        archive.writestr("net/data.pkl", b"")
    refused(empty, tmp_path / "net.pt", "export it to ONNX")


def test_a_changed_byte_gives_the_same_version_or_a_refusal(registry, empty, packed):
    data, rng = packed.read_bytes(), random.Random(0)
    for place in [*range(40), *rng.sample(range(len(data) - 330, len(data)), 100)]:
        packed.write_bytes(data[:place] + bytes([data[place] ^ rng.randrange(1, 256)]) + data[place + 1 :])
        try:
            version = import_pack(empty, packed)
        except ModelError:
            continue
        assert version.digest() == registry.resolve("toy@2").digest()


def test_a_version_that_borrows_its_files_opens_and_is_packed_and_copied_whole(registry, tmp_path):
    first = registry.resolve("toy")
    second = registry.publish(first.folder, first.card())
    graphs = second.card().graph_files
    for name in graphs:
        (second.folder / name).unlink()
    (second.folder / "borrowed.json").write_text(json.dumps({name: f"1/{name}" for name in graphs}))
    write_pack(second, tmp_path / "toy.zip")
    imported = import_pack(Registry(tmp_path / "other"), tmp_path / "toy.zip")
    for whole in (imported, registry.publish(second.folder, second.card())):
        assert {path.name for path in whole.folder.iterdir()} == {"card.json", *second.card().files}
