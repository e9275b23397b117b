"""The OpenAPI page, in a real browser that can reach no other host."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.serving import encode
from tests.synthetic import make_tile


@pytest.fixture
def docs(page):
    faults = []
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    yield page
    assert not faults


def expand(page, name):
    operation = page.locator(f".opblock[id$='-{name}']")
    operation.locator(".opblock-summary-control").click()
    return operation


def execute(page, operation):
    with page.expect_response(lambda response: response.request.method == "POST") as answer:
        operation.get_by_role("button", name="Execute").click()
    return answer.value


def tiff(name, size=64):
    return {"name": f"{name}.tif", "mimeType": "image/tiff", "buffer": encode(make_tile(name, size), "TIFF")}


def test_the_files_in_the_picker_are_sent_with_the_key(registry, serve, docs):
    server = serve(registry.root, env={"HISTOVOTE_API_KEY": "sesame"})
    docs.goto(f"{server.url}/docs")
    docs.locator("button.authorize").click()
    docs.locator("#api_key_value").fill("sesame")
    docs.get_by_label("Apply credentials").first.click()
    docs.locator("button.close-modal").click()

    operation = expand(docs, "predict")
    for names in (["tumor", "stroma"], ["stroma"]):
        operation.locator("input[type=file]").set_input_files([tiff(name) for name in names])
        results = execute(docs, operation).json()["results"]
        assert [(each["source"], each["label"]) for each in results] == [(f"{name}.tif", name) for name in names]
        expect(operation.locator(".live-responses-table")).to_contain_text("stroma.tif")


@pytest.mark.parametrize("steps", [["Reset"], ["Cancel", "Try it out"], ["collapse", "collapse"], ["Remove"]])
def test_the_files_that_are_named_are_those_that_are_sent(server, page, steps):
    page.goto(f"{server.url}/docs")
    operation = expand(page, "predict")
    named = operation.get_by_role("status")
    operation.locator("input[type=file]").set_input_files([tiff("tumor"), tiff("stroma")])
    expect(named).to_have_text("tumor.tif, stroma.tif")
    for step in steps:
        expand(page, "predict") if step == "collapse" else operation.get_by_role("button", name=step).click()
    if steps[0] in ("Reset", "Remove"):
        expect(named).to_have_text("No file is chosen.")
    shown = [name for name in ("tumor.tif", "stroma.tif") if name in named.inner_text()]
    assert [each["source"] for each in execute(page, operation).json().get("results", [])] == shown


def test_a_long_answer_is_cut_short_and_can_be_saved_and_the_v2_example_works(server, docs):
    docs.goto(f"{server.url}/docs")
    operation = expand(docs, "explain")
    operation.locator("input[type=file]").set_input_files(tiff("tumor", 640))
    execute(docs, operation)
    with docs.expect_download() as download:
        operation.get_by_role("button", name="Download all of it").click()
    assert download.value.suggested_filename == "explain.json"
    assert len(json.loads(Path(download.value.path()).read_text())["fused"]) == 160
    assert operation.locator(".live-responses-table *").count() < 100

    operation = expand(docs, "model_infer")
    operation.get_by_placeholder("ref").fill("toy")
    answer = execute(docs, operation)
    assert answer.status == 200
    assert {output["name"]: output["data"] for output in answer.json()["outputs"]}["label"] == ["empty"]
