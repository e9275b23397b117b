import pytest

from histovote_train.config import load_recipe
from histovote_train.methods import finetune
from histovote_train.networks.classifier import backbone_layers
from histovote_train.run import Run
from tests.training.methods.made import make_run


@pytest.mark.parametrize(("share", "learning"), [(1, []), (0.952, ["conv_pw_13", "conv_pw_13_bn"])])
def test_the_papers_share_of_mobilenet_leaves_its_last_convolution(share, learning):
    settings = load_recipe("finetune", ["weights=random", "backbone=mobilenetv1"]).members["mobilenet"]
    network = finetune.build_strategy(settings, share, 32, 3)
    assert [layer.name for layer in backbone_layers(network) if layer.trainable_weights] == learning
    assert network.get_layer("logits").trainable


def test_the_best_on_validation_is_kept_and_loss_breaks_a_tie(tmp_path, monkeypatch):
    figures = {"mobilenet-partial": (0.9, 0.4), "resnet50-frozen": (0.9, 0.3), "resnet50-full": (0.8, 0.1)}
    learning = {}

    def fit(run, name, settings, build):
        accuracy, loss = figures.get(name, (0.5, 1.0))
        run.history[name] = [{"val_accuracy": 1.0, "val_loss": 0.0}, {"val_accuracy": accuracy, "val_loss": loss}]
        network = build()
        learning[name] = len(network.trainable_weights) / len(network.weights)
        return network

    monkeypatch.setattr(Run, "fit", fit)
    run = make_run(tmp_path, "finetune")

    assert list(finetune.train(run)) == ["resnet50-frozen"]
    assert len(run.baselines) == 9
    assert "Kept resnet50-frozen" in run.notes[0]
    assert learning["densenet121-frozen"] < learning["densenet121-partial"] < learning["densenet121-full"]
