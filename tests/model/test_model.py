import io
import itertools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import histovote
from histovote.errors import InputError, NotFoundError, UsageError
from histovote.imaging.stain import fit_target, normalise
from histovote.model.model import Model
from histovote.names import FUSION_RULES
from histovote.runtime import pipeline, streams
from histovote.runtime.tables import join
from tests.synthetic import CLASSES, MEMBERS, make_tile, make_tiles, write_version


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, histovote; print({'numpy', 'onnxruntime', 'pydantic', 'PIL'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_load_finds_a_model_by_reference(registry, monkeypatch):
    assert histovote.load("toy@1", str(registry.root), "cpu").predict(make_tile("stroma"))[0].label == "stroma"
    with pytest.raises(NotFoundError):
        histovote.load("toy")
    monkeypatch.setenv("HISTOVOTE_REGISTRY", str(registry.root))
    assert histovote.load("toy").classes == list(CLASSES)


def test_every_kind_of_source_gives_the_same_answer(model, tmp_path):
    tile, path = make_tile("lympho"), tmp_path / "a.png"
    Image.fromarray(tile).save(path)
    sources = [str(path), path, path.read_bytes(), Image.fromarray(tile), tile]
    together = model.predict(sources)
    assert [result.source for result in together] == [str(path), str(path), None, None, None]
    for result in [*together, *(model.predict(source)[0] for source in sources)]:
        assert result.label == "lympho"
        assert result.probabilities == pytest.approx(together[0].probabilities, abs=1e-5)


@pytest.mark.parametrize("rule", FUSION_RULES)
def test_a_result_holds_every_class_member_and_rule(model, rule):
    result = json.loads(model.predict(make_tile("tumor"), fusion=rule)[0].model_dump_json())
    assert (result["status"], result["verdict"], result["label"]) == ("ok", "confident", "tumor")
    assert result["plausible"] == ["tumor"]
    assert (tuple(result["members"]), tuple(result["fused"])) == (MEMBERS, FUSION_RULES)
    for answer in (result, *result["members"].values(), *result["fused"].values()):
        assert tuple(answer["probabilities"]) == CLASSES
        assert sum(answer["probabilities"].values()) == pytest.approx(1, abs=1e-5)
    assert result["scale"] == {"mpp": 0.5, "source": "assumed", "windows": 1}
    assert [result[key] for key in ("composition", "grid", "reason", "error")] == [None] * 4


def test_a_stack_of_tiles_is_many_images_and_keeps_its_order(model):
    tiles, labels = make_tiles(70)
    results = model.predict(tiles)
    assert [result.index for result in results] == list(range(280))
    assert [result.label for result in results] == [CLASSES[label] for label in labels]


def test_bad_files_cost_the_others_nothing(model, tmp_path):
    results = model.predict([b"text", make_tile("tumor"), tmp_path / "none.png", make_tile("tumor", 8), b""])
    codes = [result.error and result.error.code for result in results]
    assert codes == ["not_an_image", None, "file_not_found", "too_small", "empty"]
    assert results[1].label == "tumor"
    assert model.predict([]) == []


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows such a name")
def test_a_name_that_is_not_utf8_can_be_serialised(model, tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.png")
    Image.fromarray(make_tile()).save(path)
    assert json.loads(model.predict(path)[0].model_dump_json())["source"].endswith("caf\\xe9.png")


@pytest.mark.parametrize("options", [{"fusion": "median"}, {"mpp": 0}, {"mpp": float("nan")}])
def test_a_wrong_option_raises_before_any_work(model, options):
    with pytest.raises(UsageError):
        model.stream([b""], **options)


def test_tiles_of_another_size_are_refused(model):
    with pytest.raises(InputError, match="64,64,3"):
        model.score(make_tiles(1, size=32)[0])


def test_a_stream_reads_only_a_little_ahead(model):
    counter, tile = itertools.count(), make_tile()
    assert len(list(itertools.islice(model.stream(tile for _ in counter), 3))) == 3
    assert next(counter) <= streams.SUBMISSION_TILES * streams._AHEAD


def test_a_generator_may_reuse_its_array_and_close_its_images(model, tmp_path):
    def sources():
        buffer = make_tile()
        for name in CLASSES:
            buffer[:] = make_tile(name)
            yield buffer
            Image.fromarray(buffer).save(tmp_path / "a.png")
            with Image.open(tmp_path / "a.png") as image:
                yield image

    assert [result.label for result in model.stream(sources())] == [name for name in CLASSES for _ in range(2)]


def test_images_that_are_decoded_apart_are_answered_the_same(model, monkeypatch, tmp_path):
    images = [make_tile(name, (192, 256), seed) for seed in range(3) for name in CLASSES]
    for number in range(8):
        Image.fromarray(images[number]).save(tmp_path / f"{number}.bmp")
        images[number] = tmp_path / f"{number}.bmp"
    whole = model.predict(images)
    monkeypatch.setattr(pipeline, "SMALL_PIXELS", 64 * 64)
    monkeypatch.setattr(streams, "SUBMISSION_BYTES", 400_000)
    for found, expected in zip(model.predict(images), whole, strict=True):
        assert (found.index, found.composition) == (expected.index, expected.composition)
        assert found.probabilities == pytest.approx(expected.probabilities, abs=1e-5)


@pytest.mark.parametrize("cascade", [False, True])
def test_an_answer_depends_on_neither_batch_mates_nor_threads(model, cascade):
    tiles = np.concatenate([make_tiles(3)[0], make_tiles(1)[0][..., ::-1]])
    together = model.score(tiles, cascade)
    with ThreadPoolExecutor(4) as threads:
        apart = join(list(threads.map(lambda tile: model.score(tile[None], cascade), tiles)))
    np.testing.assert_allclose(apart.members, together.members, atol=1e-5)
    assert apart.rejections.tolist() == together.rejections.tolist()
    assert len(model.score(tiles[:0], cascade)) == 0


def test_members_see_normalised_tiles_but_colours_are_judged_before(model):
    tiles = make_tiles(2, CLASSES[:3])[0]
    target = fit_target("reinhard", tiles)
    stained = Model(model.folder, model.card.model_copy(update={"stain": target}), "cpu")
    np.testing.assert_allclose(stained.score(tiles).members, model.score(normalise(tiles, target)).members, atol=1e-6)
    assert set(stained.judge(stained.score(tiles[..., [0, 2, 1]])).reasons) == {"stain"}


def test_the_request_gives_the_scale(model):
    buffer = io.BytesIO()
    Image.fromarray(make_tile("lympho")).resize((128, 128), Image.Resampling.BICUBIC).save(buffer, "PNG")
    result = model.predict(buffer.getvalue(), mpp=0.25)[0]
    assert (result.label, result.scale.source, result.scale.windows) == ("lympho", "request", 1)


def test_a_model_without_trust_gives_raw_probabilities_and_is_never_confident(tmp_path):
    write_version(tmp_path, trust=False, outputs=["probabilities"])
    result = Model.open(tmp_path, "cpu").predict(make_tile("tumor"), cascade=True)[0]
    assert (result.verdict, result.label, result.plausible) == ("uncertain", "tumor", None)
    assert result.probabilities == result.fused["product"].probabilities
    assert tuple(result.members) == MEMBERS


def test_an_image_with_no_scale_is_taken_to_be_like_the_training_images(model):
    card = model.card.model_copy(update={"image_mpp": model.card.mpp / 2})
    with type(model)(model.folder, card, "cpu") as reducing:
        windows = reducing.prepare(np.zeros((2 * card.tile_size, 2 * card.tile_size, 3), np.uint8))
        ready = reducing.prepare(np.zeros((card.tile_size, card.tile_size, 3), np.uint8))
    assert ready.mpp == card.mpp
    assert (len(windows), windows.mpp, windows.mpp_source) == (1, card.mpp / 2, "assumed")


def test_a_given_mpp_replaces_the_bad_scale_of_a_pillow_image(model, tmp_path):
    Image.fromarray(make_tile("tumor")).save(tmp_path / "a.tif", dpi=(50_800, 25_400))
    with Image.open(tmp_path / "a.tif") as image:
        assert model.predict(image)[0].error
        assert model.predict(image, mpp=0.5)[0].label == "tumor"
