"""The OpenAPI page, in a real browser that can reach no other host."""

from tests.serving import encode
from tests.synthetic import make_tile


def test_the_page_uploads_several_tiles_with_the_key(registry, serve, page):
    server = serve(registry.root, env={"HISTOVOTE_API_KEY": "sesame"})
    faults = []
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", faults.append)
    page.goto(f"{server.url}/docs")

    page.locator("button.authorize").click()
    page.locator("#api_key_value").fill("sesame")
    page.get_by_label("Apply credentials").first.click()
    page.locator("button.close-modal").click()

    operation = page.locator("#operations-Classify-predict")
    operation.locator(".opblock-summary-control").click()
    pickers = operation.locator("input[type=file]")
    operation.locator(".json-schema-form-item-add").click()
    for number, name in enumerate(["tumor", "stroma"]):
        file = {"name": f"{name}.tif", "mimeType": "image/tiff", "buffer": encode(make_tile(name), "TIFF")}
        pickers.nth(number).set_input_files(file)
    with page.expect_response("**/api/v1/predict*") as answer:
        operation.get_by_role("button", name="Execute").click()

    results = answer.value.json()["results"]
    assert [(each["source"], each["label"]) for each in results] == [("tumor.tif", "tumor"), ("stroma.tif", "stroma")]
    assert "stroma.tif" in operation.locator(".live-responses-table").inner_text()
    assert not faults
