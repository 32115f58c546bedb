"""The command, with --data-dir postgresql://."""

import json

import pytest

from durafold import Handler, Retry
from durafold.blocking import open_engine
from tests.kits.box.boat.loopback import only_loopback, sim
from tests.kits.box.site import KEY
from tests.support import postgres
from tests.support.invoking import invoke
from tests.support.machines import Want, Work, everything, journal, task, write
from tests.support.postgres import PASSWORD, place, relay
from tests.support.programs import DURAFOLD, durafold, hear, started

__all__ = ["only_loopback", "place", "relay", "sim"]

APP = ["--app", "tests.support.machines:everything"]


@pytest.fixture
def run(capsys, monkeypatch):
    """In this process, since psycopg takes a third of a second to import."""
    from durafold_projections.cli.main import main

    def run(location, *arguments, status=0):
        monkeypatch.setattr("sys.argv", ["durafold", *map(str, arguments), "--data-dir", location])
        with pytest.raises(SystemExit) as ended:
            main()
        text = "".join(capsys.readouterr())
        assert ended.value.code == status and PASSWORD not in text, text
        return text

    postgres.require()
    return run


def fill(location):
    def work(effect: Work, attempt):
        raise OSError

    handlers = [Handler(work, retry=Retry(attempts=1))]
    with open_engine(location, everything, handlers=handlers) as engine:
        engine.send(journal, "old", write("a", "é\0\n"), command_id="1")
        engine.compact()
        engine.send(journal, "k", write("b", "c"))
        engine.send(task, "t", Want())
        engine.wait(task, "t", lambda state: engine.pending_effects()[0].parked)


def test_a_log_moves_between_the_stores_and_reads_the_same_in_each(place, tmp_path, run):
    folder, back = str(tmp_path / "data"), str(tmp_path / "back")
    fill(folder)
    for number, (source, target) in enumerate([(folder, place.url), (place.url, back)]):
        run(source, "export", tmp_path / f"{number}.jsonl")
        run(target, "import", tmp_path / f"{number}.jsonl")
    run(back, "export", tmp_path / "2.jsonl")
    assert len({(tmp_path / f"{number}.jsonl").read_bytes() for number in range(3)}) == 1
    for verb in [
        ["tail"],
        ["tail", "-n", "1", "--key", "k", "--json"],
        ["replay", *APP],
        ["replay", "--at", "3", "--machine", "journal", "--json", *APP],
        ["diff", "2", "5", *APP],
        ["why", "t", *APP],
        ["verify", *APP],
        ["status", "--json"],
        ["box", "list"],
    ]:
        assert run(place.url, *verb) == run(folder, *verb) != ""
    assert "1 parked" in run(place.url, "top", "--once")
    assert 'parked{machine="task"} 1' in run(place.url, "metrics")
    assert "import into an empty schema" in run(place.url, "import", tmp_path / "0.jsonl", status=1)
    with open_engine(place.url, everything) as engine:
        assert engine.send(journal, "old", write("again"), command_id="1").duplicate


def test_retry_send_compact_verify_and_repair(place, run):
    for verb in ("verify", "retry", "compact", "status", "tail"):
        assert "there is no durafold log in postgresql://" in run(place.url, verb, status=1)
    fill(place.url)
    assert "retrying Work of task t" in run(place.url, "retry")
    assert "compacted 5 events" in run(place.url, "compact", *APP)
    assert place.sql("SELECT count(*) FROM {}.events") == [(0,)]
    run(place.url, "send", "journal", "k", "Write", '{"lines": ["d"]}', *APP)
    assert "ok: 1 event is sound" in run(place.url, "verify", *APP)
    place.sql("UPDATE {}.events SET crc = 0")
    assert "at event 8: its row fails its checksum" in run(place.url, "verify", status=3)
    assert "restore it from a backup" in run(place.url, "repair", status=2)


def test_box_keeps_one_box_for_an_owner(place, sim, run, monkeypatch):
    monkeypatch.setenv("BOAT_API_KEY", KEY)
    monkeypatch.setenv("BOAT_BASE_URL", sim.base_url)
    ids = [json.loads(run(place.url, "box", "ensure", "ada", "--json"))["box_id"] for _ in "ab"]
    assert ids == list(sim.boxes()) * 2 and ids[0] in run(place.url, "box", "list")
    run(place.url, "box", "delete", "ada")
    assert not sim.boxes()


def test_tail_follows_without_trio_and_through_an_outage(place, relay):
    argv = [*DURAFOLD[:-1], "import sys; sys.modules['trio'] = None\n" + DURAFOLD[-1]]
    with open_engine(place.url, [journal]) as engine:
        engine.send(journal, "k", write("a"))
        with started([*argv, "tail", "-f", "--json", "--data-dir", place.at(relay)]) as tail:
            assert json.loads(hear(tail))["seq"] == 1
            relay.cut()
            engine.send(journal, "k", write("b"))
            relay.heal()
            assert json.loads(hear(tail))["seq"] == 2


def test_a_wrong_password_is_one_line_without_it(place):
    result = durafold("tail", "--data-dir", place.url.replace(PASSWORD, "mistyped"))
    assert result.returncode == 1 and "mistyped" not in result.stderr
    [line] = result.stderr.splitlines()
    assert "password authentication failed" in line


@pytest.mark.parametrize(
    "url", ["postgresql://u:SECRET'\\SECRET@127.0.0.1/db", "postgresql:///db?password=SECRET"]
)
@pytest.mark.parametrize("before", [[], ["tail"], ["tail", "-c"], ["import"]])
def test_a_url_in_the_wrong_place_is_quoted_without_its_password(before, url):
    said = invoke(*before, url, status=2)
    assert "***" in said.err and "SECRET" not in said.err
