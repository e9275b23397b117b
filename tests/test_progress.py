import sys

import pytest

from histovote import progress as module
from histovote.progress import Progress, Status


def test_a_callback_gets_each_change_and_nothing_is_shown(capsys):
    seen = []
    with Progress(callback=seen.append) as progress:
        progress.step("Reading", 100)(50)
        progress.step("Writing")
    assert seen == [Status("Reading", 0, 100), Status("Reading", 50, 100), Status("Writing")]
    assert [status.fraction for status in seen] == [0, 0.5, 0]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(("terminal", "shown"), [(False, "Reading: 0 of 5 tiles"), (True, "| 0/5 ")])
def test_a_terminal_gets_a_bar_and_a_log_gets_lines(monkeypatch, capsys, terminal, shown):
    monkeypatch.setattr(module, "_DELAY_S", 0)
    monkeypatch.setattr(module, "_LOG_INTERVAL_S", 0)
    monkeypatch.setattr(module, "_redraws", lambda: terminal)
    with Progress() as progress:
        progress.step("Reading", 5)
    text = capsys.readouterr().err
    assert shown in text and ("\n" in text) != terminal


def test_a_short_step_leaves_nothing_in_a_log(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    with Progress() as progress:
        progress.step("Reading", 5)(5)
        progress.say("Done")
    assert capsys.readouterr().err == "Done\n"
