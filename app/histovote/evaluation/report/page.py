"""The report as one HTML page, with no script and nothing to fetch."""

import base64
import io
import statistics
from functools import cache
from pathlib import Path

import jinja2

from histovote.errors import InputError
from histovote.evaluation.intervals import RESAMPLES
from histovote.evaluation.metrics import BINS
from histovote.evaluation.report import charts
from histovote.evaluation.report.findings import Findings
from histovote.imaging.decode import read_image
from histovote.imaging.preview import shrink

_THUMBNAIL = 192


def render_page(findings: Findings) -> str:
    return _template().render(report=findings, charts=charts, resamples=RESAMPLES, bins=BINS)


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
