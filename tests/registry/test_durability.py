"""Real processes, real kills and a real full disk."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from histovote.registry import Registry

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and mount namespaces")

PROGRAM = [sys.executable, "-m", "tests.registry.failure_programs"]
TOP = Path(__file__).parents[2]


def run(*command):
    done = subprocess.run(command, cwd=TOP, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def own_mounts(tmp_path):
    """A prefix for commands, whose mounts then vanish with them."""
    prefix = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "mount", "-t", "tmpfs", "tmpfs", tmp_path]).returncode:
        pytest.skip("mount namespaces are not allowed here")
    return prefix


def distinct(folder):
    """One registry for each state that the registries in `folder` were left in."""
    states = {}
    for root in folder.iterdir():
        files = [(path.relative_to(root), path.is_file() and path.read_bytes()) for path in sorted(root.rglob("*"))]
        states[tuple(files)] = Registry(root)
    return states.values()


def whole(registry, draft):
    """Check every version and alias, and that the next publisher needs no repair. Return what was there."""
    versions = registry.versions("toy") if registry.names() else []
    aliases = registry.aliases("toy") if versions else {}
    for version in versions:
        version.verify()
    assert set(aliases.values()) <= {version.number for version in versions}
    added = registry.publish(*draft)
    assert registry.resolve("toy").number == (aliases["default"] if versions else added.number)
    assert not (registry.root / ".staging").exists()
    return tuple(version.number for version in versions), aliases.get("default"), added.number


def test_publishers_at_once(empty, draft):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": TOP}
    racers = {alias: subprocess.Popen([*PROGRAM, "race", empty.root, draft[0], alias], **pipes) for alias in "abc"}
    for racer in racers.values():
        racer.stdout.readline()
    for racer in racers.values():
        racer.stdin.close()
    while any(racer.poll() is None for racer in racers.values()):
        if empty.names():  # A reader sees only whole versions meanwhile.
            empty.resolve("toy")
            empty.versions("toy")[-1].open("cpu").close()
    told = {f"{alias}{turn}": int(line) for alias, racer in racers.items() for turn, line in enumerate(racer.stdout)}
    assert sorted(told.values()) == list(range(1, 13))
    assert empty.aliases("toy") == told | {"default": 1}


@pytest.mark.parametrize(
    ("action", "before", "outcomes"),
    [
        # Each outcome: the versions, the default, and the next publisher's number.
        ("publish", 0, {((), None, 1), ((), None, 2), ((1,), 1, 2)}),
        ("publish", 1, {((1,), 1, 2), ((1,), 1, 3), ((1, 2), 1, 3)}),
        ("alias", 2, {((1, 2), 1, 3), ((1, 2), 2, 3)}),
        ("remove", 2, {((1, 2), 1, 3), ((1,), 1, 3)}),
        ("remove_model", 2, {((1, 2), 1, 3), ((1,), 1, 3), ((), None, 3)}),
    ],
)
def test_a_kill_at_any_point(empty, draft, tmp_path, action, before, outcomes):
    empty.root.mkdir()
    for _ in range(before):
        empty.publish(*draft)
    run(*PROGRAM, "kill_everywhere", action, empty.root, draft[0], tmp_path / "killed")
    assert {whole(registry, draft) for registry in distinct(tmp_path / "killed")} == outcomes


def test_a_disk_that_fills_at_any_point(own_mounts, draft, tmp_path):
    (tmp_path / "disk").mkdir()
    said = json.loads(run(*own_mounts, *PROGRAM, "full_disk", tmp_path / "disk", draft[0], tmp_path / "full"))
    failures = [message for message in said["publish"] if message != "done"]
    assert len(failures) > 10
    assert all("No space left on device" in message for message in failures)
    assert not list(tmp_path.glob("full/*/.staging"))
    outcomes = {whole(registry, draft) for registry in distinct(tmp_path / "full")}
    assert outcomes == {((), None, 1), ((1,), 1, 2), ((1, 2), 1, 3)}
    # With no page free an alias stays as it was, and a version can still be removed to make room.
    assert "No space left" in said["last"][0]
    assert (said["aliases"], said["last"][1]) == ({"default": 1}, "done")


def test_a_read_only_volume(own_mounts, registry, draft):
    said = run(*own_mounts, *PROGRAM, "read_only", registry.root, draft[0])
    assert said.startswith("1 Can't write") and "Read-only file system" in said


def test_another_user_can_load_but_not_change(draft):
    if os.geteuid():
        pytest.skip("only root can become another user")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        registry = Registry(Path(folder, "registry"))
        registry.publish(*draft)
        said = run(*PROGRAM, "other_user", registry.root)
    assert said.startswith("1 Can't write") and "Permission denied" in said
