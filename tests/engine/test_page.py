"""The live page, in a real browser."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import stream_engine as se
from engines import Tap, running
from media import needs, pictures, wait_for
from stream_engine.runtime import engine
from support import PLAIN, tiny_net

pytestmark = needs("chromium")
expect.set_options(timeout=30_000)

ODD = "<img src=x onerror=alert(1)> & \"'"
IMAGES = pictures(64) // 4 + np.random.default_rng(1).integers(0, 190, (64, 1, 1, 3), np.uint8)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", faults.append)
        page.on(
            "dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append(dialog)
        )
        yield page
    assert not faults


def part(card, name):
    return card.locator(f"[data-is={name}]")


def test_it_shows_each_stream_and_its_controls_work(page, project, monkeypatch):
    monkeypatch.setattr(engine, "HISTORY_SECONDS", 0.1)
    labels = se.adapt(tiny_net(), "frozen", **PLAIN).predict(IMAGES.transpose(0, 3, 1, 2)).classes.tolist()
    options = {"method": "tent", "guard": False, "shadow": 1, "state": "state", "options": {"lr": 0.5}}
    with running(
        {ODD: Tap(), "plain": Tap()}, class_names=[f"<b>{c}</b>" for c in "abcde"], **options
    ) as run:
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(run.url)
        card = page.locator("article").first
        expect(part(card, "stale")).to_have_text("No frame yet")
        last = run.feed(ODD, IMAGES, labels)[-1]
        expect(part(card, "name")).to_have_text(ODD)
        expect(part(card, "answer")).to_have_text(last["class_name"])
        expect(part(card, "frames")).to_have_text("64")
        expect(part(card, "picture")).to_have_js_property("naturalWidth", 8)
        run.feed(ODD, IMAGES, labels)
        expect(part(card, "verdict")).to_contain_text("Harming")
        expect(page.locator("#alarms")).to_have_text(f"Needs attention: {ODD}")
        expect(part(card, "legend")).to_contain_text("frozen 100.0%")
        wait_for(lambda: "L" in card.locator("path.adapted").get_attribute("d"))

        card.get_by_role("button", name="Freeze").click()
        expect(part(card, "badges")).to_contain_text("not learning")
        assert (run.metrics()["learning", ODD], run.metrics()["learning", "plain"]) == (0, 1)
        for button, result in (
            ("Resume", "go on"),
            ("Answer with frozen", "shadow"),
            ("Reset", "reset"),
            ("Roll back", "rolled"),
        ):
            card.get_by_role("button", name=button).click()
            expect(card.locator("li").first).to_contain_text(result)
        page.get_by_role("button", name="Checkpoint now").click()
        expect(page.locator("#toast")).to_contain_text("Wrote checkpoint")

        run.feed("plain", IMAGES)
        other = page.locator("article").nth(1)
        expect(part(other, "frame")).to_have_text("frame 63")
        other.get_by_placeholder("true class").fill("<b>a</b>")
        other.get_by_role("button", name="Send label").click()
        expect(page.locator("#toast")).to_have_text("Label taken.")
        other.get_by_role("button", name="Remove").click()
        expect(page.locator("article")).to_have_count(1)
        page.get_by_role("button", name="Add stream").click()
        page.get_by_label("Name").fill("clip")
        page.get_by_label("Source").fill("line.avi")
        page.get_by_role("button", name="Add", exact=True).click()
        expect(part(page.locator("article").nth(1), "frames")).to_have_text("70")
        assert page.locator("img").count() == 2 and page.locator("b:not([data-is])").count() == 0
        assert all(url.removeprefix("blob:").startswith(run.url) for url in requested)
    expect(page.locator("#alarms")).to_contain_text("does not answer")


def test_it_asks_for_the_token(page, monkeypatch):
    monkeypatch.setenv("STREAM_ENGINE_TOKEN", token := "0123456789abcdef")
    with running({"a": Tap()}) as run:
        run.feed("a", IMAGES)
        page.goto(run.url)
        page.get_by_label("This engine needs its token").fill(token)
        assert page.locator("article").count() == 0
        page.get_by_role("button", name="Open").click()
        expect(part(page, "picture")).to_have_js_property("naturalWidth", 8)


ATTEMPTS = """async (url) => {
  await fetch(`${url}/api/freeze`, {method: "POST", mode: "no-cors", body: new Blob(["{}"])}).catch(() => {});
  const read = await fetch(`${url}/api/status`).then(() => true, () => false);
  const image = Object.assign(new Image(), {src: `${url}/api/picture`});
  return [read, await image.decode().then(() => true, () => false)];
}"""


class Blank(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()


def test_another_page_in_the_browser_gets_neither_frames_nor_controls(page):
    with running({"a": Tap()}) as run, ThreadingHTTPServer(("127.0.0.1", 0), Blank) as elsewhere:
        threading.Thread(target=elsewhere.serve_forever, args=(0.05,), daemon=True).start()
        run.feed("a", IMAGES)
        page.goto(f"http://127.0.0.1:{elsewhere.server_port}/")
        assert page.evaluate(ATTEMPTS, run.url) == [False, False] and run.metrics()["learning", "a"] == 1
        page.goto(run.url)
        assert page.evaluate(ATTEMPTS, run.url) == [True, True]
        elsewhere.shutdown()


def test_an_operator_picks_offered_frames_and_names_them(page):
    with running({"a": Tap()}, teach=True) as run:
        run.feed("a", IMAGES)
        page.goto(run.url)
        page.get_by_role("button", name="Teach a class").click()
        expect(page.locator(".offers img").first).to_have_js_property("naturalWidth", 8)
        (picked := page.get_by_role("checkbox").first).check()
        frame = int(picked.get_attribute("value"))
        page.get_by_label("Class of the picked frames").fill(ODD)
        page.get_by_role("button", name="Teach", exact=True).click()
        expect(page.locator("#toast")).to_have_text(f"Learned from 1 frames. New class: {ODD}.")
        expect(part(page, "extras")).to_contain_text(f"added classes: {ODD}")
        assert run.feed("a", IMAGES[frame : frame + 1])[0]["class_name"] == ODD
