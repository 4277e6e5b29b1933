"""Chromium, and the checks that every page must pass. SOBA_SCREENSHOTS is a folder for pictures."""

import contextlib
import os
import sys
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from support.programs import lacking, need

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
PHONE, DESKTOP = {"width": 375, "height": 700}, {"width": 1100, "height": 760}

_PICTURES = os.environ.get("SOBA_SCREENSHOTS")
_AXE = Path(sys.prefix) / "node/node_modules/axe-core/axe.min.js"

expect.set_options(timeout=30_000)


@contextlib.contextmanager
def chromium():
    """Yields a function that opens a page in a new profile. A script's error fails the test."""
    faults = []

    def watch(page):
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))

    def new_page(**options):
        context = browser.new_context(**{"viewport": DESKTOP} | options)
        context.on("page", watch)
        return context.new_page()

    with sync_playwright() as playwright:
        # The test's own temp folder has too long a path for Chromium's socket.
        env = os.environ | {"TMPDIR": "/tmp"}
        browser = playwright.chromium.launch(executable_path=need("chromium"), env=env)
        yield new_page
        browser.close()
    assert faults == []


def check_page(page, name):
    """On a phone and a desktop, in dark and light: it fits, passes axe-core and has no markup."""
    if not _AXE.exists():
        lacking("axe-core is not installed")
    assert page.locator("main b, main img").count() == 0
    page.evaluate(_AXE.read_text())
    earlier = page.viewport_size
    for size, scheme in ((PHONE, "dark"), (DESKTOP, "light")):
        page.set_viewport_size(size)
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
        if _PICTURES:
            page.screenshot(path=f"{_PICTURES}/{name}-{size['width']}.png", full_page=True)
        violations = page.evaluate("axe.run({preload: false}).then((all) => all.violations)")
        assert [(one["id"], one["nodes"][0]["html"]) for one in violations] == []
    page.set_viewport_size(earlier)
