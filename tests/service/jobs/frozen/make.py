"""How `workspace-553e7fc.zip` was made. Run it with that commit's `app` and `tests` on the path, and the zip's name.

It holds a workspace, the registry and the `--slides` folder that it was used with, and what the routes then answered.
"""

import io
import json
import shutil
import sys
import tempfile
import zipfile
import zlib
from pathlib import Path

from fastapi.testclient import TestClient
from PIL import Image

from histovote.registry import Registry
from histovote.service.app import create_app
from histovote.service.settings import Settings
from histovote.slides.outputs import class_map
from tests.service.jobs.client import Api
from tests.serving import encode
from tests.slides.makers import mosaic, write_svs
from tests.synthetic import make_tile, write_version

class_map._PANEL = 48  # Maps of the usual size would take 4 MB.

with tempfile.TemporaryDirectory() as folder:
    scratch, root = Path(folder), Path(folder, "kept")
    Registry(root / "registry").publish(scratch / "toy", write_version(scratch / "toy"))

    def slide(path, seed, rows=3, **more):
        return write_svs(path, mosaic(rows, 4, margin=1, seed=seed)[0], compression="jpeg", **more)

    places = {name: root / name for name in ("registry", "workspace", "slides")}
    for seed, name in enumerate(("stays.svs", "moves.svs"), 1):
        slide(root / "slides" / name, seed, rows=2)
    with TestClient(create_app(Settings(ref="toy", device="cpu", **places)), "http://localhost") as client:
        api = Api(client)
        ids = [api.scan(slide(scratch / "Case 7.svs", 0))["id"]]
        ids += [api.ended(api.call("POST", f"slides?path={name}")["id"])["id"] for name in ("stays.svs", "moves.svs")]
        api.scan(slide(scratch / "cascade.svs", 3, rows=1), cascade=True, fusion="mean")
        api.ended(api.send(slide(scratch / "no scale.svs", 4, rows=1, mpp=None)))
        for id in ids:
            names = [{"lympho": "follicle"}.get(name, name) for name in api.classes(id).values()]
            api.call("PATCH", f"slides/{id}/labels", json=dict(enumerate(names[:7])))
        api.call("POST", "labels/images?label=tumor", content=encode(make_tile(seed=1)))
        api.call("POST", "labels/images?label=stroma&mpp=0.25", content=encode(make_tile("stroma", 128, seed=2)))
        api.train()
        jobs = [api.ended(job["id"]) for job in api.get("slides")["slides"]]
        api.call("PUT", "promotion?model=toy-corrected@1")
        paths = ["slides", "labels", "training", "promotion", *(f"slides/{job['id']}/answers" for job in jobs)]
        (root / "answered.json").write_text(json.dumps({path: api.get(path) for path in paths}))
        with zipfile.ZipFile(io.BytesIO(api.get("labels.zip"))) as export:
            pixels = {name: Image.open(export.open(name)).tobytes() for name in export.namelist()[1:]}
        (root / "tiles.json").write_text(json.dumps({name: zlib.crc32(data) for name, data in pixels.items()}))
    shutil.make_archive(sys.argv[1].removesuffix(".zip"), "zip", root)
