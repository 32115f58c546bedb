"""`durafold why`, on logs that no program has open."""

import gc
import json
import os
import pty
import shutil
import subprocess
import time

import pytest

from durafold import AttemptFailed, Engine, Handler, Refused, Retry, Send, cleanup
from durafold.log.fold import Fold
from durafold.log.reading import open_source
from durafold.words.base import Subject
from durafold_projections.terminal import Progress
from durafold_projections.why.causes import Moment
from durafold_projections.why.explaining import Inquiry
from tests.kits.box.boat.loopback import only_loopback, sim
from tests.kits.box.site import Site, fails
from tests.kits.cleanup import support as leases
from tests.support.machines import Arm, Finish, Want, Work, alarm, journal, task, write
from tests.support.programs import DURAFOLD, ENVIRONMENT, contents, eventually
from tests.views import support
from tests.views.support import (
    APP,
    SHOP,
    Advance,
    Charge,
    Place,
    Ship,
    explained,
    fill,
    invoke,
    opened,
    order,
    ship,
    texts,
)

__all__ = ["only_loopback", "sim"]

RECORDED = SHOP.parents[1] / "data/0.1.0"


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


def declined(effect: Charge, attempt):
    raise AttemptFailed("card declined")


def test_a_crash_loop_is_traced_to_the_restart_and_not_to_the_first_start():
    it = explained(SHOP, "prices")
    assert it["state"] == "backoff" and it["asked"]["cause"].startswith("restart by pid ")
    assert it["run"]["exit"]["code"] == 1
    assert it["run"]["output"][-1] == {
        "stream": "stderr",
        "text": "prices.csv, line 3: '3,80' is not a price",
    }
    [wait] = it["awaiting"]
    assert wait["text"] == "the restart" and wait["next_at"] > it["chain"][-1]["at"]
    assert sum("had crashed" in text for text in texts(it)) == 1
    assert "No owner is running" in it["notes"][0]


def test_the_events_that_are_left_out_are_counted():
    whole, short = (explained(SHOP, "prices", *more) for more in (("-n", 1000), ()))
    [gap] = [line for line in short["chain"] if line["seq"] is None]
    since = [it for it in whole["chain"] if it["seq"] >= short["asked"]["seq"]]
    left_out = [it for it in since if it not in short["chain"]]
    events, failures = (
        sum(len(it["types"]) for it in left_out),
        sum(it["failure"] for it in left_out),
    )
    assert gap["text"] == f"{events} more events, with {failures} failures"


def test_what_holds_a_process_up_is_explained_too():
    it = explained(SHOP, "web")
    assert it["summary"] == "process web waits for prices, and then starts"
    assert [(other["key"], other["state"]) for other in it["related"]] == [("prices", "backoff")]


def test_a_reaction_of_the_supervisor_keeps_its_words_and_names_what_it_read():
    [wait] = explained(SHOP, "web")["awaiting"]
    assert wait["text"] == "prices to be ready"
    assert wait["instances"][0] == {"machine": "process", "key": "prices"}


def test_a_wait_of_the_supervisor_is_over_before_its_result_is_committed():
    ready = next(
        it for it in explained(SHOP, "prices", "-n", 1000)["chain"] if "ProcessReady" in it["types"]
    )
    [wait] = explained(SHOP, "web", "--at", ready["seq"])["awaiting"]
    assert wait["text"].startswith("prices to be ready (no longer held up: ")


def test_an_awake_instance_leads_to_the_process_that_its_reaction_watches():
    it = explained(RECORDED / "supervisor/data", "instance", "notes.example.com", "--at", 271)
    assert it["state"] == "awake"
    assert [other["key"] for other in it["related"]] == ["instance@notes.example.com"]


def test_the_past_is_explained_with_the_output_of_its_time():
    chain = explained(SHOP, "prices", "-n", 1000)["chain"]
    started, ready = (it["seq"] for it in chain[1:3])
    assert explained(SHOP, "prices", "--at", started)["run"]["output"] == []
    it = explained(SHOP, "prices", "--at", ready)
    assert it["state"] == "running" and it["asked"]["cause"].startswith("up by pid ")
    assert it["run"]["output"][-1]["text"] == "serving 2 prices" and not it["notes"]


def test_a_point_within_a_commit_means_its_end():
    declared = explained(SHOP, "mailer")["chain"][0]["seq"]
    it = explained(SHOP, "mailer", "--at", declared)
    assert it["state"] == "starting" and it["seq"] > declared
    with pytest.raises(Refused, match="nothing up to event 0 is named 'mailer'"):
        explained(SHOP, "mailer", "--at", 0)


def test_what_runs_is_known_though_its_spawn_was_compacted_away(data):
    shutil.copytree(SHOP, data)
    spec = json.loads(invoke("replay", "--json", data=data).stdout)["process"]["mailer"]["spec"]
    (data / "specs").mkdir()
    (data / f"specs/{spec}.json").write_text('{"argv": ["mail"], "cwd": "/srv"}')
    invoke("compact", data=data)
    it = explained(data, "mailer")
    assert it["chain"] == [] and it["run"]["command"] == ["mail"]


def test_the_owner_is_explained_with_its_crash():
    it = explained(SHOP, "owner")
    [crash] = [line["text"] for line in it["chain"] if line["failure"]]
    assert crash.startswith("brought back by a survivor: the owner, pid ")


def test_a_proxy_is_explained_before_its_process_is_declared():
    it = explained(RECORDED / "every-event/data", "proxy", "to-ProxyDrained")
    assert it["state"] == "starting" and it["related"] == []


def test_a_users_machine_is_explained_down_to_its_next_attempt(data):
    def no_van(effect: Ship, attempt):
        raise AttemptFailed("no van", retry_after=3600 if attempt.number == 3 else 0)

    def charge(effect: Charge, attempt):
        return Advance()

    with opened(data, charge, Handler(no_van, retry=Retry(delay=0.001))) as engine:
        engine.send(order, "a", Place("tea"), cause="Ada at the till")
        eventually(lambda: [it.failures for it in engine.pending_effects()] == [3])
    it = explained(data, "a", *APP)
    assert it["summary"] == "order a is shipping, and Ship has had 3 failed attempts: no van"
    assert texts(it) == [
        'Ada at the till: placed (note="tea")',
        "from Charge: charged",
        "attempts 1 to 3 at Ship failed (no van); the next was due in 1h0m",
    ]
    assert it["awaiting"][0]["next_at"] == pytest.approx(it["chain"][-1]["at"] + 3600)
    assert "it is next tried at " in invoke("why", "a", *APP, data=data).stdout
    without_code = invoke("why", "a", "--json", data=data)
    assert texts(json.loads(without_code.stdout)) == texts(it) and "--app" in without_code.stderr


def test_a_parked_effect_says_what_resumes_it_and_who_did(data):
    with opened(data, ship, Handler(declined, retry=Retry(attempts=1))) as engine:
        engine.send(order, "a", Place())
        eventually(lambda: engine.pending_effects()[0].parked)
    assert "next tried after `durafold retry`" in invoke("why", "a", *APP, data=data).stdout
    with opened(data) as engine:
        engine.retry(cause="Bob")
    it = explained(data, "a", *APP)
    assert texts(it)[-1] == "Bob: Charge was to be tried again at once"
    assert it["asked"]["cause"].endswith(f" by pid {os.getpid()}, uid {os.geteuid()}")


def test_a_timer_is_awaited_overdue_and_then_a_cause(data, monkeypatch):
    with opened(data) as engine:
        engine.send(alarm, "soon", Arm(0), cause="the cook")
        engine.wait(alarm, "soon", lambda state: state.rang_at)
        due = engine.send(alarm, "late", Arm(600)).state.due
    rang = explained(data, "soon", *APP)
    assert rang["asked"]["cause"] == "the cook" and texts(rang)[1].startswith("its timer fired: ")
    waiting = explained(data, "late", *APP)
    assert [(it["text"], it["next_at"]) for it in waiting["awaiting"]] == [
        ("a timer that sends Ring", due)
    ]
    assert waiting["notes"] == []
    monkeypatch.setattr(time, "time", lambda: due + 60)
    assert "That time has passed" in explained(data, "late", *APP)["notes"][0]


def test_a_request_is_followed_through_other_instances(data):
    def work(effect: Work, attempt, engine: Engine):
        engine.send(order, "b", Place())
        return Finish()

    def charge(effect: Charge, attempt):
        return [Send(order, "b", Advance()), Send(journal, "c", write("paid"))]

    with opened(data, work, charge, ship) as engine:
        engine.send(task, "a", Want(), cause="the night shift")
        engine.wait(journal, "c", lambda state: state.lines)
    asked = explained(data, "c", *APP)["asked"]
    assert (asked["seq"], asked["command"], asked["cause"]) == (1, "Want", "the night shift")
    assert [it["text"] for it in asked["through"]] == ["Work of task a", "Charge of order b"]


def test_a_chain_ends_where_compaction_has_cut_it(data):
    with opened(data) as engine:
        engine.send(order, "a", Place())
        engine.compact()
    it = explained(data, "a", *APP)
    assert (it["state"], it["asked"], it["chain"]) == ("charging", None, [])
    with opened(data, ship, Handler(declined, retry=Retry(attempts=1))) as engine:
        eventually(lambda: engine.pending_effects()[0].parked)
    it = explained(data, "a", *APP)
    assert it["asked"] is None and "compacted away" in it["notes"][0] and len(it["chain"]) == 1


def test_a_blocked_cleanup_names_what_is_left(tmp_path):
    with leases.opened(tmp_path, leases.Things(stuck={"b"}).handler) as engine:
        cleanup.hold(engine, "builds", "job", leases.thing("a"), leases.thing("b"))
        with pytest.raises(cleanup.CleanupIncomplete):
            cleanup.release(engine, "builds", "job")
    it = explained(tmp_path / "data", "builds")
    assert (
        it["summary"]
        == "cleanup builds is blocked: 1 attempt to release thing b failed: b is stuck"
    )
    assert texts(it)[1] == "thing a was released" and it["awaiting"][0]["parked"]


def test_a_box_is_explained_by_its_owner_or_its_id(data, sim):
    site = Site(data, sim)
    with site.open() as boxes:
        site.leave_uncertain(boxes, "bob")
        box_id = boxes.ensure("ada").box_id
        sim.fail("delete", "internal_error", None)
        fails("cleanup_incomplete", boxes.delete, "ada")
    uncertain = explained(data, "bob")
    assert uncertain["summary"].startswith("box bob is being created, and may exist already")
    assert uncertain["awaiting"][0]["text"] == "the provider's answer to the create"
    it = explained(data, box_id)
    assert it == explained(data, "box", "ada") and it["state"] == "deleting"
    assert [other["state"] for other in it["related"]] == ["failing"]


def test_a_name_means_every_instance_that_has_it_unless_a_machine_is_given(data):
    with opened(data) as engine:
        engine.send_all([Send(order, "a", Place()), Send(journal, "a", write("x"))])
    lines = invoke("why", "a", "--json", *APP, data=data).stdout.splitlines()
    assert sorted(json.loads(line)["machine"] for line in lines) == ["journal", "order"]
    assert explained(data, "order", "a", *APP)["machine"] == "order"
    with pytest.raises(Refused, match="no instance of 'task'"):
        explained(data, "task", "a", *APP)
    with pytest.raises(Refused, match="Did you mean 'prices'"):
        explained(SHOP, "price")


def test_only_its_own_events_are_folded_and_only_a_few_are_kept(data, monkeypatch):
    source, folded, apply = open_source(fill(data, 3000, keys=5)), [], Fold.apply
    monkeypatch.setattr(Fold, "apply", lambda fold, it: folded.extend(it) or apply(fold, it))
    _, _, trail = Inquiry(source, support.everything, 3000)._follow(Subject("order", "o1"), 3000)
    assert len(folded) == trail.totals[0] == 600
    assert sum(type(it) is Moment for it in gc.get_objects()) < 10


def test_text_from_the_log_cannot_drive_a_terminal_and_colour_obeys_no_color(data):
    text = "\x1b]0;title\x07\x9b2J\u202e"

    def charge(effect: Charge, attempt):
        raise AttemptFailed(text, park=True)

    with opened(data, charge, ship) as engine:
        engine.send(order, text, Place(text), cause=text)
        eventually(lambda: engine.pending_effects()[0].parked)
    before = contents(data)
    assert invoke("why", text, "--json", *APP, data=data).stdout.strip().isprintable()

    def on_a_terminal(**variables):
        code = "import sys; sys.modules['trio'] = None; " + DURAFOLD[-1]
        ours, theirs = pty.openpty()
        env = {**ENVIRONMENT, "TERM": "xterm", "NO_COLOR": "", **variables}
        argv = [*DURAFOLD[:-1], code, "why", text, "--data-dir", data]
        subprocess.run(argv, stdout=theirs, env=env, check=True)
        os.write(theirs, b"\0")
        seen = b""
        while not seen.endswith(b"\0"):
            seen += os.read(ours, 4096)
        os.close(ours), os.close(theirs)
        return seen[:-1].decode().replace("\r\n", "")

    assert "\x1b[31m" in on_a_terminal()
    assert on_a_terminal(NO_COLOR="1").isprintable()
    assert contents(data) == before


def test_long_work_reports_its_progress(tmp_path, monkeypatch):
    reports = set()
    monkeypatch.setattr(
        Progress, "__call__", lambda it, done, of: reports.add((it._doing, done > 0))
    )
    invoke("why", "web", data=SHOP)
    invoke("replay", "--html", tmp_path / "t.html", data=SHOP)
    invoke("graph", "safe", "--app", "tests.views.test_graph:safe")
    assert reports >= {("reading", True), ("drawing", True), ("exploring", True)}
