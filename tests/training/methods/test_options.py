import pytest

from histovote.errors import UsageError
from histovote_train.methods import find_method
from tests.training.methods.made import make_run


@pytest.mark.parametrize(
    ("recipe", "changes", "message"),
    [
        *[(name, ["options.typo=1"], "options.typo: no such") for name in ("ecnn", "hve", "deepcon", "ecnet")],
        ("hve", ["options.last=[]"], "options.last: .*at least 1"),
        ("hve", ["options.last=[0]"], "options.last.0"),
        ("finetune", ["options.strategies=['half']"], "'frozen', 'partial' or 'full'"),
        ("finetune", ["options.partial.resnet50=160"], "options.partial.resnet50"),
        ("deepcon", ["options.subclasses=1"], "options.subclasses"),
        ("deepcon", ["options.composition_epochs.depe=1"], "not 'depe'"),
        ("deepcon", ["only=fine"], "Fine tuning needs the whole of"),
        ("ecnet", ["only=srcn"], "elm or resnet"),
        ("ecnet", ["members.elm.hidden=[8,8]"], "one hidden layer"),
        ("ecnet", ["only=elm", "options.masks=x"], "needs the member srcn"),
        ("ecnet", ["augment.flips=true", "options.masks=x"], "srcn takes no augment"),
        ("deep", ["method=hve"], "one member"),
    ],
)
def test_a_wrong_setting_is_named_before_any_fit(tmp_path, recipe, changes, message):
    run = make_run(tmp_path, recipe, *changes)
    with pytest.raises(UsageError, match=message):
        find_method(run.recipe.method)(run)
    assert not run.history
