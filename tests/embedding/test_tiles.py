import json

import h5py
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import histovote
from histovote.cli.main import main
from histovote.errors import InputError, ModelError, UsageError
from histovote.imaging.resample import resize
from histovote.registry.encoder import write_encoder_record
from tests.registry.networks import SIZE, add_transformer, tokens
from tests.serving import encode
from tests.synthetic import make_tile, write_dataset


def expected(images):
    return tokens(np.stack([resize(np.asarray(image), SIZE, SIZE) for image in images]))[:, 0]


def test_every_kind_of_source_gives_the_whole_images_embedding(models, tmp_path):
    tile = make_tile(size=(40, 70))
    Image.fromarray(tile).save(tmp_path / "a.tif", dpi=(50_000, 20_000))
    with histovote.load_encoder("tiny", models.root) as encoder:
        found = encoder.embed([tile, Image.fromarray(tile), encode(tile), tmp_path / "a.tif"])
        np.testing.assert_allclose(found, expected([tile] * 4), atol=1e-4)
        assert found.dtype == np.float32 and encoder.embed([]).shape == (0, 32) and encoder.embed(tile).shape == (1, 32)
        with pytest.raises(InputError, match="image 1"):
            encoder.embed([tile, b"text"])
        with pytest.raises(InputError, match="as a slide"):
            encoder.embed(np.zeros((4100, 4100, 3), np.uint8))
    with pytest.raises(ModelError, match="closed"):
        encoder.embed(tile)


def test_rows_keep_the_order_of_predict_and_leave_out_bad_files(embed, registry, tmp_path):
    folder = write_dataset(tmp_path / "tiles é", 20)
    (folder / "02_STROMA" / "broken.png").write_bytes(b"text")
    result = embed(folder, "--out", tmp_path / "new" / "out.h5")
    assert result.exit_code == 1 and "broken.png" in result.stderr and "1 of 81" in result.stderr
    words = ["predict", str(folder), "--model", "toy", "--registry", str(registry.root), "--format", "jsonl"]
    rows = map(json.loads, CliRunner().invoke(main, words).stdout.splitlines())
    with h5py.File(tmp_path / "new" / "out.h5") as file:
        paths = list(file["paths"].asstr())
        assert paths == [row["source"] for row in rows if row["status"] == "ok"]
        np.testing.assert_allclose(file["features"], expected(map(Image.open, paths)), atol=1e-4)
        assert file["features"].attrs["encoder"] == "tiny"


def test_a_run_that_embeds_nothing_keeps_the_earlier_file(embed, tmp_path):
    (out := tmp_path / "out.h5").write_bytes(b"earlier")
    result = embed(tmp_path / "missing.png", "--out", out)
    assert result.exit_code == 1 and "No image could be embedded" in result.stderr
    assert out.read_bytes() == b"earlier" and not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_tiles_are_not_taken_for_slides(embed, tmp_path, suffix):
    result = embed(write_dataset(tmp_path / "tiles", 1, suffix=suffix), "--out", tmp_path / "out")
    assert result.exit_code and "give a file as --out" in result.stderr and not (tmp_path / "out").exists()


@pytest.mark.parametrize("words", [["a.svs"], ["a.png", "--tile-mpp", 1]])
def test_slides_are_not_taken_for_tiles(embed, tmp_path, words):
    result = embed(*words, "--out", tmp_path / "out.h5")
    assert result.exit_code == 2 and "give a folder as --out" in result.stderr


def test_the_default_encoder_is_bundled():
    encoder = histovote.load_encoder()
    found = encoder.embed([make_tile("tumor", 150), make_tile("stroma", 150)])
    assert found.shape == (2, encoder.embedding_size) and not np.allclose(*found)


def rewrite_record(encoder, change):
    record = json.loads((encoder.folder / "encoder.json").read_text())
    change(record)
    (encoder.folder / "encoder.json").write_text(json.dumps(record))


@pytest.mark.parametrize(("cosine", "precision"), [(0.9999, "int8"), (0.9992, "float32"), (None, "float32")])
def test_int8_is_used_unasked_only_if_it_kept_the_embeddings(models, tmp_path, cosine, precision):
    encoder = add_transformer(models, tmp_path, "cheap", tiles=write_dataset(tmp_path / "tiles", 2))
    rewrite_record(encoder, lambda record: record["graphs"]["int8"].update(cosine=cosine))
    assert histovote.load_encoder("cheap", models.root, "cpu").precision == precision
    assert histovote.load_encoder("cheap", models.root, "cpu", "int8").precision == "int8"
    with pytest.raises(UsageError, match="no int8"):
        histovote.load_encoder("tiny", models.root, "cpu", "int8")


def test_a_cheaper_precision_that_fails_here_gives_way_to_float32(models, tmp_path):
    encoder = add_transformer(models, tmp_path, "cheap", tiles=write_dataset(tmp_path / "tiles", 2))
    (encoder.folder / "int8.weights").write_bytes(bytes((encoder.folder / "int8.weights").stat().st_size))
    rewrite_record(encoder, lambda record: record["graphs"]["int8"].update(cosine=1))
    with pytest.raises(ModelError, match="does not match its hash"):
        histovote.load_encoder("cheap", models.root, "cpu")
    write_encoder_record(encoder.folder, models.encoders.get("cheap").record)
    assert histovote.load_encoder("cheap", models.root, "cpu").precision == "float32"
    rewrite_record(encoder, lambda record: record["expected"].reverse())
    with pytest.raises(ModelError, match="when it was added"):
        histovote.load_encoder("cheap", models.root, "cpu")
