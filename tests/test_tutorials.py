"""The tutorials' commands, run in order on synthetic files. Their output must have the form that is shown."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image

from histovote.cli.main import main
from histovote.names import DEFAULT_MODEL
from tests.slide_models.made import write_slide
from tests.slides.makers import write_svs
from tests.synthetic import make_mosaic, make_tile, write_dataset

ROOT = Path(__file__).parents[1]
CLASS = r"\b(tumor|stroma|complex|lympho|debris|mucosa|adipose|empty|dermis|epidermis)\b"
VERDICT = r"(confident|uncertain|rejected|mixed)"


def tutorial(name):
    return (ROOT / "docs" / f"tutorial-{name}.md").read_text(encoding="utf-8")


def steps(text):
    """The words of each `histovote` command in a page's blocks, with the lines that are shown as its output."""
    for block in re.findall(r"```(?:console|sh)\n(.*?)```", text, re.DOTALL):
        for command, shown in re.findall(
            r"^(?:\$ )?histovote (.*)\n((?:(?!\$ |histovote ).*\n)*)", block, re.MULTILINE
        ):
            yield shlex.split(command, comments=True), [line for line in shown.splitlines() if line != "..."]


def form(line):
    """A line without what depends on the tiles: numbers, classes, verdicts, and the lengths of their lists."""
    line = re.sub(rf"^{VERDICT} +\S+ +\S+ +(\S+).*", r"ANSWER \2", line)
    line = re.sub(r"(?<!\S)(\w:)?[/\\]\S*[/\\]", "", line).replace("\\", "/")
    line = re.sub(r"(?<![@\d])\d[\d.,]*\b", "N", re.sub(CLASS, "CLASS", line))
    line = re.sub(rf"N {VERDICT}", "N VERDICT", line.replace(" on cuda,", " on cpu,"))
    line = re.sub(rf"N%, {VERDICT}", "N%, VERDICT", line.replace(" (N to N)", ""))
    return re.sub(r"(CLASS N%|N VERDICT)(, \1)+", r"\1", " ".join(line.split()))


def run(words, shown):
    words, file = (words[:-2], Path(words[-1])) if ">" in words else (words, None)
    done = CliRunner().invoke(main, words)
    assert done.exit_code == 0, done.output
    if file:
        file.write_text(done.stdout, encoding="utf-8")
    printed = map(form, done.output.splitlines())
    for line in shown:
        assert form(line) in printed, f"{line!r} is missing or out of order in:\n{done.output}"


@pytest.fixture
def follow(tmp_path, monkeypatch, serve):
    """Does a tutorial's steps in a folder that holds its files. `after[COMMAND]` is what the reader does by hand."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HISTOVOTE_REGISTRY", str(tmp_path / "registry"))
    Path("tiles").mkdir()
    images = {
        "a.png": make_tile("tumor", 150),
        "b.jpg": make_tile("stroma", 150),
        "cat.jpg": np.full((150, 150, 3), (90, 140, 40), np.uint8),
        "region.png": make_mosaic([["tumor", "stroma"]], 150),
    }
    for name, pixels in images.items():
        Image.fromarray(pixels).save(f"tiles/{name}")
    write_svs(tmp_path / "skin.svs", make_mosaic([["tumor"] * 5, ["stroma"] * 5], 150))

    def follow(name, **after):
        text = tutorial(name)
        for words, shown in steps(text):
            if words[0] == "serve":
                server = serve(tmp_path / "registry", *words[1:], model=DEFAULT_MODEL)
                assert server.client.get("/api/v1/slides").json()["slides"] == []
            else:
                run(words, shown)
            after.pop(words[0], lambda: None)()
        for file in re.findall(r"`((?:results|report)[\w-]*/[\w.]+)`", text):
            assert Path(file).is_file(), file

    return follow


def test_classifying(follow):
    follow("classify")
    assert len(Path("results.csv").read_text(encoding="utf-8").splitlines()) == 1 + 4


def test_training(follow):
    classes = ("lympho", "stroma", "tumor")
    write_dataset(Path("my-tiles"), 4, classes, 128)
    write_dataset(Path("new-tiles"), 3, classes, 128, seed=1, groups=3)
    follow("train")
    assert Path("new-report/report.html").is_file()


def test_correcting(follow):
    def reclassify_as_in_qupath():
        scan = json.loads(Path("results/skin.tiles.geojson").read_text(encoding="utf-8"))
        for tile in scan["features"]:
            top = min(y for _, y in tile["geometry"]["coordinates"][0])
            tile["properties"]["classification"] = {"name": "dermis" if top else "epidermis"}
        Path("corrected.geojson").write_text(json.dumps(scan), encoding="utf-8")

    follow("correct", slide=reclassify_as_in_qupath)
    areas = json.loads(Path("results-skin/skin.summary.json").read_text(encoding="utf-8"))["classes"]
    assert areas["epidermis"]["area_mm2"] == areas["dermis"]["area_mm2"] > 0


def test_predicting_for_patients(follow):
    for number in range(12):
        write_slide(Path(f"slides/S{number}.svs"), number % 2, number)
    for name, tumour in (("N01", True), ("N02", False)):
        write_slide(Path(f"new-slides/{name}.svs"), tumour, 20 + tumour)
    rows = [(f"S{n}.svs", f"P{n}", f"site {n % 3}", ("absent", "present")[n % 2]) for n in (*range(12), 55)]
    pd.DataFrame(rows, columns=["slide", "patient", "site", "tumour"]).to_excel("labels.xlsx", index=False)
    follow("patients")


def test_the_page_has_the_controls_that_are_named():
    files = (ROOT / "app/histovote/service/page").rglob("*")
    page = "".join(file.read_text(encoding="utf-8") for file in files if file.suffix in (".html", ".js"))
    named = re.findall(r'"([^"]+)"', tutorial("correct"))
    assert named
    assert [name for name in named if name not in page] == []


def test_the_readmes_commands_are_the_first_tutorials():
    readme = [words for words, _ in steps((ROOT / "README.md").read_text(encoding="utf-8"))]
    assert readme
    assert [words for words in readme if words not in [words for words, _ in steps(tutorial("classify"))]] == []
