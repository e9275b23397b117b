"""Programs that test_durability.py runs: `python -m tests.registry.failure_programs NAME ARGUMENT...`."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import filelock  # noqa: F401 - imported once here, not in every fork

import histovote.model.model
import histovote.registry.graphs  # noqa: F401
from histovote.errors import ModelError
from histovote.model.card import read_card
from histovote.registry import Registry

DISK_CALLS = {"open", "write", "sendfile", "copy_file_range", "mkdir", "rename", "replace", "unlink", "rmdir"}


def change(action, root, draft):
    registry = Registry(root)
    match action:
        case "publish":
            return registry.publish(Path(draft), read_card(Path(draft))).number
        case "alias":
            registry.set_alias("toy", "default", 2)
        case "remove":
            registry.remove("toy@2")
        case "remove_model":
            registry.remove_model("toy")
    return None


def race(root, draft, alias):
    print(flush=True)
    sys.stdin.read()
    for turn in range(4):
        number = change("publish", root, draft)
        Registry(root).set_alias("toy", f"{alias}{turn}", number)
        print(number)


def kill_everywhere(action, template, draft, out):
    """Copy the registry to out/N, and change it in a process that gets SIGKILL after its Nth call to the disk."""
    for step in itertools.count():
        root = shutil.copytree(template, Path(out, str(step)))
        if not (child := os.fork()):
            die_after(step)
            change(action, root, draft)
            os._exit(0)
        if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            sys.exit(code)


def die_after(step):
    calls = itertools.count()

    def watch(_frame, event, function):
        if event != "c_return" or function.__name__ not in DISK_CALLS or isinstance(function.__self__, str):
            return
        if next(calls) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)


def fill(path, spare=0):
    with suppress(OSError), path.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    os.truncate(path, path.stat().st_size - spare)


def attempt(*arguments):
    try:
        change(*arguments)
    except ModelError as error:
        return error.message
    return "done"


def full_disk(disk, draft, out):
    """Publish with one more free page each time, on a real small file system, and keep a copy of each outcome."""
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], check=True)
    root, ballast, said = Path(disk, "registry"), Path(disk, "ballast"), []
    for _ in range(2):
        for pages in itertools.count():
            fill(ballast, pages * 4096)
            said.append(attempt("publish", root, draft))
            shutil.copytree(root, Path(out, str(len(said))))
            if said[-1] == "done":
                break
    fill(ballast)
    last = [attempt(action, root, draft) for action in ("alias", "remove")]
    print(json.dumps({"publish": said, "last": last, "aliases": Registry(root).aliases("toy")}))


def read_only(root, draft):
    subprocess.run(["mount", "--bind", "-o", "ro", root, root], check=True)
    print(Registry(root).load("toy").card.version, attempt("publish", root, draft))


def other_user(root):
    Registry(root).load("toy").close()  # The interpreter's own files may be out of the other user's reach.
    os.setgroups([])
    os.setgid(65534)
    os.setuid(65534)
    print(Registry(root).load("toy").card.version, attempt("publish", root, root + "/toy/1"))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
