"""What the pages leave to their reader, and the blocks that reader.py can't follow by itself.

A block is named by its page and by words in it.
"""

import json
import re
import shutil
import socket
import tomllib

import pytest

from tests.docs.pages import blocks
from tests.docs.reader import commands
from tests.end_to_end.project import COMMAND, until
from tests.supervisor.instance.site import require_litestream
from tests.support import postgres
from tests.support.cgroups import scratch_group
from tests.support.ports import free_port
from tests.support.programs import REPOSITORY
from tests.support.terminals import Terminal

NOT_RUN = {
    ("benchmarks.md", "just bench"): "it installs the peers, and takes 20 minutes",
    ("operating.md", "sudo systemctl enable"): "it installs a unit in this machine's systemd",
    ("operating.md", "CMD ["): "it needs a container runtime",
    ("output.md", "process -> pipe"): "it is a drawing",
}

CHECKED_ELSEWHERE = {
    ("README.md", "python3 -m venv"): (".ci/run", "README.md"),
    ("debugging.md", "$ durafold"): ("tests/docs/test_debugging.py", "debugging.page() == text"),
    ("diagrams.md", "stateDiagram"): ("tests/views/test_graph.py", "diagrams.page(found)"),
    ("reference.md", ""): ("tests/compatibility/test_surface.py", "reference.page("),
    ("services.md", ""): ("tests/docs/test_services.py", 'blocks("services.md")'),
    ("tls.md", ""): ("tests/docs/test_tls.py", 'blocks("tls.md")'),
    ("upgrading.md", '"unknown_command"'): ("tests/end_to_end/test_old_owner.py", "upgrading.md"),
}
"""The file that does it, and words in that file."""

BEFORE, INSTEAD = [], {}


def before(page, words=""):
    """It prepares the first block with these words."""
    return lambda function: BEFORE.append((page, words, function)) or function


def instead(page, words):
    """It takes the place of `Reader.follow`, for every block with these words."""
    return lambda function: INSTEAD.setdefault((page, words), function)


def entry(table, block):
    keys = (it for it in table if it[0] == block.page and it[1] in block.text)
    return table.get(next(keys, None))


def first(page, words):
    return next((it for it in blocks(page) if words in it.text), None)


@before("README.md", "Counterexample")
def _a_new_folder_for_each_counterexample(reader):
    reader.varying.append(r"\S*counterexample-\w+")


def shape(value):
    """Its keys and types."""
    if isinstance(value, dict):
        return [(key, shape(it)) for key, it in value.items()]
    return [shape(it) for it in value] if isinstance(value, list) else type(value)


def records(text):
    return [json.loads(line) for line in text.splitlines()]


# What "the machine of Writing machines" and "volume.py" stand for.


@before("engine.md")
@before("inspecting.md")
@before("projections.md")
@before("postgresql.md")
def the_lease_has_run(reader):
    reader.follow(first("machines.md", "# lease.py"))


@before("testing.md")
@before("inspecting.md")
@before("log-format.md")
def the_volume_is_at_hand(reader):
    shutil.copy(REPOSITORY / "fixtures/examples/volume.py", reader.folder)


@before("diagrams.md")
def the_fixtures_are_at_hand(reader):
    shutil.copytree(REPOSITORY / "fixtures/examples", reader.folder / "fixtures/examples")


@before("boxes.md")
@before("deploying.md")
@before("instances.md")
@before("operating.md")
@before("proxy.md")
@before("tutorial-supervisor.md")
def curl_is_installed(reader):
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")


# The library


@instead("tutorial-library.md", "pip install")
def the_tests_own_environment_stands_in(reader, block):
    """It has the project installed, with the extra and the packages that the page asks for."""
    extra, packages = re.search(r"pip install '\.\[(\w+)\]' (.*)", block.text).groups()
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert extra in project["optional-dependencies"]
    reader.run(f"python3 -c 'import durafold, {packages.replace(' ', ', ')}'")
    reader.varying += [r"pid \d+, uid \d+", r"(\d{4}-\d\d-\d\d )?\d\d:\d\d:[\d.]+", r"\(in \w+\)"]


@before("tutorial-library.md", "durafold verify")
def verify_objects_without_the_marker(reader):
    marked = (reader.folder / "orders.py").read_text()
    reader.save("orders.py", marked.replace('run.changed("invoice")', "True"))
    assert "cy" in reader.run(first("tutorial-library.md", "durafold verify").text, status=1)
    reader.save("orders.py", marked)


@instead("testing.md", "def test_")
def add_it_to_a_file_of_tests(reader, block):
    with (reader.folder / "test_volume.py").open("a") as file:
        file.write(block.text)
    [name] = re.findall(r"def (test_\w+)", block.text)
    printed = reader.run(f"python3 -m pytest -qs test_volume.py::{name}")
    if block.output:
        story = printed.rpartition("\n.\n")[0] + "\n"
        reader.varying.append(r"/\S+/counterexample-\w+")
        reader.compare(block.output, story)
        assert 'path = "new.img"' in reader.run(story.splitlines()[-1])


@instead("inspecting.md", "--app faulty:lease")
def it_fails(reader, block):
    [(command, output)] = commands(block)
    reader.run(command, output, status=1)


@instead("log-format.md", '{"durafold":2')
def compare_with_a_real_segment(reader, block):
    reader.run("python3 volume.py")
    lines = (reader.folder / "data/log/00000001.log").read_text().splitlines()[:2]
    assert shape(records(block.text)) == shape(records("\n".join(lines)))


MARKED = """
import shutil
from collections import Counter
from datetime import datetime
from zoneinfo import ZoneInfo
from durafold import Command, Event, Machine, State
from durafold.blocking import open_engine

class Series(tuple): pass
class Tally(State): values: tuple[int, ...] = ()
class Take(Command): zoned: bool
class Planned(Event): due: datetime; seen: dict[str, int]
class Measured(Event): values: list[int]

def decide(state, command: Take, ctx):
    due = datetime(2027, 10, 31, 1, 30, fold=1, tzinfo=ZoneInfo("Europe/Lisbon"))
    return [Planned(due, Counter(a=2)) if command.zoned else Measured([])]
def evolve(state, event: Planned | Measured):
    return Tally(Series(event.values)) if isinstance(event, Measured) else state

tally = Machine("tally", Tally, decide, evolve)
with open_engine("marked", [tally]) as engine:
    for _ in range(6):
        engine.send(tally, "zoned", Take(True))
    engine.send(tally, "mistyped", Take(False))
    shutil.copy("marked/log/00000001.log", "segment")
    engine.compact(keep_bytes=0)
"""


@instead("log-format.md", '"$exact"')
def compare_with_a_real_event(reader, block):
    (reader.folder / "marked.py").write_text(MARKED)
    reader.run("python3 marked.py")
    assert block.text.strip() in (reader.folder / "segment").read_text()


@instead("log-format.md", '"$replay"')
def compare_with_a_real_base(reader, block):
    assert block.text.strip() in (reader.folder / "marked/log/base").read_text()


@before("postgresql.md")
@before("tutorial-library.md", "DATABASE_URL")
@before("projections.md", "DATABASE_URL")
@before("cleanup.md", "DATABASE_URL")
def a_database_exists(reader):
    server, name = postgres.shared(), postgres.fresh_schema()
    server.sql(f"CREATE DATABASE {name}")
    reader.environment["DATABASE_URL"] = server.url(database=name)


@before("cleanup.md", "$ sleep 6")
def the_host_was_this_one(reader):
    url = reader.environment["DATABASE_URL"].replace(f":{postgres.PASSWORD}", "")
    reader.stand_ins["postgresql://app@db.example.com/app"] = url
    reader.stand_ins["/srv/app"] = str(reader.folder)
    reader.varying.append(r"(?<=silent for )\w+")


@instead("boxes.md", "box simulate --port")
def run_it_in_another_terminal(reader, block):
    reader.run(f"{block.text.strip()} > simulator.txt &")
    until(lambda: "127.0.0.1" in reader.run("cat simulator.txt || true"), "the simulator")
    reader.varying.append(r"127\.0\.0\.1:\d+")


# The supervisor


@instead("tutorial-supervisor.md", "pip install")
def the_tests_own_packages_stand_in(reader, block):
    for package in re.search(r"pip install \. (.*)", block.text)[1].split():
        pytest.importorskip(package)
    reader.stand_ins |= {"/home/you/notes": str(reader.folder), "8000": str(free_port())}
    reader.varying.append(r"(?:(?<=pid )|(?<=owner ))\d+")


@instead("tutorial-supervisor.md", "# db.py")
@instead("tutorial-supervisor.md", "# web.py")
@instead("tutorial-supervisor.md", "# worker.py")
def the_supervisor_will_run_it(reader, block):
    reader.save(block.file, block.text)


@instead("tutorial-supervisor.md", "$ ")
def type_it_no_faster_than_a_person(reader, block):
    """A command that only looks may have to be repeated. Of `why`, the page has the first line."""
    for command, output in commands(block):
        if command.startswith(("curl -s http", "grep", "durafold logs", "durafold why")):
            first_line = " | sed -n 1p" if command.startswith("durafold why") else ""
            reader.run_until(f"sleep 1.5; {command}{first_line} || true", output)
        else:
            reader.run(command, output or None, status=int(command.endswith("deploy v3")))


@before("jobs.md")
def an_empty_supervisor_is_up(reader):
    reader.run("touch durafold.toml; durafold up -d")


@before("control-socket.md")
@before("upgrading.md")
def a_supervisor_is_up(reader):
    reader.follow(first("supervising.md", "[process.web]"))
    reader.run("durafold up -d")


@instead("jobs.md", '"command": "job"')
def send_it_to_the_socket(reader, block):
    with socket.socket(socket.AF_UNIX) as connection, pytest.MonkeyPatch.context() as patch:
        patch.chdir(reader.folder)
        connection.connect(".durafold/control.sock")
        connection.sendall(block.text.encode())
        assert "bin/app" in json.loads(connection.makefile().readline())["result"]["content"]


@instead("config.md", "the config has 2 mistakes")
def make_those_mistakes(reader, block):
    sound = (reader.folder / "durafold.toml").read_text()
    reader.save("durafold.toml", sound.replace("command", "comand", 1).replace("SIGINT", "QUITE"))
    reader.run("durafold up -d", block.text, status=2)


@instead("config.md", "release: ")
def run_the_procfile(reader, block):
    (reader.folder / "durafold.toml").unlink()
    reader.save("Procfile", block.text)
    reader.run("durafold up -d; durafold wait; durafold down")


@before("instances.md")
def litestream_is_installed(reader):
    require_litestream()
    reader.varying.append(r"transaction \d+")


@instead("instances.md", "# notes.py")
def only_save_it(reader, block):
    reader.save(block.file, block.text)


@instead("deploying.md", "v3 failed")
def deploy_a_release_that_crashes(reader, block):
    config = blocks("deploying.md")[0].text
    reader.save("durafold.toml", config)
    reader.run("durafold deploy v2; mkdir v3")
    reader.save("v3/crash", """echo "KeyError: 'DATABASE_URL'" >&2; exit 3""")
    reader.save("durafold.toml", re.sub("python3 .*PORT", "sh crash", config))
    reader.varying.append("(?<=code 3\n)(last probe: .*\n)?")  # It may exit before the first one.
    printed = reader.run("durafold deploy v3", status=1)
    reader.compare(block.text, printed[printed.index("durafold: v3 failed") :])


@before("containment.md")
def the_group_is_one_of_this_tests_own(reader):
    reader.stand_ins["/sys/fs/cgroup/apps"] = f"{reader.enter_context(scratch_group())}/apps"
    reader.varying.append(r"(?<=kernel       ).*")


@instead("containment.md", "NEXT SPAWN")
def ask_the_doctor(reader, block):
    reader.run_until("(durafold doctor || true) | sed '1,/^$/d'", block.text)


@before("output.md")
def the_processes_have_spoken(reader):
    reader.stand_ins["https://logs.example.com"] = reader.sink.url
    reader.save("web.py", "import signal; print('listening'); signal.pause()")
    reader.varying.append(r"\w{3} \w{3} +\d+ [\d:]+ \w+ \d{4}")
    config = '[process.web]\ncommand = "python3 -u web.py"\n'
    reader.save("durafold.toml", config)
    reader.run("durafold up -d")
    reader.run_until("durafold logs web", "listening\n")
    reader.save("durafold.toml", f'{config}[process.clock]\ncommand = "date; exec sleep 600"')
    reader.run("durafold up -d")


@instead("output.md", "durafold logs  ")
def compare_the_first_command(reader, block):
    reader.run_until(block.text.splitlines()[0], block.output)
    reader.run(block.text)


@instead("output.md", '{"type":"line"')
def compare_with_what_is_delivered(reader, block):
    """For a gap, the process outruns its limit while the receiver refuses everything."""
    reader.run("durafold up -d; durafold restart web")
    line, gap = records(block.text)

    def delivered(kind):
        found = (it for _, body in reader.sink.requests for it in records(body.decode()))
        return next((it for it in found if it["type"] == kind and it["key"] == "web.access"), None)

    assert shape(until(lambda: delivered("line"))) == shape(line)
    reader.sink.status = 503
    reader.save("web.py", "import signal; print(f'{0:999}\\n' * 3000 + 'done'); signal.pause()")
    config = (reader.folder / "durafold.toml").read_text()
    reader.save("durafold.toml", config.replace("1GiB", "1MiB"))
    reader.run("durafold up -d; durafold restart web")
    reader.run_until("durafold logs web -n 1", "done\n")
    reader.sink.status = 204
    reader.run("durafold retry")
    assert shape(until(lambda: delivered("gap"))) == shape(gap)


@instead("output.md", 'sink = "sinks:keep"')
def add_it_to_a_config(reader, block):
    reader.save("durafold.toml", f'{block.text}[process.greeter]\ncommand = "echo hi; sleep 600"')


@instead("output.md", "# sinks.py")
def see_a_line_reach_the_sink(reader, block):
    reader.save(block.file, block.text)
    reader.run("durafold up -d")
    database = reader.folder / "lines.db"
    until(lambda: database.exists() and b"greeter" in database.read_bytes(), "a line in the sink")


@instead("operating.md", "$ durafold doctor")
def examine_a_troubled_supervisor(reader, block):
    reader.stand_ins["sendmail"] = "no-sendmail"
    reader.varying += [
        r"(?<=in |up )\d[\dhms ]*\b",
        r"[\d,.]+ [KM]iB(?: +\S+%| +-)?",
        r"\d[\d,.:]*",
    ]
    config = """
        process.web = { command = "exec sleep 600", port = "auto" }
        process.worker = { command = "exec sleep 600", replicas = 1 }
        process.flaky = { command = "exit 3", backoff = { delay = "1h", max_delay = "1h" } }
    """
    reader.save("durafold.toml", config)
    reader.run("durafold up -d; durafold wait flaky --for exit")
    reader.save("durafold.toml", f'{config}process.mailer.command = ["sendmail"]')
    [(command, output)] = commands(block)
    # What it says of the disk and the system is this machine's, and may be a warning.
    ours = re.sub(r".* (folder|system)   .*\n", "", output)
    reader.run_until(f"{command} | sed -E '/^$/,$d; / (folder|system)   /d'", ours)


@instead("operating.md", "PROCESS  ")
def watch_it(reader, block):
    """Which events come last is left to chance, so of those only the heading is compared."""
    with Terminal([*COMMAND, "top"], cwd=reader.folder) as terminal:
        *screen, keys = [it.rstrip() for it in terminal.until(lambda: terminal.screen)]
    *shown, shown_keys = block.text.splitlines()
    end = next(at for at, line in enumerate(shown) if line.startswith("LATELY")) + 1
    reader.compare("\n".join([*shown[:end], shown_keys]), "\n".join([*screen[:end], keys]))


@instead("operating.md", "metrics --listen")
def scrape_it(reader, block):
    reader.follow(block)
    reader.run("durafold up -d")
    scrape = "curl -s http://127.0.0.1:9464/metrics | grep ^durafold_owner_up || true"
    reader.run_until(scrape, "durafold_owner_up 1\n")
