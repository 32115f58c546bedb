"""`durafold list`, on both stores."""

import datetime
import os

import pytest
from click.shell_completion import ShellComplete

from durafold import AttemptFailed
from durafold.blocking import open_engine
from durafold.kits.cleanup.model import Hold, Resource, cleanup
from durafold.log.reading import open_source
from durafold.runtime.host import Host
from durafold_projections.cli.main import durafold
from durafold_projections.history import stored
from tests.cli import deploys
from tests.cli.tickets import Rank, Ticket, app, namesake, put
from tests.support.machines import Want, Work, task
from tests.support.programs import eventually
from tests.support.viewing import call, objects

TICKETS = {
    "a": Ticket("open", 30, "ada"),
    "b": Ticket("closed", 10),
    "c": Ticket("open", 20, "null"),
    "d": Ticket("held, for now", -5, "bob"),
    "e": Ticket("open", 20, "ada"),
}


@pytest.fixture(params=["events", "table", "both", "base"])
def filled(request, log, monkeypatch):
    """By where the instances are read from."""
    with monkeypatch.context() as patch:
        if request.param in ("table", "both"):
            patch.setattr(Host, "save_every", 10)
        put(log, **TICKETS | ({"a": Ticket("old", 1)} if request.param == "both" else {}))
    if request.param == "both":
        put(log, a=TICKETS["a"])
    if request.param == "base":
        call(log, "compact", *app())
    return log


def keys(log, *arguments, machine="ticket"):
    [page] = objects(log, "list", machine, *arguments)
    return "".join(it["key"] for it in page["instances"])


def pages(log, *arguments, machine="ticket"):
    found, after = [], ()
    while True:
        [page] = objects(log, "list", machine, *arguments, *after)
        found.append("".join(it["key"] for it in page["instances"]))
        if page["next"] is None:
            return found
        after = ("--after", page["next"])


def test_conditions_are_values_sets_and_ranges(filled):
    for conditions, wanted in [
        (["phase=open"], "ace"),
        (["phase=open,closed"], "abce"),
        (['phase="held, for now",closed'], "bd"),
        (["total=10..20"], "bce"),
        (["total=..10"], "bd"),
        (["total>10", "total < 30"], "ce"),
        (["total>=-5", "total=-5,30,99", "total<=0"], "d"),
        (["phase=open", "total=20", "owner=ada"], "e"),
        (["owner=null"], "b"),
        (['owner="null"'], "c"),
        (["owner=a..z"], ""),
        (["phase=open", "phase=closed"], ""),
    ]:
        assert keys(filled, *app(), *(f"--where={it}" for it in conditions)) == wanted, conditions


def test_pages_follow_each_other_in_any_order(filled):
    assert pages(filled, *app(), "-n", 2, "--order-by", "total") == ["db", "ce", "a"]
    assert pages(filled, *app(), "-n", 2, "--order-by", "-total") == ["ae", "cb", "d"]
    for code in (app(), ()):
        assert pages(filled, *code, "-n", 2) == ["ab", "cd", "e"]
        assert pages(filled, *code, "-n", 3, "--order-by", "-key", "--count") == ["edc", "ba"]
        assert pages(filled, *code, "-n", 2, "--order-by", "-key") == ["ed", "cb", "a"]
        assert call(filled, "list", "ticket", *code, "-n", 0, "--count").out == (
            "5 instances match\n"
        )
    [page] = objects(filled, "list", "ticket", *app(), "--where", "phase=open", "-n", 1, "--count")
    assert (page["count"], page["instances"][0]["state"]["total"]) == (3, 30)


def test_the_text_has_the_indexed_fields_and_the_cursor_is_a_note(log):
    put(log, a=TICKETS["a"], **{"b\x1b[2J": Ticket("\x9b")})
    said = call(log, "list", "ticket", *app(), "-n", 1)
    assert said.out == "KEY  VERSION  PHASE  TOTAL  OWNER\na    1        open   30     ada\n"
    rest = call(log, "list", "ticket", *app(), "--after", said.err.split()[-1])
    assert rest.out.replace("\n", "").isprintable() and "null" in rest.out and not rest.err
    assert call(log, "list", "ticket", "-n", 1).out == "KEY  VERSION\na    1\n"


def test_times_enums_and_bools_are_typed_as_they_are_read(log):
    due = datetime.datetime(2020, 3, 1, 12, tzinfo=datetime.UTC)
    put(
        log,
        a=Ticket(
            at=due.timestamp(),
            due=due,
            rank=Rank.HIGH,
            paid=True,
            timeout=due - due.replace(hour=11),
        ),
        b=Ticket(at=1e10),
    )
    for condition in [
        *("at=2020-03-01T12:00:00Z", "at<10m ago", f"at={due.timestamp()}", "due>=2020-03-01"),
        *(
            "due=2020-03-01T13:00:00+01:00",
            "due<now",
            "due<2020-03-01T14:05Z",
            "rank=HIGH",
            "rank>1",
            "paid=true",
        ),
    ]:
        assert keys(log, *app("timed"), "--where", condition) == "a", condition
    assert keys(log, *app("slow"), "--where", "timeout>90s") == "a"


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["ticket", *app(), "--where", "email=x"], 2, "'email' is not indexed: machine ticket"),
        (["ticket", *app(), "--order-by", "email"], 2, "'email' is not indexed"),
        (["ticket", *app(), "--where", "total=ten"], 2, "total can't be 'ten'"),
        (["ticket", *app(), "--where", "phase!=open"], 2, "write FIELD=VALUE"),
        (["ticket", *app(), "--where", "owner>null"], 2, "null is in no range"),
        (["ticket", *app(), "--where", 'owner="x'], 2, "must be a JSON string"),
        (["ticket", "--where", "phase=open"], 2, "give --app"),
        (["ticket", "--after", "nonsense"], 2, "--after takes the cursor"),
        (["owner", "--where", "phase=up"], 2, "owner has no indexed field"),
        (["tickets"], 1, "no machine named 'tickets'. Did you mean 'ticket'?"),
    ],
)
def test_a_mistake_is_named(tmp_path, arguments, status, words):
    put(tmp_path / "data", a=Ticket())
    assert words in call(tmp_path / "data", "list", *arguments, status=status).err


def test_it_creates_no_log_and_records_no_revision(log):
    assert "no durafold log" in call(log, "list", "ticket", *app(), status=1).err
    assert not os.path.exists(log)
    put(log, **TICKETS)
    assert keys(log, *app("timed"), "--where", "paid=false") == "abcde"
    assert len(open_source(log).read_revisions().revisions) == 1
    assert open_source(log).last_seq() == 5


def test_an_index_of_other_code_is_filled_for_a_long_log(log, monkeypatch):
    monkeypatch.setattr(Host, "save_every", 10)
    put(log, **TICKETS, f=Ticket(paid=True))
    monkeypatch.setattr(stored, "SHORT_LOG", 0)
    assert keys(log, *app("timed"), "--where", "paid=true") == "f"
    assert keys(log, *app(), "--where", "phase=open") == "ace"
    call(log, "verify", *app("timed"))


@pytest.mark.parametrize("save_every", [10, 10_000])
def test_failing_and_parked_need_no_code(log, monkeypatch, save_every):
    def work(effect: Work, attempt):
        raise AttemptFailed("no luck", park=effect.name == "park", retry_after=3600)

    monkeypatch.setattr(Host, "save_every", save_every)
    with open_engine(log, [task], handlers=[work]) as engine:
        for key, name in zip("abc", ("park", "fail", "park"), strict=True):
            engine.send(task, key, Want(name))
        eventually(lambda: all(it.failures for it in engine.pending_effects()))
    with open_engine(log, [task]) as engine:
        engine.send(task, "d", Want())
    assert pages(log, "--parked", "-n", 1, machine="task") == ["a", "c"]
    assert keys(log, "--failing", machine="task") == "b"
    assert keys(log, "--failing", "--parked", "--order-by=-key", machine="task") == "cba"
    assert "b    1        failing: Work: no luck" in call(log, "list", "task").out


def test_stranded_instances_are_those_that_the_log_names(log):
    deploys.place(log, deploys.plain, "a")
    deploys.strand(log, deploys.corrected)
    deploys.place(log, deploys.corrected, "b")
    [page] = objects(log, "list", "order", "--stranded", "--count")
    assert page["count"] == 1 and page["instances"][0]["stranded"]["reason"] == "uncertain"


def test_what_the_code_cannot_read_is_listed_as_stranded_and_meets_no_condition(filled):
    if open_source(filled).base():
        assert keys(filled, *app("choking"), "--stranded") == ""
        return
    faulty = "abd" if open_source(filled).last_seq() > 5 else "bd"
    assert keys(filled, *app("choking"), "--stranded", "--order-by", "total") == faulty
    assert keys(filled, *app("choking"), "--stranded", "--where", "total<99") == ""
    assert call(filled, "list", "ticket", *app("choking")).out.count("stranded:") == len(faulty)


def test_a_built_in_machine_needs_no_app_and_is_told_from_a_namesake(log):
    with open_engine(log, [cleanup]) as engine:
        engine.send(cleanup, "here", Hold("it", (Resource("file", "x"),)))
    put(log, namesake, mine=Ticket())
    assert call(log, "list", "cleanup").out == "KEY   VERSION  STAGE\nhere  1        held\n"
    assert call(log, "list", "process").out == "KEY   VERSION\nmine  1\n"


def test_machines_and_fields_are_completed(tmp_path):
    put(tmp_path / "data", a=Ticket())
    complete = ShellComplete(durafold, {}, "durafold", "").get_completions
    for words, typed, wanted in [
        (["list", "--data-dir", str(tmp_path / "data")], "ti", ["ticket"]),
        (["erase", "--data-dir", str(tmp_path / "data")], "ti", ["ticket"]),
        (["list", "ticket", *app(), "--where"], "", ["owner", "phase", "total"]),
        (["list", "ticket", *app(), "--order-by"], "t", ["total"]),
    ]:
        assert [it.value for it in complete(words, typed)] == wanted
