"""The geometry of the page's charts. The template draws them as SVG."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from histovote.evaluation.metrics import Detail

WIDTH, HEIGHT = 300, 220
_MOST_POINTS = 120

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: Mapping[float, str]
    """The first and the last are the axis's ends."""
    root: bool = False
    """A square-root scale, which spreads out the small values."""

    def place(self, value: float) -> float:
        share = min(1, max(0, (value - min(self.ticks)) / (max(self.ticks) - min(self.ticks))))
        return math.sqrt(share) if self.root else share


@dataclass(frozen=True)
class Line:
    name: str
    colour: int | None
    """A place in the palette of classes, or None for a line that is of no class."""
    points: Sequence[Point]
    dashed: bool = False
    dots: Sequence[float] = ()
    """A radius for each point."""


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    lines: Sequence[Line]
    guide: Sequence[Point] = ()

    def place(self, point: Point) -> tuple[str, str]:
        return f"{self.x.place(point[0]) * WIDTH:.4g}", f"{(1 - self.y.place(point[1])) * HEIGHT:.4g}"

    def path(self, points: Sequence[Point]) -> str:
        return " ".join(dict.fromkeys(",".join(self.place(point)) for point in points))


SHARES = {step / 5: f"{step * 20}%" for step in range(6)}


def roc_chart(detail: Detail, classes: Sequence[str]) -> Chart:
    ticks = {value: f"{value:.0%}" for value in (0, 0.01, 0.05, 0.2, 0.5, 1)}
    lines = [Line(name, classes.index(name), _straightened(points)) for name, points in detail.roc.items()]
    x = Axis("False positive rate (square-root scale)", ticks, root=True)
    y = Axis("Sensitivity", SHARES)
    return Chart("ROC, each class against the rest", x, y, lines, _straightened([(0, 0), (1, 1)]))


def reliability_chart(detail: Detail) -> Chart:
    most = max(each.tiles for each in detail.reliability)
    points = [(each.confidence, each.accuracy) for each in detail.reliability]
    dots = [round(2 + 6 * math.sqrt(each.tiles / most), 1) for each in detail.reliability]
    line = Line("larger dots hold more answers", None, points, dots=dots)
    x, y = Axis("Probability of the likeliest class", SHARES), Axis("Share that were right", SHARES)
    return Chart("Calibration", x, y, [line], [(0, 0), (1, 1)])


def learning_charts(history: Mapping[str, Sequence[Mapping[str, float]]]) -> list[Chart]:
    """Loss and accuracy by epoch: solid on validation tiles, dashed on training tiles."""
    charts = []
    for figure, form in (("loss", "{:g}"), ("accuracy", "{:.0%}")):
        lines = []
        for colour, (name, epochs) in enumerate(history.items()):
            for key in (f"val_{figure}", figure):
                points = [(epoch.get("epoch", n), epoch[key]) for n, epoch in enumerate(epochs, 1) if key in epoch]
                points = points[:: -math.ceil(len(points) / _MOST_POINTS) or 1]
                if points:
                    dots = [2.5] * len(points) if len(points) < 3 else ()
                    lines.append(Line(name, colour, points, key == figure, dots))
        if lines:
            xs, ys = zip(*(point for line in lines for point in line.points), strict=True)
            x = Axis("Epoch", ticks_between(min(xs), max(xs), 1, "{:g}"))
            y = ticks_between(0 if figure == "loss" else min(*ys, 0.99), max(ys), 0.01, form)
            charts.append(Chart(figure.capitalize(), x, Axis(figure.capitalize(), y), lines))
    return charts


def ticks_between(low: float, high: float, least_step: float, form: str) -> dict[float, str]:
    rough = max((high - low) / 6, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step + 1e-9)
    return {n * step: form.format(n * step) for n in range(first, max(first + 1, math.ceil(high / step - 1e-9)) + 1)}


def _straightened(points: Sequence[Point]) -> list[Point]:
    """Adds points to each long slope, since a straight line bends on a square-root scale."""
    added = list(points[:1])
    for (x0, y0), (x1, y1) in itertools.pairwise(points):
        steps = math.ceil((math.sqrt(x1) - math.sqrt(x0)) * 20) if y1 - y0 > 0.02 else 1
        added += [(x0 + (x1 - x0) * (n / steps) ** 2, y0 + (y1 - y0) * (n / steps) ** 2) for n in range(1, steps)]
        added.append((x1, y1))
    return added
