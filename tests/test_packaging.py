import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def runtimes(lines, system, machine):
    platform = {"sys_platform": system, "platform_machine": machine}
    wanted = [each for each in map(Requirement, lines) if not each.marker or each.marker.evaluate(platform)]
    return [each.name for each in wanted if each.name.startswith("onnxruntime")]


@pytest.mark.parametrize(
    ("system", "machine", "gpu"),
    [
        ("linux", "x86_64", True),
        ("linux", "aarch64", True),
        ("win32", "AMD64", True),
        ("win32", "ARM64", False),
        ("darwin", "arm64", False),
        ("darwin", "x86_64", False),
        ("linux", "ppc64le", False),
    ],
)
def test_each_platform_gets_one_runtime(system, machine, gpu):
    assert runtimes(PROJECT["dependencies"], system, machine) == ["onnxruntime-gpu" if gpu else "onnxruntime"]
    assert runtimes(PROJECT["optional-dependencies"]["cuda"], system, machine) == (["onnxruntime-gpu"] if gpu else [])
