import hashlib
import io
import shutil
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from click.testing import CliRunner

from histovote.cli.main import main
from histovote.data.downloads import PUBLIC_SETS
from histovote.data.labelled import read_labelled
from tests.synthetic import write_dataset

NAMES = ["Top/01_TUMOR/a.tif", "Top/02_STROMA/b.tif", "Top/Thumbs.db", "__MACOSX/Top/._a.tif"]


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.ranges.append(self.headers["Range"])
        start = int(self.headers["Range"][6:-1]) if self.headers["Range"] and server.resumes else 0
        self.send_response(server.status or (206 if start else 200))
        self.send_header("Content-Length", str(len(server.body) - start))
        self.end_headers()
        self.wfile.write(server.body[start : server.cut])

    def log_message(self, *_):
        pass


@pytest.fixture
def publish(monkeypatch, tmp_path):
    """Makes kather2016 a small zip on a local server."""
    server = HTTPServer(("127.0.0.1", 0), Files)
    server.ranges, server.cut, server.status, server.resumes = [], None, None, True
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.chdir(tmp_path)

    def publish(names=NAMES):
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as zipped:
            for name in names:
                zipped.writestr(name, name * 20)
        server.body = body = buffer.getvalue()
        facts = {"size": len(body), "sha256": hashlib.sha256(body).hexdigest()}
        url = f"http://127.0.0.1:{server.server_port}/tiles.zip"
        monkeypatch.setitem(PUBLIC_SETS, "kather2016", replace(PUBLIC_SETS["kather2016"], url=url, **facts))
        return server

    publish()
    yield publish
    server.shutdown()
    server.server_close()


def run(*arguments):
    return CliRunner().invoke(main, ["data", *map(str, arguments)], catch_exceptions=False)


def listed(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_get_gives_class_folders_and_never_overwrites(publish, tmp_path):
    assert "2 tiles are in kather2016" in run("get", "kather2016").stdout
    assert listed(tmp_path) == [f"kather2016/{name}" for name in ("01_TUMOR/a.tif", "02_STROMA/b.tif", "CREDIT.txt")]
    assert read_labelled(tmp_path / "kather2016").classes == ("tumor", "stroma")
    assert "is not empty" in run("get", "kather2016").stderr
    assert len(publish().ranges) == 1


@pytest.mark.parametrize("resumes", [True, False])
def test_a_broken_download_is_resumed(publish, tmp_path, resumes):
    server = publish()
    server.cut, server.resumes = 500, resumes
    assert "closed after 500" in run("get", "kather2016").stderr
    server.cut = None
    assert run("get", "kather2016").exit_code == 0
    assert (server.ranges, len(listed(tmp_path))) == ([None, "bytes=500-"], 3)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda server: setattr(server, "body", server.body[:-1] + b"x"), "its SHA-256 is"),
        (lambda server: setattr(server, "body", b"<html>Sign in</html>"), "it has 20 bytes"),
        (lambda server: setattr(server, "body", server.body * 99), "is not the published zip"),
        (lambda server: setattr(server, "status", 404), "--from FILE"),
    ],
)
def test_a_wrong_download_leaves_nothing(publish, tmp_path, spoil, message):
    spoil(publish())
    result = run("get", "kather2016")
    assert (result.exit_code, message in result.stderr, list(tmp_path.iterdir())) == (1, True, [])


@pytest.mark.parametrize("name", ["Top/../../escaped.tif", "Top\\..\\..\\escaped.tif"])
def test_a_name_cannot_leave_the_folder(publish, tmp_path, name):
    publish([*NAMES, name])
    assert run("get", "kather2016", "--out", "deep/er/tiles").exit_code == 0
    assert listed(tmp_path) == [f"deep/er/tiles/{n}" for n in ("01_TUMOR/a.tif", "02_STROMA/b.tif", "CREDIT.txt")]


def test_a_zip_from_elsewhere_needs_no_network(publish, tmp_path):
    server = publish()
    (tmp_path / "my.zip").write_bytes(server.body)
    (tmp_path / "empty").mkdir()
    assert run("get", "kather2016", "--from", "my.zip", "--out", "empty").exit_code == 0
    assert (server.ranges, len(listed(tmp_path))) == ([], 4)
    assert "No such file" in run("get", "kather2016", "--from", "typo.zip").stderr


def test_check_shows_groups_copies_and_unreadable_tiles(tmp_path):
    folder = write_dataset(tmp_path, per_class=4)
    shutil.copy(folder / "01_TUMOR/slide0_0000.png", folder / "01_TUMOR/slide9_copy.png")
    lines = [line.split() for line in run("check", folder, "--group-by", r"slide(\d)").stdout.splitlines()]
    assert ["tumor", "5", "5"] in lines
    assert ["01_TUMOR/slide0_0000.png", "=", "01_TUMOR/slide9_copy.png"] in lines
    (folder / "01_TUMOR/broken.png").touch()
    result = run("check", folder)
    assert (result.exit_code, "broken.png" in result.stderr) == (1, True)


def test_check_names_copies_whose_labels_disagree(tmp_path):
    folder = write_dataset(tmp_path, per_class=8)
    for tile in sorted((folder / "01_TUMOR").iterdir()):
        shutil.copy(tile, tile.with_stem(f"{tile.stem}-copy"))
    last = max((folder / "02_STROMA").iterdir())
    shutil.copy(last, folder / "01_TUMOR/moved.png")
    output = run("check", folder).stdout
    assert "labels that disagree, in 1 of" in output
    assert f"02_STROMA/{last.name} (stroma) = 01_TUMOR/moved.png (tumor)" in output


def test_check_gives_each_cause_once(tmp_path):
    folder = write_dataset(tmp_path, per_class=1)
    for number in range(30):
        (folder / f"01_TUMOR/broken{number}.png").write_text("no")
    short, whole = run("check", folder).stderr, run("check", folder, "--all").stderr
    assert (short.count("broken"), "30 like this" in short, whole.count("broken")) == (5, True, 30)
