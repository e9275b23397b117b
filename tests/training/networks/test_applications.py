import sys
from urllib.error import URLError

import keras
import numpy as np
import pytest

from histovote.errors import InputError
from histovote_train.config import MemberSettings
from histovote_train.networks.backbones import BACKBONES
from histovote_train.networks.classifier import build_classifier
from tests.synthetic import make_tiles


@pytest.mark.parametrize(
    ("name", "stages", "end"), [("mobilenetv1", 4, "conv_pw_13_relu"), ("xception", 2, "block4_sepconv1_act")]
)
def test_a_weights_file_gives_the_features_of_keras(tmp_path, name, stages, end):
    build = BACKBONES[name].source
    source = build(include_top=False, weights=None, input_shape=(72, 72, 3))
    for layer in source.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.beta.assign(np.random.default_rng(0).random(layer.beta.shape))
    source.save(tmp_path / "weights.h5")
    tiles = make_tiles(1, size=72)[0].astype(np.float32)

    network = build_classifier(
        MemberSettings(backbone=name, weights=str(tmp_path / "weights.h5"), stages=stages), 72, 2
    )

    source = keras.Model(source.input, source.get_layer(end).output)
    expected = source(sys.modules[build.__module__].preprocess_input(tiles.copy()))
    found = keras.Model(network.input, network.get_layer("feature_map").output)(tiles)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert np.std(expected) > 0.1


@pytest.mark.parametrize("name", ["mobilenetv1", "xception"])
def test_a_failed_download_names_the_file_that_keras_wanted(monkeypatch, tmp_path, name):
    wanted = []

    def download(origin, *_):
        wanted.append(origin)
        raise URLError("no network")

    monkeypatch.setattr("keras.src.backend.config.keras_home", lambda: str(tmp_path))
    monkeypatch.setattr("keras.src.utils.file_utils.urlretrieve", download)
    with pytest.raises(InputError, match="closed network") as caught:
        build_classifier(MemberSettings(backbone=name), 72, 2)
    assert wanted[0] in caught.value.message


def test_another_kind_of_file_is_refused(tmp_path):
    (tmp_path / "weights.h5").write_text("<html>Not found</html>")
    with pytest.raises(InputError, match="as Keras's weights for this backbone"):
        build_classifier(MemberSettings(backbone="mobilenetv1", weights=str(tmp_path / "weights.h5")), 32, 2)
