"""`make demo` in small, then its ONNX file in the page of examples/browser, in headless Chromium."""

import functools
import http.server
import re
import shutil
import threading
from pathlib import Path

import composer
import keras
import music
import numpy as np
import piano_roll
import pytest
from playwright.sync_api import expect, sync_playwright

PAGE = Path(__file__).parents[2] / "examples/browser"
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
TOKENS = [composer.START, *np.random.default_rng(0).integers(composer.READABLE, size=40).tolist()]

pytestmark = pytest.mark.skipif(
    not CHROMIUM or not (PAGE / "node_modules").exists(),
    reason="needs Chromium on PATH, and `npm install` in examples/browser",
)


@pytest.fixture
def page(tmp_path):
    """A browser tab whose addresses lead to `tmp_path`, with the page under /page/."""
    (tmp_path / "page").symlink_to(PAGE)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        sync_playwright() as playwright,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM, args=[loopback_only, "--disable-gpu"], timeout=0
        )
        page = browser.new_page(base_url=f"http://127.0.0.1:{server.server_port}")
        page.set_default_timeout(600_000)
        expect.set_options(timeout=600_000)
        yield page
        browser.close()
        server.shutdown()


def settled_status(page, pattern):
    status = page.get_by_role("status")
    expect(status).to_have_text(re.compile(f"{pattern}|Error"))
    return status.text_content()


def test_the_demo_model_learns_then_composes_and_plays_in_a_browser(run_example, page, monkeypatch):
    # Beating the script's 6-gram baseline takes a full run, so the bar here is a unigram model.
    monkeypatch.setattr(composer, "ngram_loss", functools.partial(composer.ngram_loss, order=1))
    demo = run_example("music", "--demo", "--beats", 2, QUICK_UPDATES=120, UPDATES_A_ROUND=10)
    assert demo.metrics["composer_test_nll"] < 0.8 * demo.metrics["ngram_baseline_nll"]
    page.goto("/page/?model=/missing")
    assert "/missing/composer.json is missing" in settled_status(page, "Ready")

    page.goto("/page/?model=/out")
    assert settled_status(page, "Ready") == "Ready."
    logits = page.evaluate(
        """async (tokens) => {
            const { load, stream } = await import("./composer.js");
            const next = stream((await load("/out")).session);
            const rows = [];
            for (const token of tokens) rows.push([...(await next(token))]);
            return rows;
        }""",
        TOKENS,
    )
    model = keras.saving.load_model(demo.out / "composer.keras")
    np.testing.assert_allclose(logits, model(np.array([TOKENS]))[0], atol=1e-4)

    # With a model that dictates a piece, the page must read the tokens of training and write its notes.
    notes = [(21, 0, 2), (25, 0, 1), (25, 1, 2), (30, 3, 20)]
    inputs, targets = music.composer_example(piano_roll.from_notes(notes))
    read, written = page.evaluate(
        """async (logits) => {
            const { load, compose } = await import("./composer.js");
            const read = [];
            const run = ({ tokens }) => ({ output_0: { data: logits[read.push(tokens.data[0]) - 1] } });
            const model = { ...(await load("/out")), session: { inputMetadata: [], run } };
            return [read, (await compose(model, 20, 1)).map((n) => [n.pitch, n.start, n.end])];
        }""",
        (100 * np.eye(composer.CHOICES)[targets]).tolist(),
    )
    assert read == inputs.tolist() and list(map(tuple, written)) == notes

    page.get_by_label("Temperature").fill("3")  # A barely trained model would choose silence.
    page.get_by_label("Beats").fill("32")
    page.get_by_role("button", name="Compose").click()
    assert re.match(r"Composed [1-9]\d* notes", settled_status(page, "Composed"))

    sound = page.evaluate(
        """async () => {
            const audio = new OfflineAudioContext(1, 8000, 8000);
            (await import("./sound.js")).play(audio, [{ pitch: 69, start: 0, end: 2 }], 0.5);
            return [...(await audio.startRendering()).getChannelData(0)];
        }"""
    )
    assert np.abs(np.fft.rfft(sound)).argmax() == 440
