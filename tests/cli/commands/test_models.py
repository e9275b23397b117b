import json

import pytest
from click.testing import CliRunner

from histovote.cli.main import main
from histovote.registry.import_settings import PREPROCESSING
from tests.registry.networks import write_network
from tests.synthetic import write_version


@pytest.fixture
def models(registry, tmp_path, monkeypatch):
    """Runs `histovote models ...` on a registry with toy@1 and toy@2, and checks the exit code."""
    registry.publish(tmp_path / "draft", write_version(tmp_path / "draft", trust=False, data={"credit": "a\x1b[2Jb"}))
    monkeypatch.setattr("histovote.registry.BUNDLED", tmp_path / "bundled")
    monkeypatch.chdir(tmp_path)

    def run(line, code=0, **options):
        arguments = ["models", *line.split()]
        result = CliRunner(env={"HISTOVOTE_REGISTRY": str(registry.root)}).invoke(main, arguments, **options)
        assert result.exit_code == code and not isinstance(result.exception, Exception), result.output
        return result.output

    return run


def test_a_mistyped_default_is_not_taken_for_a_promotion(models):
    assert "has not moved" in models("alias toy defualt 2")
    assert "has not moved" not in models("alias toy default 2")


def test_list_shows_a_broken_version_beside_the_rest(models, registry):
    (registry.root / "toy/2/card.json").write_text("{")
    _, first, second = models("list").splitlines()[:3]
    assert first.split()[:2] == ["toy@1", "default"] and "tumor, stroma" in first
    assert "not valid JSON" in second
    rows = json.loads(models("list --format json"))
    assert [(row["version"], row["aliases"], bool(row["problem"])) for row in rows] == [
        (1, ["default"], False),
        (2, [], True),
    ]


def test_show(models, registry):
    text = models("show toy@2", color=True)
    assert registry.resolve("toy@2").digest() in text and "64 px, at 0.5 mpp" in text
    assert r"a\x1b[2Jb" in text
    assert json.loads(models("show toy --format json"))["version"] == 1
    assert "Versions: 1, 2" in models("show toy@3", 1)


def test_promote_and_roll_back(models, registry):
    assert "(it was 1)" in models("alias toy default 2")
    assert "has the alias default" in models("remove toy@2", 2)
    models("alias toy default 1")
    models("alias toy next 2")
    models("alias toy next --delete")
    models("alias toy next", 2)
    models("remove toy@2")
    assert [str(version) for version in registry.versions("toy")] == ["toy@1"]


def test_removing_a_whole_model_asks_first(models, registry):
    models("remove toy --all", 1, input="n\n")
    models("remove toy@2 --all --yes", 2)
    assert len(registry.versions("toy")) == 2
    models("remove toy --all --yes")
    assert registry.names() == []


def test_verify_goes_on_past_a_failure(models, registry):
    assert models("verify").split() == ["ok", "toy@1", "ok", "toy@2"]
    (registry.root / "toy/1/small.onnx").unlink()
    (registry.root / "toy/index.json").write_text('{"aliases": {"default": 1, "lost": 9}}')
    text = models("verify", 1)
    assert all(part in text for part in ("FAILED  toy@1", "ok      toy@2", "FAILED  toy@lost", "2 of 3 failed"))
    models("verify toy@2")


def test_pack_and_import(models):
    digest = models("pack toy@2").split()[-1]
    assert "exists already" in models("pack toy@2", 2)
    assert digest in models("import toy-2.zip --registry other")
    assert "copy@1" in models("import toy-2.zip --name copy")
    assert "--mpp is for ONNX files" in models("import toy-2.zip --mpp 0.5", 2)


@pytest.mark.parametrize(
    ("options", "expected"),
    [(f"--preprocess {name}", vars(preset)) for name, preset in PREPROCESSING.items()]
    + [
        ("--mean 0.1,0.2,0.3 --std 0.5", {"divisor": 255, "mean": (0.1, 0.2, 0.3), "std": (0.5,) * 3, "bgr": False}),
        ("--preprocess raw --mean [9,8,7] --bgr", {"divisor": 1, "mean": (9, 8, 7), "std": (1, 1, 1), "bgr": True}),
    ],
)
def test_import_onnx(models, registry, tmp_path, options, expected):
    write_network(tmp_path / "net.onnx")
    assert "histovote calibrate" in models(f"import net.onnx --name net --classes a,b,c {options}")
    assert registry.resolve("net").card().recipe["imported"]["net"]["preprocessing"] == json.loads(json.dumps(expected))


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ("", "--name and --classes"),
        ("--classes a,b,c", "--preprocess"),
        ("--classes a,b,c --bgr", "With --bgr"),
        ("--classes a,b,c --mean 0,5", "one number, or three"),
        ("--classes a,b,c --mean 123,116,103", "--preprocess raw"),
        ("--classes a,b,c --preprocess imagenet --std 0.5", "of its own"),
    ],
)
def test_import_onnx_usage(models, tmp_path, options, hint):
    write_network(tmp_path / "net.onnx")
    assert hint in models(f"import net.onnx --name net {options}", 2)
