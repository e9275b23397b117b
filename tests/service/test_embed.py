import numpy as np
import pytest

from tests.registry.networks import SIZE, add_transformer, tokens
from tests.serving import WORKERS, encode, form
from tests.synthetic import make_tiles

TILES = make_tiles(1, size=SIZE)[0]


@pytest.fixture
def client(registry, serve, tmp_path):
    add_transformer(registry, tmp_path)
    return serve(registry.root, "--workers", WORKERS).client


def test_each_file_gets_its_embedding_or_its_error(client, registry):
    files = [encode(TILES[0]), b"text", *map(encode, TILES[1:])]
    answer = client.post("/api/v1/embed?encoder=tiny", files=form(files)).raise_for_status().json()
    assert answer["encoder"] == {"name": "tiny", "digest": registry.encoders.get("tiny").digest, "precision": "float32"}
    results = answer["results"]
    assert [(each["index"], each["source"]) for each in results] == [(n, f"{n}.png") for n in range(5)]
    bad = results.pop(1)
    assert (bad["status"], bad["embedding"], bad["error"]["code"]) == ("error", None, "not_an_image")
    np.testing.assert_allclose([each["embedding"] for each in results], tokens(TILES)[:, 0], atol=1e-4)

    assert client.post("/api/v1/embed?encoder=tiny", files=form([b"text"])).status_code == 422
    assert client.post("/api/v1/embed?encodr=tiny", files=form(files)).status_code == 422
    unknown = client.post("/api/v1/embed?encoder=../toy", files=form(files))
    assert unknown.status_code == 404 and "tiny" in unknown.text
    default = client.post("/api/v1/embed", content=files[0], headers={"Content-Type": "image/png"}).json()
    assert default["encoder"]["name"] == "kather-resnet18" and default["results"][0]["status"] == "ok"
