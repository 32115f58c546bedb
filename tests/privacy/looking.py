"""Every way to look at a log, taken at once."""

import json

import trio

from durafold.runtime.front_ends.engine import open_with
from durafold.runtime.front_ends.wiring import Options
from durafold.runtime.host import Host
from tests.privacy.canaries import stored
from tests.support.invoking import invoke

_VERBS = (
    ["tail", "-n", "100000"],
    ["tail", "-n", "100000", "--json"],
    ["replay"],
    ["replay", "--json"],
    ["diff", "1"],
    ["top", "--json"],
    ["export"],
)


def said(*arguments, **options):
    return "".join(invoke(*arguments, **options))


def views(scratch, *options):
    """What each verb prints of the whole history. `options` say where the log is."""
    seen = {" ".join(verb): said(*verb, *options) for verb in _VERBS}
    invoke("replay", "--html", scratch / "timeline.html", *options)
    return {**seen, "replay --html": (scratch / "timeline.html").read_bytes()}


def explanations(*options):
    """`why` of each instance in the log."""
    events = map(json.loads, invoke("tail", "-n", "100000", "--json", *options).out.splitlines())
    names = sorted({(it["machine"], it["key"]) for it in events})
    return {name: invoke("why", *name, "--json", *options).json for name in names}


def save_table(data, machines):
    host = Host()
    host.save_every = 1

    async def open_and_close():
        async with open_with(Options(data, machines, host=host, run_effects=False)):
            pass

    trio.run(open_and_close)


def folded(data, machines, *options):
    """Makes a table and then a base, which a log as short as a test's would never get."""
    save_table(data, machines)
    seen = {name: it for name, it in stored(data).items() if name in ("log/", "table/")}
    assert len(seen) == 2
    invoke("compact", "--data-dir", data, *options)
    base = (data / "log/base").read_bytes()
    return {**seen, "base": base, "export of the base": said("export", "--data-dir", data)}
