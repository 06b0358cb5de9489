"""The page, in headless Chromium."""

import contextlib
import json
import math
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import MINILM, SMOL
from tests.support.processes import serving

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
pytestmark = [pytest.mark.heavy, pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")]


@pytest.fixture(scope="module")
def server():
    with serving(SMOL, key="secret") as running:
        yield running


@contextlib.contextmanager
def opened(server):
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
        yield page
        assert all(url.startswith(server.url) for url in urls)
        assert not errors
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.locator("img, b").count() == 0


@pytest.fixture
def page(server):
    with opened(server) as page:
        expect(page.locator("#model")).to_have_text(SMOL)
        yield page


def test_choosing_among_the_models_that_generate(parrot):
    names = [f"--model-name={name}" for name in (MARKUP, "embedder", "smol")]
    with serving(parrot, "-m", MINILM, "-m", SMOL, *names, key="secret") as server, opened(server) as page:
        expect(page.locator("#models option")).to_have_text([MARKUP, "smol"])
        expect(page.get_by_label("Model")).to_have_value("smol")
        page.get_by_label("Model").select_option(MARKUP)
        page.locator("#message").fill("Hi")
        page.keyboard.press("Enter")
        expect(page.locator(".assistant")).to_have_text("It is so.", timeout=60000)


def test_chat_shows_markup_in_a_reply_as_text(page):
    forced = {"guided_choice": [MARKUP]}
    page.route("**/chat/completions", lambda route: route.continue_(post_data=route.request.post_data_json | forced))
    page.keyboard.type(MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator(".assistant")).to_have_text(MARKUP, timeout=60000)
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


def assert_in_window(locator):
    """Whole, and with nothing on top of it."""
    expect(locator).to_be_in_viewport(ratio=1)
    assert locator.evaluate("""(element) => {
        const box = element.getClientRects()[0];
        return element.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
    }""")


def with_options(page, **options):
    page.route("**/chat/completions", lambda route: route.continue_(post_data=route.request.post_data_json | options))


def say(page, text):
    page.locator("#message").fill(text)
    page.keyboard.press("Enter")


def score(page, text):
    page.locator("#score-tab").click()
    page.locator("#text").fill(text)
    page.keyboard.press("Enter")


def test_errors_and_notices_are_in_the_window_of_a_long_chat(page):
    with_options(page, max_tokens=2, ignore_eos=True)
    say(page, "A line\n" * 60)
    expect(page.locator(".notice")).to_contain_text("cut off", timeout=60000)
    assert_in_window(page.locator(".notice"))
    assert page.evaluate("scrollY") > 700
    say(page, "word " * 9000)
    expect(page.locator("#error")).to_contain_text("too long for the model's context. Shorten it, or start a new chat")
    assert_in_window(page.locator("#error"))
    page.route("**/chat/completions", lambda route: route.abort("connectionrefused"))
    say(page, "Still there?")
    expect(page.locator("#error")).to_contain_text("Check that `pipelines serve` is running")
    assert_in_window(page.locator("#error"))
    expect(page.locator("#message")).to_have_value("Still there?")


def test_the_view_and_the_controls_stay_where_they_are(page):
    with_options(page, ignore_eos=True)
    stop = page.locator("#stop").bounding_box()
    say(page, "Tell a long story.\n" * 40)
    reply = page.locator(".assistant")

    def wait_for_more():
        length = len(reply.text_content())
        page.wait_for_function(f"() => document.querySelector('.assistant').textContent.length > {length + 100}")

    wait_for_more()
    assert page.evaluate("scrollY + innerHeight - document.documentElement.scrollHeight") >= -2
    page.evaluate("scrollTo(0, 100)")
    wait_for_more()
    assert page.locator("#stop").bounding_box() == stop
    for _ in range(2):
        page.mouse.click(stop["x"] + 10, stop["y"] + 10)
        expect(page.locator("#send")).to_be_enabled()
    assert (page.evaluate("scrollY"), page.locator("#turns p").count()) == (100, 2)


def test_characters_of_several_tokens_read_as_typed(page, smol):
    text = "Thanks 👍🏽 🇫🇷 日本語"
    score(page, text)
    expect(page.locator("#tokens")).to_have_text(text, timeout=60000)
    assert page.locator("#tokens span").all_text_contents()[:3] == ["Thanks", " 👍🏽", " 🇫🇷"]
    page.locator("#tokens span").nth(1).click()
    page.get_by_role("button", name="Part 2", exact=True).click()
    parts, logprob = len(smol.tokenize(" 👍🏽")), smol.score(text).logprobs.token_logprobs[2]
    expect(page.locator("caption")).to_have_text(
        f'Part 2 of {parts} of " 👍🏽" had a probability of {math.exp(logprob):.1%}'
    )
    assert "part of a character (" in page.locator("tr.actual").text_content()
    assert "bytes:" not in page.locator("#details").text_content()


def test_an_early_tokens_alternatives_are_in_the_window(page):
    score(page, "The capital of France is Paris.\n" * 30)
    for index in (1, 100):
        token = page.locator("#tokens span").nth(index)
        token.focus()
        for shown in (token, page.locator("caption"), page.locator("tr").last):
            assert_in_window(shown)


def test_the_newest_text_wins_and_work_shows(page):
    held = []
    page.route("**/v1/completions", lambda route: held.append(route), times=1)
    score(page, "An old text")
    assert_in_window(page.locator("#scoring"))
    with page.expect_event("requestfailed"):
        score(page, "A new text")
    expect(page.locator("#tokens")).to_have_text("A new text", timeout=60000)
    expect(page.locator("#scoring")).to_be_hidden()


def test_reasoning_is_folded_above_the_answer(page):
    deltas = {"content": "", "reasoning_content": MARKUP}, {"content": "Yes."}
    events = [*(json.dumps({"choices": [{"delta": delta}]}) for delta in deltas), "[DONE]"]
    page.route("**/chat/completions", lambda route: route.fulfill(body="".join(f"data: {each}\n\n" for each in events)))
    page.keyboard.type("Hi")
    page.keyboard.press("Enter")
    expect(page.locator(".reasoning + .assistant")).to_have_text("Yes.")
    expect(page.locator(".reasoning p")).to_be_hidden()
    page.locator("summary").click()
    expect(page.locator(".reasoning p")).to_have_text(MARKUP, use_inner_text=True)
