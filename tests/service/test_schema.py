"""schemathesis, against a real process: no 5xx, and no answer that breaks our own schema."""

import base64
import subprocess
import sys

import schemathesis

from tests.serving import encode, form
from tests.synthetic import make_mosaic, make_tile

# Left to itself, the fuzzer would seldom name a model that exists.
CONFIG = """
[parameters]
"path.ref" = "toy"
"path.version" = "1"
"""


def test_schemathesis_finds_nothing(server, tmp_path):
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run"]
    command += [f"{server.url}/openapi.json", "--max-examples", "15", "--generation-deterministic"]
    # No schema can say that bytes must be an image, so the service does refuse requests that fit its own.
    command += ["--checks", "all", "--exclude-checks", "positive_data_acceptance"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stdout + run.stderr
    assert server.metric("histovote_requests_total", route="/v2/models/{ref}/infer") > 10


def test_real_answers_match_the_schema(server):
    """The fuzzer makes no images, so it never sees a 200 from these."""
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    files = [encode(make_tile()), encode(make_mosaic([["tumor", "stroma"]])), b"bad"]
    response = server.client.post("/api/v1/predict?grid=true", files=form(files))
    assert response.status_code == 200
    response.request.read()
    schema["/api/v1/predict"]["POST"].validate_response(response)
    tensor = {"name": "images", "datatype": "BYTES", "shape": [1], "data": [base64.b64encode(files[0]).decode()]}
    response = server.client.post("/v2/models/toy/infer", json={"inputs": [tensor]})
    assert response.status_code == 200
    schema["/v2/models/{ref}/infer"]["POST"].validate_response(response)
