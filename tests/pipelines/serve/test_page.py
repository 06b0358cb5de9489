"""The page, in headless Chromium."""

import json
import math
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import SMOL
from tests.support.processes import serving

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")


@pytest.fixture(scope="module")
def server():
    with serving(SMOL, key="secret") as running:
        yield running


@pytest.fixture
def page(server):
    """At a phone's width, with the key typed in. Afterwards, nothing has come from elsewhere or overflowed."""
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=offline, chromium_sandbox=os.geteuid() != 0)
        page, urls, errors = browser.new_page(viewport={"width": 360, "height": 700}), [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", errors.append)
        page.goto(server.url)
        page.locator("#key").fill("secret")
        page.keyboard.press("Enter")
        expect(page.locator("#model")).to_have_text(SMOL)
        yield page
        assert all(url.startswith(server.url) for url in urls)
        assert not errors
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.locator("img, b").count() == 0


def test_chat_shows_markup_in_a_reply_as_text(page):
    forced = {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": MARKUP}}}}
    page.route("**/chat/completions", lambda route: route.continue_(post_data=route.request.post_data_json | forced))
    page.keyboard.type(MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator(".assistant")).to_have_text('"' + MARKUP.replace('"', '\\"') + '"', timeout=60000)
    expect(page.locator(".user")).to_have_text(MARKUP)


def test_probabilities_by_keyboard(page, smol):
    page.locator("#chat-tab").focus()
    text = "<b>The capital of France is Paris."
    for key in ("ArrowRight", "Enter", "Tab"):
        page.keyboard.press(key)
    page.keyboard.type(text)
    page.keyboard.press("Enter")
    expect(page.locator("#tokens")).to_have_text(text, timeout=60000)
    for key in ("Tab", "Tab", "ArrowLeft"):
        page.keyboard.press(key)
    scores = smol.score(text, logprobs=5).logprobs
    expect(page.locator("caption")).to_have_text(
        f'" Paris" had a probability of {math.exp(scores.token_logprobs[-2]):.1%}'
    )
    expect(page.locator("tr td:first-child")).to_have_text(list(map(json.dumps, scores.top_logprobs[-2])))
