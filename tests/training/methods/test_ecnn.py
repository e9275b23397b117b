from histovote_train.methods import ecnn
from histovote_train.networks import weights as timm_weights
from tests.training.methods.made import make_run


def test_a_member_and_its_standard_baseline_share_their_features(tmp_path, monkeypatch, capsys):
    def load_weights(layers, path):
        for variable in (variable for layer in layers for variable in layer.weights):
            variable.assign(variable * 0 + 0.01)

    monkeypatch.setattr(timm_weights, "_copy_weights", load_weights)
    run = make_run(tmp_path, "ecnn", "only=vgg16", "weights=file", "epochs=1")

    members = ecnn.train(run)

    assert capsys.readouterr().err.count("computing the frozen features of 24 tiles") == 1
    assert [weight.shape[-1] for weight in members["vgg16"].trainable_weights[::2]] == [512, 64, 3]
    assert [tuple(weight.shape) for weight in run.baselines["vgg16-standard"].trainable_weights] == [(64, 3), (3,)]
