"""How long a report takes, and how often its 95% interval holds the truth in simulated studies.

python -m benchmarks.report
"""

import tempfile
import time
from pathlib import Path

import numpy as np

from histovote.evaluation.metrics import Bootstrap
from histovote.evaluation.report import write_report
from tests.evaluation.made import make_predictions

STUDIES = 1000
TILES_A_GROUP = 50


def main() -> None:
    for tiles in (1000, 100_000):
        predictions = make_predictions(tiles, classes=8, members=5, groups=tiles // 100)
        with tempfile.TemporaryDirectory() as folder:
            start = time.process_time()
            write_report(Path(folder), predictions, title="benchmark")
            size = sum(path.stat().st_size for path in Path(folder).iterdir())
            print(f"{tiles:,} tiles: {time.process_time() - start:.1f} s of CPU, {size / 1000:.0f} kB")

    random = np.random.default_rng(0)
    for count in (3, 5, 10, 30):
        groups = np.repeat(np.arange(count), TILES_A_GROUP)
        # The groups' own accuracies average 90%, with a standard deviation of 9 points.
        studies = [random.random(len(groups)) < random.beta(9, 1, count)[groups] for _ in range(STUDIES)]
        for name, units in (("groups", groups), ("tiles", np.arange(len(groups)))):
            estimates = map(Bootstrap(units).share, studies)
            held = np.mean([(each.low or 0) <= 0.9 <= (each.high or 0) for each in estimates])
            print(f"{count} groups, resampling {name}: the interval holds the truth in {held:.0%} of studies")


if __name__ == "__main__":
    main()
