import numpy as np
import pytest

from histovote_train import fitting
from histovote_train.config import load_recipe
from histovote_train.fitting import probabilities
from histovote_train.methods import hve
from histovote_train.methods.hve import build_plain
from tests.training.methods.made import make_run, same_weights

CHANGES = ("epochs=4", "options.last=[2,3]")


@pytest.fixture(scope="module", autouse=True)
def in_float32():
    """Then an epoch's loss identifies its weights."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("histovote_train.fitting._gains_on_cpu", lambda _: False)
        yield


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run = make_run(tmp_path_factory.mktemp("hve"), "hve", *CHANGES)
    return run, hve.train(run)


def test_the_network_has_twelve_layers_and_no_padding():
    network = build_plain(load_recipe("hve").members["cnn"], 128, 2)
    kinds = [type(layer).__name__ for layer in network.layers[2:]]
    assert kinds == ["Conv2D", "MaxPooling2D"] * 4 + ["Flatten"] + ["Dense"] * 3
    assert {layer.padding for layer in network.layers if hasattr(layer, "padding")} == {"valid"}


def test_each_member_is_the_network_at_its_epoch(trained):
    run, members = trained
    labels = run.validation.labels
    assert list(members) == ["epoch-4", "epoch-3", "epoch-2"][: len(members)]
    for name, network in members.items():
        loss = -np.log(probabilities(network, run.validation.inputs, name)[np.arange(len(labels)), labels])
        [epoch] = [each for each in run.history["cnn"] if name == f"epoch-{each['epoch']}"]
        assert loss.mean() == pytest.approx(epoch["val_loss"], abs=1e-4)


def test_the_vote_that_validates_best_is_published(trained):
    run, members = trained
    tiles, labels = run.validation.inputs, run.validation.labels
    votes = {count: probabilities(run.baselines[f"last-{count}"], tiles, "") for count in (2, 3)}
    merits = {n: ((p.argmax(1) == labels).sum(), np.log(p[np.arange(12), labels]).sum()) for n, p in votes.items()}
    assert len(members) == max(merits, key=merits.get)
    mean = np.mean([probabilities(network, tiles, "") for network in members.values()], axis=0)
    np.testing.assert_allclose(votes[len(members)], mean, atol=1e-5)


def test_a_killed_run_gives_the_same_members(trained, tmp_path, monkeypatch):
    save = fitting.save_checkpoint

    def die_in_epoch_four(path, variables, history):
        if len(history) == 4:
            raise KeyboardInterrupt
        save(path, variables, history)

    with monkeypatch.context() as patch:
        patch.setattr(fitting, "save_checkpoint", die_in_epoch_four)
        with pytest.raises(KeyboardInterrupt):
            hve.train(make_run(tmp_path, "hve", *CHANGES))
    resumed = hve.train(make_run(tmp_path, "hve", *CHANGES))
    assert list(resumed) == list(trained[1])
    assert all(same_weights(resumed[name], network) for name, network in trained[1].items())
