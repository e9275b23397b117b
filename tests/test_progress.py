import sys
import time

import pytest

from histovote import progress as module
from histovote.progress import Progress


def test_the_time_left_is_for_the_whole_run(monkeypatch):
    clock, seen = [0.0], []
    monkeypatch.setattr(module, "monotonic", lambda: clock[0])
    progress = Progress({"Reading": 1, "Embedding": 8, "Writing": 1}, callback=seen.append)
    advance = progress.step("Reading", 100)
    assert seen[-1].seconds_left is None
    clock[0] = 10
    advance(50)
    assert str(seen[-1]) == "Reading: 50 of 100 tiles (5% of the run, about 3 min left)"
    clock[0] = 20
    progress.step("Embedding", 10)
    assert (seen[-1].fraction, seen[-1].seconds_left) == pytest.approx((0.1, 180))


@pytest.mark.parametrize("terminal", [False, True])
def test_a_step_that_has_done_nothing_yet_is_shown(monkeypatch, capsys, terminal):
    monkeypatch.setattr(module, "_FIRST_S", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    text, progress = "", Progress()
    progress.step("Reading", 5)
    with progress:
        while "Reading: 0 of 5 tiles" not in text:
            time.sleep(0.01)
            text += capsys.readouterr().err
    text += capsys.readouterr().err
    assert text.endswith("\r" if terminal else "\n")
    assert ("\r" in text) == terminal
