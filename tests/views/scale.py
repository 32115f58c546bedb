"""Measures `why` and the timeline on long logs: `python -m tests.views.scale`."""

import os
import subprocess
import tempfile
from pathlib import Path

from tests.support.browser import browser_tab, settle, visit
from tests.support.programs import DURAFOLD, ENVIRONMENT
from tests.views.support import APP, Count, fill, meter, opened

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
        "filter": lambda: tab.fill("#filter", "7 -charged"),
    }
    for name, action in actions.items():
        start = _browser_seconds(tab)
        action()
        settle(tab)
        print(f"  {name}: {_browser_seconds(tab) - start:.2f} CPU-seconds", flush=True)


def _browser_seconds(tab):
    session = tab.context.browser.new_browser_cdp_session()
    return sum(it["cpuTime"] for it in session.send("SystemInfo.getProcessInfo")["processInfo"])


def report(data, events, tab):
    page = data.parent / f"{events}.html"
    measure(f"why, {events:,} events", data, "why", "o7")
    measure(f"timeline, {events:,} events", data, "replay", "--html", page)
    print(f"  {page.stat().st_size / 2**20:.1f} MiB")
    browse(tab, page)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, browser_tab() as tab:
        data = fill(Path(folder, "data"), 100_000, keys=1000)
        report(data, 100_000, tab)
        with opened(data) as engine:
            for number in range(1800):
                engine.send(meter, f"m{number % 50}", Count(number, 500))
        report(data, 1_000_000, tab)
