import logging

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf

from histovote.errors import ModelError
from histovote.runtime.cpu import CpuGraph
from histovote_train import export as exporting
from histovote_train.export import export_member
from tests.runtime import stand_in
from tests.training.export.networks import HELD_OUT, HELD_OUT_LABELS, SIZE, TILES, TRUNKS, network


def export(model, folder, **options):
    return export_member(model, "m", folder, sample=TILES, held_out=HELD_OUT, labels=HELD_OUT_LABELS, **options)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Each network's files by precision, with the gate held open."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exporting, "passes", lambda gate: True)
        folders = {kind: tmp_path_factory.mktemp(kind) for kind in TRUNKS}
        members = {kind: export(network(kind), folder) for kind, folder in folders.items()}
    return {kind: {key: folders[kind] / g.file for key, g in members[kind].graphs.items()} for kind in TRUNKS}


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def tiny(*middle):
    keras.utils.set_random_seed(0)
    x = tiles = keras.Input((SIZE, SIZE, 3))
    for layer in (*middle, keras.layers.GlobalAveragePooling2D(name="features"), keras.layers.Dense(4)):
        x = layer(x)
    return keras.Model(tiles, x)


@pytest.mark.parametrize("kind", TRUNKS)
def test_every_graph_answers_as_keras_does(exported, kind):
    expected = keras.ops.softmax(network(kind)(HELD_OUT.astype(np.float32))).numpy()
    assert np.mean(expected.argmax(1) == HELD_OUT_LABELS) > 0.7
    assert set(exported[kind]) == ({"float32"} if kind == "no_convolution" else {"float32", "float16", "int8"})
    for precision, path in exported[kind].items():
        found = CpuGraph(path).run(HELD_OUT)["probabilities"]
        np.testing.assert_allclose(found, expected, atol=0.08 if precision == "int8" else 0.01)


@pytest.mark.parametrize("kind", TRUNKS)
def test_graphs_declare_the_shapes_that_they_give(exported, kind):
    for path in exported[kind].values():
        onnx.checker.check_model(path)
        graph = CpuGraph(path)
        assert [(x.name, x.type, x.shape) for x in graph.session.get_inputs()] == [
            ("tiles", "tensor(uint8)", ["N", SIZE, SIZE, 3])
        ]
        outputs = graph.run(HELD_OUT[:3])
        assert {x.name: x.shape for x in graph.session.get_outputs()} == {
            name: ["N", *values.shape[1:]] for name, values in outputs.items()
        }
        assert {values.dtype for values in outputs.values()} == {np.dtype(np.float32)}
        assert ("class_maps" in outputs) == (kind != "flatten")


@pytest.mark.parametrize("kind", ["residual", "hidden", "attention"])
def test_class_maps_are_grad_cam(exported, kind):
    model = network(kind)
    tapped = keras.Model(model.input, [model.get_layer("feature_map").output, model.output])
    with tf.GradientTape(persistent=True) as tape:
        feature_map, logits = tapped(HELD_OUT[:8].astype(np.float32))
        by_class = tf.unstack(logits, axis=1)
    weights = np.stack([tape.gradient(logit, feature_map).numpy().mean((1, 2)) for logit in by_class], axis=-1)
    expected = np.einsum("nhwf,nfc->nhwc", feature_map, weights)
    found = CpuGraph(exported[kind]["float32"]).run(HELD_OUT[:8])["class_maps"]
    np.testing.assert_allclose(found, expected, atol=0.01 * np.abs(expected).max())


@pytest.mark.parametrize("kind", TRUNKS)
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_an_answer_does_not_depend_on_its_batch_mates(exported, kind, precision):
    graph = CpuGraph(exported[kind].get(precision, exported[kind]["float32"]))
    together = graph.run(HELD_OUT)
    for index in (0, 7, 39):
        alone = graph.run(HELD_OUT[index : index + 1])
        # The float32 head may round otherwise, but no integer before it may move.
        np.testing.assert_allclose(alone["features"][0], together["features"][index], rtol=5e-6)
        np.testing.assert_allclose(alone["probabilities"][0], together["probabilities"][index], rtol=1e-4)


def test_batch_norms_and_pads_are_folded(exported):
    found = operators(exported["residual"]["float32"])
    assert not {"BatchNormalization", "Pad", "Shape"} & set(found)
    # One into the convolutions, and one out of them for the class maps.
    assert found.count("Transpose") == 2


@pytest.mark.parametrize("kind", ["residual", "dense_block"])
def test_int8_stays_in_integers_from_the_stem_to_the_feature_map(exported, kind):
    found = operators(exported[kind]["int8"])
    inside = found[found.index("QuantizeLinear") + 1 : found.index("DequantizeLinear")]
    assert all(name.startswith("QLinear") or name == "MaxPool" for name in inside)
    assert found.count("QuantizeLinear") == found.count("DequantizeLinear") == 1


def test_a_member_takes_three_bytes_a_parameter(tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "passes", lambda gate: True)
    model = tiny(keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(128, 3, 8), keras.layers.Conv2D(256, 3))
    assert len(export(model, tmp_path).graphs) == 3
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 3.1 * model.count_params()


def test_gates_go_in_the_card(tmp_path):
    member = export(network("residual"), tmp_path)
    assert member.graphs["float32"].gate is None
    for precision in ("int8", "float16"):
        assert member.graphs[precision].gate.agreement >= 0.99
        assert member.graphs[precision].gate.tiles == len(HELD_OUT)


def test_a_member_that_overflows_float16_is_not_served_in_it(tmp_path, caplog):
    model = tiny(keras.layers.Conv2D(16, 3), keras.layers.Conv2D(16, 3))
    for layer in model.layers[1:3]:
        layer.kernel.assign(layer.kernel * 100)
    with caplog.at_level(logging.WARNING):
        member = export(model, tmp_path, precisions=["float16"])
    assert list(member.graphs) == ["float32"]
    assert "m is not served in float16" in caplog.text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.float32.onnx", "m.weights"]


def test_weights_past_float16s_range_are_stored_in_full(tmp_path):
    model = tiny(keras.layers.Rescaling(1e-9), keras.layers.Conv2D(16, 3))
    model.layers[2].kernel.assign(model.layers[2].kernel * 1e7)
    path = tmp_path / export(model, tmp_path, precisions=[]).graphs["float32"].file
    expected = keras.ops.softmax(model(HELD_OUT.astype(np.float32)))
    np.testing.assert_allclose(CpuGraph(path).run(HELD_OUT)["probabilities"], expected, atol=1e-4)


def test_a_graph_that_differs_from_keras_is_refused(tmp_path, monkeypatch):
    other = exporting.convert(exporting.trace(network("dense_block")), "other")
    monkeypatch.setattr(exporting, "convert", lambda traced, name: other)
    with pytest.raises(ModelError, match="doesn't match Keras: its probabilities differ"):
        export(network("residual"), tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_diverged_network_is_refused(tmp_path):
    model = tiny(keras.layers.Conv2D(4, 3))
    model.layers[-1].bias.assign(np.full(4, np.nan))
    with pytest.raises(ModelError, match="not finite"):
        export(model, tmp_path)


def test_an_operation_that_onnx_lacks_is_named(tmp_path):
    with pytest.raises(ModelError, match="operations that ONNX lacks: Lgamma"):
        export(tiny(keras.layers.Lambda(tf.math.lgamma, output_shape=lambda shape: shape)), tmp_path)


def test_every_exported_graph_runs_through_the_cuda_provider(exported, on_stand_in):
    paths = [files.get("float16", files["float32"]) for files in exported.values()]
    runs = on_stand_in(stand_in.use_graphs, paths, SIZE)
    assert len(runs) >= 2 * len(paths) and all(run["replays"] and "probabilities" in run["outputs"] for run in runs)
