"""This code against the last release, each run in a process of its own."""

import json
import subprocess
import sys

from tests.benchmarks.rows import Comparison, Row
from tests.support.last_release import Release
from tests.support.programs import REPOSITORY

_RUN = """
import json, pathlib, sys
sys.path.append({repository!r})
from tests.benchmarks import {module} as module
name, location, *arguments = json.loads(sys.argv[1])
location = location if "://" in location else pathlib.Path(location)
print(getattr(module, name)(location, *arguments))
"""


def present(code):
    return [sys.executable, "-c", code]


def command(python, module, *call):
    code = _RUN.format(repository=str(REPOSITORY), module=module)
    return [*python(code), json.dumps(call, default=str)]


def run(python, *call):
    return float(subprocess.check_output(command(python, "ours", *call)))


def against(release, work, place, *call, at_least=0.9):
    name, *arguments = call
    return Comparison(
        "the last release",
        lambda: run(release.python, name, place(), *arguments),
        [Row(work, lambda: run(present, name, place(), *arguments), at_least)],
    )


def released(fresh):
    release = Release(fresh())
    yield against(release, "one sender, blocking", fresh, "blocking_sender", 6000)
    yield against(release, "one sender, trio", fresh, "trio_senders", 6000)
    yield against(release, "256 senders, trio", fresh, "trio_senders", 80_000, 256)
    yield against(release, "opening with a full replay", fresh, "fill_and_reopen", 200_000)
    yield against(release, "effects in a row", fresh, "effects", 3000)
