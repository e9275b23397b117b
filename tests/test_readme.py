"""The README's examples, run as they are written, and the manual's links."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from histovote.names import DEFAULT_MODEL
from tests.synthetic import make_tile

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
SHOWN_TILE = "kather2016/01_TUMOR/1030D_CRC-Prim-HE-02_031*"


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def commands(program):
    lines = (shlex.split(line, comments=True) for block in blocks("sh") for line in block.splitlines())
    return [words for words in lines if words[0] == program]


def shortened(whole, shown):
    """What `whole` has under the keys of `shown`, rounded as the README rounds."""
    if isinstance(shown, dict):
        return {key: shortened(whole[key], value) for key, value in shown.items()}
    if isinstance(shown, list) and isinstance(shown[0], dict):
        return [shortened(*pair) for pair in zip(whole, shown, strict=True)]
    return pytest.approx(whole, abs=0.02) if isinstance(shown, float) else whole


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HISTOVOTE_REGISTRY", str(tmp_path / "registry"))
    Image.fromarray(make_tile("stroma", 150)).save("tile.png")
    return tmp_path


@pytest.fixture
def curl(folder, serve):
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")
    [command] = commands("curl")
    url = serve(folder / "registry", model=DEFAULT_MODEL).url
    command = [word.replace("http://127.0.0.1:8000", url) for word in command]
    return lambda: json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


@pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")
def test_the_make_targets_install_first():
    """A dry run: `.ci/run` does the installs."""
    environment = {key: value for key, value in os.environ.items() if key not in ("MAKEFLAGS", "ARGS")}
    for command, last in zip(commands("make"), ["histovote serve", "pytest"], strict=True):
        plan = subprocess.check_output([*command, "--dry-run", "--always-make"], cwd=ROOT, env=environment, text=True)
        assert plan.index("pip install") < plan.index(last)


def test_curl_gets_the_keys_that_are_shown(curl):
    shown = json.loads(blocks("json")[0])
    assert shortened(curl(), shown)["model"] == shown["model"]


def test_curl_gets_the_answer_that_is_shown(real_data, curl):
    Image.open(next(real_data.glob(SHOWN_TILE))).save("tile.png")
    shown = json.loads(blocks("json")[0])
    assert shown == shortened(curl(), shown)


@pytest.mark.usefixtures("folder")
def test_the_python_example_works():
    printed = subprocess.check_output([sys.executable, "-c", blocks("python")[0]], text=True)
    assert printed.split()[0] in ("confident", "uncertain", "rejected")


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_table_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", README.partition("## Manual")[2], re.MULTILINE)
    assert sorted(listed) == sorted(page.name for page in ROOT.glob("docs/*.md"))
