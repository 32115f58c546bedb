"""`durafold send`."""

import pytest

from durafold import Command, Event, Machine, State
from durafold.blocking import open_engine
from durafold.log.reading import open_source
from durafold_projections.history.selecting import latest
from tests.support.invoking import invoke
from tests.support.machines import Finish, Work, is_done, journal, task, write
from tests.support.programs import contents

APP = ("--app", "tests.support.machines:everything")


@pytest.fixture
def data(tmp_path):
    with open_engine(tmp_path / "data", [journal]) as engine:
        engine.send(journal, "k", write("one"))
    return tmp_path / "data"


def send(data, *arguments, **options):
    return invoke("send", *arguments, *APP, "--data-dir", data, **options)


def test_send_commits_a_command_and_shows_its_events_and_the_state(data):
    said = send(data, "journal", "k", "Write", '{"lines": ["two"]}')
    assert said.out == 'Written line="two"\njournal k  (version 2)\n  lines = ["one","two"]\n'
    (entry,) = latest(open_source(data), 1)
    assert (entry.seq, entry.command) == (2, "Write") and entry.cause.startswith("send by pid ")


def test_send_says_when_a_command_changed_nothing(data):
    said = send(data, "journal", "k", "WriteOnce", "-", given='{"line": "one"}')
    assert said.out.startswith("no event") and open_source(data).last_seq() == 1


def test_the_process_that_has_the_handlers_runs_what_send_made_pending(data):
    def work(effect: Work, attempt):
        return Finish(effect.name)

    (pending,) = send(data, "task", "first", "Want", "--json").json["pending"]
    assert (pending["effect"], pending["data"]) == ("Work", {"name": "it"})
    with open_engine(data, [task], handlers=[work]) as engine:
        send(data, "task", "second", "Want")
        for key in ("first", "second"):
            engine.wait(task, key, is_done, timeout=60)


def test_a_repeated_id_appends_nothing(data):
    arguments = ("journal", "k", "Write", '{"lines": ["two"]}', "--command-id", "once", "--json")
    first, second = send(data, *arguments).json, send(data, *arguments).json
    assert second == {**first, "duplicate": True} and not first["duplicate"]
    assert first["events"] == [{"type": "Written", "data": {"line": "two"}}]
    assert open_source(data).last_seq() == 2


def test_a_refusal_and_a_version_conflict_exit_with_1_and_give_their_code(data):
    said = send(data, "journal", "k", "Write", '{"lines": ["forbidden"]}', "--json", status=1)
    assert said.json["error"]["code"] == "forbidden" and "may not be written" in said.err
    stale = ("journal", "k", "Write", '{"lines": ["x"]}', "--expected-version", 0, "--json")
    assert send(data, *stale, status=1).json["error"]["code"] == "version_conflict"
    assert open_source(data).last_seq() == 1


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("jurnal", "k", "Write"), "Did you mean 'journal'?"),
        (("process", "web", "Stop"), "built-in machine"),
        (("journal", "k", "write"), "Did you mean 'Write'?"),
        (("journal", "k", "Explode"), "It has: Write, WriteOnce"),
        (("journal", "", "WriteOnce", '{"line": "x"}'), "a key must not be empty"),
        (("journal", "k", "WriteOnce"), 'missing required field `line`. WriteOnce takes {"line'),
        (("journal", "k", "WriteOnce", '{"line": 1}'), "Expected `str`, got `int`"),
        (("journal", "k", "WriteOnce", '{"line": "", "x": 1}'), "unknown field `x`"),
        (("journal", "k", "WriteOnce", "{line: x}"), "not valid JSON"),
        (("journal", "k", "WriteOnce", '{"line": "\udcff"}'), "not valid JSON"),
        (("journal", "k", "WriteOnce", "[" * 100_000), "Expected `object`"),
        (("journal", "k", "WriteOnce", " " * 2**20 + "{}"), "at most 1,048,576 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_command_is_explained_and_changes_nothing(data, arguments, complaint):
    before = contents(data)
    assert complaint in send(data, *arguments, status=2).err
    assert contents(data) == before


def test_send_starts_a_log_only_when_told_to(tmp_path):
    assert "--create" in send(tmp_path / "new", "task", "t", "Want", status=1).err
    assert not (tmp_path / "new").exists()
    assert 'pending: Work name="it"' in send(tmp_path / "new", "task", "t", "Want", "--create").out


def test_send_asks_for_the_machines_code(data):
    assert "--app" in invoke("send", "journal", "k", "Write", "--data-dir", data, status=2).err


@pytest.mark.parametrize("form", [(), ("--json",)])
def test_send_prints_no_terminal_escapes(data, form):
    said = send(data, "journal", "\x1b[2J", "WriteOnce", '{"line": "\\u001b]0;\\u009b"}', *form)
    assert said.out.replace("\n", "").isprintable()


class Board(State):
    marks: dict[tuple[int, int], str] = {}  # noqa: RUF012


class Mark(Command):
    pass


class Marked(Event):
    pass


def mark(state, command: Mark, ctx):
    return [Marked()]


def marked(state, event: Marked):
    return Board({(0, 0): "x"})


board = Machine("board", Board, mark, marked)


def test_a_committed_command_is_reported_though_json_cannot_spell_its_state(data):
    arguments = ("send", "board", "k", "Mark", "--app", f"{__name__}:board", "--data-dir", data)
    assert 'marks = {"(0, 0)":"x"}' in invoke(*arguments).out
    assert invoke(*arguments, "--json").json["state"] == {"marks": {"(0, 0)": "x"}}
