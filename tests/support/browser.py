"""Headless Chromium, for pages in local files. It is given no way to reach a network."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@contextlib.contextmanager
def browser_tab(**options):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_OFFLINE)
        try:
            options = {"viewport": {"width": 1400, "height": 860}, **options}
            tab = browser.new_context(offline=True, timezone_id="UTC", **options).new_page()
            tab.set_default_timeout(90_000)
            yield tab
        finally:
            browser.close()


def visit(tab, file, seq=""):
    tab.goto(f"{file.as_uri()}#{seq}")
    tab.wait_for_selector("body[data-ready]", state="attached")
    settle(tab)


def settle(tab):
    """Waits for the frame in which the page draws."""
    tab.evaluate("() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
