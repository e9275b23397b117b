"""The main flow in the system's own Firefox, which Playwright drives through WebDriver BiDi."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.service.page.samples import NOISE, STROMA, TUMOR, region
from tests.serving import wait_for


@pytest.fixture
def page():
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("Firefox is not installed")
    # With no proxy and no names, it can't fetch anything for itself.
    offline = {
        "network.proxy.type": 0,
        "network.dns.disabled": True,
        "datareporting.policy.dataSubmissionEnabled": False,
    }
    with sync_playwright() as playwright:
        browser = playwright.firefox.launch(channel="moz-firefox", executable_path=program, firefox_user_prefs=offline)
        yield browser.new_page()
        browser.close()


def test_images_are_classified_reviewed_and_saved(user):
    user.add({"a.png": TUMOR, "b.png": STROMA, "c.png": NOISE, "d.png": region("tumor lympho")})
    expect(user.cells).to_contain_text(["tumor", "stroma", "Rejected", "Mixed"])
    expect(user.cells.first.locator("img")).to_have_js_property("naturalWidth", 64)
    wait_for(lambda: user.painted((0.5, 0.5))[0][3])
    user.cells.first.press("End")
    user.detail.get_by_role("application").last.press("ArrowRight")
    expect(user.detail).to_contain_text("This window: lympho")
    user.filter_class("tumor")
    user.choose("Fusion rule", "mean")
    user.settle()
    assert [(row["source"], row["verdict"]) for row in user.download()] == [("a.png", "confident"), ("d.png", "mixed")]
    user.button("Report").click()
    expect(user.page.get_by_role("dialog").locator("iframe")).to_be_visible()
