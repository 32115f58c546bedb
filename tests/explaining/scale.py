"""Measures `why` and the timeline on long logs: `python -m tests.explaining.scale`."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

from tests.explaining.support import APP, fill
from tests.support.browser import browser_tab, settle, visit
from tests.support.programs import DURAFOLD, ENVIRONMENT

# The command's own peak: what the kernel reports for a child includes its parent's at the fork.
_PEAK = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read())); "


def measure(what, data, *arguments):
    argv = [*DURAFOLD[:-1], _PEAK + DURAFOLD[-1], *arguments, *APP, "--data-dir", data]
    before = sum(os.times()[2:4])
    said = subprocess.check_output(argv, env=ENVIRONMENT, text=True)
    peak = int(said.partition("VmHWM:")[2].split()[0]) // 1024
    print(f"{what}: {sum(os.times()[2:4]) - before:.1f} CPU-seconds, {peak} MiB", flush=True)


def browse(tab, page):
    actions = {
        "open": lambda: visit(tab, page),
        "step": lambda: tab.keyboard.press("ArrowLeft"),
        "jump": lambda: tab.keyboard.press("Home"),
        "filter": lambda: tab.fill("#filter", "placed -note:1"),
    }
    for name, action in actions.items():
        start = time.monotonic()
        action()
        settle(tab)
        print(f"  {name}: {time.monotonic() - start:.2f} s", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, browser_tab() as tab:
        for events in (100_000, 1_000_000):
            data, page = fill(Path(folder, str(events)), events, 1000), Path(folder, "page.html")
            measure(f"why, {events:,} events", data, "why", "o7")
            measure(f"timeline, {events:,} events", data, "replay", "--html", page)
            print(f"  {page.stat().st_size / 2**20:.1f} MiB")
            browse(tab, page)
