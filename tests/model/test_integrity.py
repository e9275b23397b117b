import hashlib
import shutil

import numpy as np
import pytest

from histovote.errors import ModelError
from histovote.files import hash_file
from histovote.model.card import read_card, write_card
from histovote.model.integrity import TOLERANCES, deviation, seal, self_test_tiles
from histovote.model.model import Model
from tests.synthetic import write_version


def refusal(folder):
    with pytest.raises(ModelError) as caught:
        Model.open(folder, "cpu")
    return caught.value


def test_the_self_test_tiles_of_format_1_never_change():
    assert hashlib.sha256(self_test_tiles(150).tobytes()).hexdigest()[:16] == "f6d3d7406cbe110b"


def test_sealing_hashes_every_file_and_the_digest_is_the_cards(tmp_path):
    (tmp_path / "report").mkdir()
    (tmp_path / "report" / "notes.txt").write_text("notes")
    card = write_version(tmp_path)
    assert card == read_card(tmp_path)
    assert card.files["report/notes.txt"] == hashlib.sha256(b"notes").hexdigest()
    assert set(card.files) == {"report/notes.txt", *card.run_files}
    assert Model.open(tmp_path, "cpu").digest == f"sha256:{hash_file(tmp_path / 'card.json')}"


@pytest.mark.parametrize("name", ["medium.onnx", "trust.npz"])
def test_a_changed_or_missing_file_is_named(tmp_path, name):
    write_version(tmp_path)
    data = bytearray((tmp_path / name).read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / name).write_bytes(data)
    assert (refusal(tmp_path).code, name in refusal(tmp_path).message) == ("corrupt_file", True)
    (tmp_path / name).unlink()
    assert (refusal(tmp_path).code, name in refusal(tmp_path).message) == ("missing_file", True)


def test_a_graph_without_a_hash_is_refused(tmp_path):
    card = write_version(tmp_path)
    write_card(tmp_path, card.model_copy(update={"files": {}}))
    assert "no hash for small.onnx" in refusal(tmp_path).message


def test_the_self_test_catches_a_wrong_graph_whose_hash_is_right(tmp_path):
    card = write_version(tmp_path)
    shutil.copyfile(tmp_path / "small.onnx", tmp_path / "large.onnx")
    write_card(tmp_path, card.model_copy(update={"files": card.files | {"large.onnx": card.files["small.onnx"]}}))
    assert refusal(tmp_path).code == "self_test_failed"
    assert "large" in refusal(tmp_path).message


def test_graphs_that_agree_on_a_sure_class_still_differ():
    first, second = (np.array([[0.999, *rest]], np.float32) for rest in ([1e-3, 1e-5], [1e-5, 1e-3]))
    assert deviation(first, second) > max(TOLERANCES.values())
    assert deviation(first * [1, 1.05, 0.95], first) < min(TOLERANCES.values())


def test_sealing_refuses_graphs_that_do_not_fit_the_classes(tmp_path):
    card = write_version(tmp_path)
    with pytest.raises(ModelError, match="over 2 classes"):
        seal(tmp_path, card.model_copy(update={"classes": ["a", "b"]}))


@pytest.mark.parametrize("arrays", [{"0": np.zeros((3, 4))}, {"9": np.zeros((17, 4))}, {"x": np.zeros(1)}, {}])
def test_probes_that_do_not_fit_the_members_are_refused_at_load(tmp_path, arrays):
    card = write_version(tmp_path)
    np.savez(tmp_path / "trust.npz", **arrays)
    seal(tmp_path, card)
    assert "trust.npz" in refusal(tmp_path).message
