import numpy as np
import onnx
import pytest
from onnx import TensorProto

from histovote.errors import HistovoteError, ModelError
from histovote.registry.import_settings import PREPROCESSING, ImportSettings, Preprocessing
from histovote.registry.onnx_import import import_onnx
from histovote.runtime.cpu import CpuGraph
from tests.registry import networks
from tests.registry.networks import SIZE, write_network
from tests.registry.test_graphs import keep_weights_in

TILES = np.random.default_rng(1).integers(0, 256, (7, SIZE, SIZE, 3), np.uint8)
NCHW = (TILES / 255).transpose(0, 3, 1, 2)


def imported(registry, path, **settings):
    settings = {"classes": ("a", "b", "c"), "preprocessing": PREPROCESSING["unit"]} | settings
    return import_onnx(registry, [path], "net", ImportSettings(**settings))


def served(version):
    return CpuGraph(version.folder / version.card().members[0].graphs["float32"].file).run(TILES)


@pytest.mark.parametrize(
    "style",
    [
        {},
        {"last": "Softmax"},
        {"last": "LogSoftmax"},
        {"opset": 8},
        {"opset": 11},
        {"opset": 21},
        {"dtype": TensorProto.FLOAT16},
        {"dtype": TensorProto.DOUBLE},
        {"save_as_external_data": True, "location": "net.onnx.data"},
        {"shape": (1, 3, SIZE, SIZE)},
        {"shape": (1, 3, SIZE, SIZE), "rows": 1},
        {"shape": (3, 3, SIZE, SIZE), "rows": 3, "last": "Softmax"},
        {"shape": (8, 3, SIZE, SIZE), "rows": 8, "opset": 9},
        {"rows": 1},
    ],
    ids=str,
)
def test_a_wrapped_network_answers_as_the_original(empty, tmp_path, style):
    version = imported(empty, write_network(tmp_path / "net.onnx", **style))
    outputs = served(version)
    np.testing.assert_allclose(outputs["probabilities"], networks.probabilities(NCHW), atol=2e-3)
    np.testing.assert_allclose(outputs["features"], networks.features(NCHW), atol=2e-3)
    assert version.card().recipe["imported"]["net"]["batch"] == style.get("rows")


@pytest.mark.parametrize("channels_first", [True, False])
@pytest.mark.parametrize(
    ("preset", "pixels"),
    [
        ("imagenet", (TILES / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]),
        ("signed", TILES / 127.5 - 1),
        ("raw", TILES),
        ("caffe", TILES[..., ::-1] - np.array([103.939, 116.779, 123.68])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_preprocessing(empty, tmp_path, preset, pixels, channels_first):
    divisor = 100 if preset in ("raw", "caffe") else 1
    shape = ("N", 3, SIZE, SIZE) if channels_first else ("N", SIZE, SIZE, 3)
    path = write_network(tmp_path / "net.onnx", shape=shape, divisor=divisor)
    expected = networks.probabilities((pixels.transpose(0, 3, 1, 2) if channels_first else pixels) / divisor)
    found = served(imported(empty, path, preprocessing=PREPROCESSING[preset]))["probabilities"]
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_uint8_network_needs_no_preprocessing(empty, tmp_path):
    path = write_network(tmp_path / "net.onnx", dtype=TensorProto.UINT8, divisor=255)
    found = served(imported(empty, path, preprocessing=None))["probabilities"]
    np.testing.assert_allclose(found, networks.probabilities(NCHW), atol=1e-4)


@pytest.mark.parametrize(("last", "scores"), [("Identity", "logits"), ("Sigmoid", "probabilities")])
def test_one_score_stands_for_the_second_of_two_classes(empty, tmp_path, last, scores):
    path = write_network(tmp_path / "net.onnx", width=1, last=last)
    found = served(imported(empty, path, classes=("benign", "tumor"), scores=scores))["probabilities"]
    np.testing.assert_allclose(found, networks.probabilities(NCHW, width=1), atol=1e-4)


def test_a_network_that_mixes_tiles_gets_them_one_at_a_time(empty, tmp_path):
    found = served(imported(empty, write_network(tmp_path / "net.onnx", mix=True)))["features"]
    assert (found == 1).all()


def test_training_mode_is_refused(empty, tmp_path):
    model = onnx.load(write_network(tmp_path / "net.onnx"))
    model.graph.node.add(op_type="BatchNormalization", output=["y", "running_mean", "running_var"])
    onnx.save(model, tmp_path / "net.onnx")
    with pytest.raises(ModelError, match="training mode"):
        imported(empty, tmp_path / "net.onnx")


def test_several_files_make_an_ensemble(empty, tmp_path):
    paths = [write_network(tmp_path / f"{name}.onnx", shape=("N", 3, "H", "W"), twice=True) for name in "xy"]
    settings = ImportSettings(("a", "b", "c"), PREPROCESSING["unit"], tile_size=SIZE, mpp=0.25, output="logits")
    with import_onnx(empty, paths, "pair", settings).open("cpu") as model:
        assert [member.name for member in model.card.members] == ["x", "y"]
        assert (model.card.tile_size, model.card.mpp) == (SIZE, 0.25)
        np.testing.assert_allclose(model.score(TILES).members[:, 1], networks.probabilities(NCHW), atol=1e-4)


@pytest.mark.parametrize(
    ("style", "settings", "match"),
    [
        ({}, {"preprocessing": None}, "--preprocess"),
        ({}, {"classes": ("a", "b")}, "no output for 2 classes"),
        ({}, {"classes": ("a", "b", "A")}, "different names"),
        ({}, {"tile_size": 32}, "16 x 16"),
        ({}, {"mpp": 500}, "mpp must be"),
        ({}, {"output": "other"}, "no output 'other'"),
        ({}, {"scores": "probabilities"}, "not probabilities"),
        ({"last": "Softmax"}, {"scores": "logits"}, "not logits"),
        ({"last": "Sigmoid"}, {}, "--scores"),
        ({"last": "Log"}, {}, "NaN"),
        ({"last": "Unheard"}, {}, "Can't run it"),
        ({"twice": True}, {}, "--output"),
        ({"dtype": TensorProto.UINT8}, {}, "scales them itself"),
        ({"shape": ("N", 3, "H", "W")}, {}, "--tile-size"),
        ({"shape": ("N", 3, 8, 32)}, {}, "not square"),
        ({"shape": ("N", 768)}, {}, "not RGB"),
        ({"shape": (9999, 3, SIZE, SIZE)}, {}, "limit is 1,024"),
        ({"mix": True, "shape": (4, 3, SIZE, SIZE)}, {}, "training mode"),
    ],
)
def test_nothing_unclear_is_guessed(empty, tmp_path, style, settings, match):
    with pytest.raises(HistovoteError, match=match):
        imported(empty, write_network(tmp_path / "net.onnx", **style), **settings)
    assert empty.names() == []


@pytest.mark.parametrize("fields", [{"mean": (123, 116, 103)}, {"std": (0, 1, 1)}, {"mean": (float("nan"), 0, 0)}])
def test_absurd_preprocessing(fields):
    with pytest.raises(HistovoteError, match="--mean"):
        Preprocessing(**fields)


@pytest.mark.parametrize("data", [b"", b"not a network", b"\x89HDF\r\n"])
def test_other_files(empty, tmp_path, data):
    (tmp_path / "net.onnx").write_bytes(data)
    with pytest.raises(ModelError, match="ONNX"):
        imported(empty, tmp_path / "net.onnx")


@pytest.mark.parametrize("location", ["../weights.bin", "link.bin", "up/weights.bin", "absent.bin"])
def test_weights_elsewhere_are_not_read(empty, tmp_path, location):
    keep_weights_in(write_network(tmp_path / "net.onnx"), location)
    inner = tmp_path / "inner"
    inner.mkdir()
    (inner / "link.bin").symlink_to(tmp_path / "weights.bin")
    (inner / "up").symlink_to(tmp_path)
    with pytest.raises(ModelError, match="plain"):
        imported(empty, (tmp_path / "net.onnx").rename(inner / "net.onnx"))


def test_weights_that_are_cut_short_are_named(empty, tmp_path):
    path = write_network(tmp_path / "net.onnx", save_as_external_data=True, location="net.data")
    (tmp_path / "net.data").write_bytes(bytes(100))
    with pytest.raises(ModelError, match="cut short"):
        imported(empty, path)
