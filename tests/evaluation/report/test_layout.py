from histovote.evaluation.report import write_report
from tests.evaluation.made import make_predictions

# Wide tables scroll inside their own box. Nothing else may leave its parent.
SPILLS = """[...document.querySelectorAll("html, main, aside, dl > div, dd, p, li, figure:not(.scroll)")]
    .filter((each) => each.scrollWidth > each.clientWidth + 1).map((each) => each.outerHTML.slice(0, 60))"""


def test_nothing_spills_on_a_phone(tmp_path, page):
    predictions = make_predictions(classes=8, groups=12, grades=tuple(f"class{label}" for label in range(8)))
    write_report(tmp_path, predictions, title="A title", notes=[f"The model is sha256:{'0' * 64}."], private=False)
    page.set_content((tmp_path / "report.html").read_text())
    for width in (320, 390, 600):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(SPILLS) == []
