"""The report as one HTML page, with no script and nothing to fetch."""

import base64
import io
import statistics
from functools import cache
from pathlib import Path

import jinja2

from histovote.colours import class_colours
from histovote.errors import InputError
from histovote.evaluation.intervals import RESAMPLES
from histovote.evaluation.metrics import BINS
from histovote.evaluation.report import charts
from histovote.evaluation.report.contents import Report
from histovote.imaging.decode import read_image
from histovote.imaging.preview import shrink
from histovote.model.card import Card

_THUMBNAIL = 192


def render_page(report: Report, pictures: bool = True) -> str:
    # Learning curves take a colour for each member.
    palette = class_colours(max(len(report.classes), len(report.history)))
    return _template().render(
        report=report, palette=palette, pictures=pictures, charts=charts, resamples=RESAMPLES, bins=BINS
    )


def stored_page(folder: Path, card: Card) -> bytes:
    """The page of the report in `folder`, drawn anew from its figures with all that the card says.

    A report that was not made here is returned as it is. Raises OSError if there is none.
    """
    try:
        report = Report.model_validate_json((folder / "report.json").read_bytes())
        return render_page(report.with_card(card), pictures=False).encode(errors="replace")
    except (OSError, ValueError, LookupError, ArithmeticError, jinja2.TemplateError):
        return (folder / "report.html").read_bytes()


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "thumbnail": _thumbnail,
        "file_name": lambda path: Path(path).name,
        "count": "{:,}".format,
        "percent": "{:.1%}".format,
        "mean": statistics.fmean,
        "deviation": statistics.stdev,
    }
    return environment.get_template("report.html")


def _thumbnail(path: str) -> str | None:
    try:
        pixels = read_image(path).pixels
    except InputError:
        # The file has gone since it was scored, and its picture is not worth the whole report.
        return None
    buffer = io.BytesIO()
    shrink(pixels, _THUMBNAIL).save(buffer, "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
