import shlex

import pytest

from histovote.cli.printing import say_how_to_serve
from histovote.registry import Registry
from tests.synthetic import write_version


@pytest.mark.parametrize("usual", [True, False])
def test_the_command_to_serve_a_version_works_as_it_is_pasted(tmp_path, monkeypatch, capsys, usual):
    registry = Registry(tmp_path / "my models")
    monkeypatch.setenv("HISTOVOTE_REGISTRY", str(registry.root if usual else tmp_path / "other"))
    card = write_version(tmp_path / "draft", trust=False)
    for command in ("serve --model toy", "models alias toy default 2"):
        say_how_to_serve(registry.publish(tmp_path / "draft", card), registry)
        said = shlex.split(capsys.readouterr().out.removeprefix("To serve it: histovote"))
        assert said == command.split() + ([] if usual else ["--registry", str(registry.root)])
