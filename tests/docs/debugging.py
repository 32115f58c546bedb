"""Renews the output in docs/debugging.md: `python -m tests.docs.debugging [--record]`."""

import contextlib
import os
import re
import shlex
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from tests.docs import record_shop
from tests.support.programs import REPOSITORY
from tests.views.support import SHOP, explained, invoke

COMMAND = "python -m tests.docs.debugging"
PAGE = REPOSITORY / "docs" / "debugging.md"
EXAMPLE = re.compile(r"(```console\n\$ durafold (.*)\n)[^`]*?(?:`[^`\n]+`[^`]*?)*```")


@contextlib.contextmanager
def as_a_reader():
    """In UTC, long after the recording, and in a folder that may be written to."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.symlink(REPOSITORY / "fixtures", "fixtures")
        try:
            with mock.patch.dict(os.environ, TZ="UTC"), mock.patch("time.time", lambda: 4e9):
                time.tzset()
                yield
        finally:
            time.tzset()


def page():
    with as_a_reader():
        return EXAMPLE.sub(
            lambda it: f"{it[1]}{invoke(*shlex.split(it[2])).output}```", PAGE.read_text()
        )


def take_picture():
    from tests.support.browser import browser_tab, visit

    failures = [it["seq"] for it in explained(SHOP, "prices", "-n", 99)["chain"] if it["failure"]]
    size = {"width": 1280, "height": 780}
    with as_a_reader(), browser_tab(viewport=size, device_scale_factor=1.5) as tab:
        invoke("replay", "--html", "timeline.html", data=SHOP)
        visit(tab, Path("timeline.html").absolute(), failures[-2])
        tab.screenshot(path=PAGE.parent / "images" / "timeline.png")


if __name__ == "__main__":
    if "--record" in sys.argv:
        record_shop.record(SHOP)
        take_picture()
    PAGE.write_text(page())
