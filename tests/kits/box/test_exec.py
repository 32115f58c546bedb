"""Commands run at most once, and secrets stay out of the log."""

import logging

import pytest

from durafold import box
from durafold.blocking import open_engine
from tests.kits.box.site import KEY, OTHER_KEY, fails


@pytest.fixture
def box_id(boxes):
    return boxes.ensure("ada").box_id


def test_a_command_gives_its_output_and_its_exit_code(boxes, box_id):
    assert boxes.exec("ada", "echo hi") == box.ExecResult("finished", 0, "hi\n")
    assert boxes.exec("ada", "exit 7").exit_code == 7
    assert boxes.exec("ada", "sleep 9", timeout=1).outcome == "timed_out"


@pytest.mark.parametrize("fault", ["lose_reply", "bad_gateway", "lose_request", "internal_error"])
def test_a_command_that_may_have_run_is_unknown_and_is_not_repeated(
    site, boxes, sim, box_id, fault
):
    sim.fail("exec", fault)
    result = boxes.exec("ada", "echo once")
    assert (result.outcome, result.exit_code) == ("unknown", None) and result.detail
    with site.open() as restarted:
        restarted.engine.retry()
        restarted.ensure("ada")
    assert len(sim.calls("exec")) == 1


def test_a_command_that_was_refused_is_an_error_and_not_unknown(boxes, sim, box_id):
    sim.fail("exec", "rate_limited", retry_after=30)
    assert "wait of 30 s" in fails("rate_limited", boxes.exec, "ada", "true")
    assert len(sim.calls("exec")) == 1


def test_a_message_that_quotes_the_command_is_left_out(boxes, sim, box_id):
    command = "mysql  --password=canary-word\nselect 1"
    sim.fail("exec", "bad_gateway", message=f"Could not run {command[:-5]}...")
    sim.fail("exec", "limit_reached", message=f"Too busy for {command!r}")
    sim.fail("exec", "limit_reached", message="Too busy.")
    told = boxes.exec("ada", command).detail + fails("rate_limited", boxes.exec, "ada", command)
    assert "canary" not in told and "HTTP 502" in told and "limit_reached" in told
    assert "Too busy" in fails("rate_limited", boxes.exec, "ada", command)


def test_a_command_wakes_a_stopped_box_and_runs_once(boxes, sim, box_id):
    boxes.stop("ada")
    assert boxes.exec("ada", "echo up").stdout == "up\n"
    assert sim.boxes()[box_id].commands == ["echo up"]


def test_a_command_never_creates_a_box(boxes, sim, box_id):
    sim.set_state(box_id, None)
    fails("box_gone", boxes.exec, "ada", "true")
    fails("no_box", boxes.exec, "ada", "true")
    assert not sim.boxes()


def test_no_key_command_output_or_link_reaches_the_log_an_error_or_a_logger(site, sim, caplog):
    caplog.set_level(logging.DEBUG)
    echo = f"Bad key {KEY}; see https://desktop.invalid/x?token=canary-link"
    with site.open() as boxes:
        sim.fail("create", "internal_error", message=echo)
        sim.fail("create", "unauthorized", message=echo)
        told = fails("unauthorized", boxes.ensure, "ada")
        boxes.ensure("ada")
        assert boxes.exec("ada", "echo canary-command").stdout == "canary-command\n"
        sim.fail("delete", "internal_error", None, message=echo)
        told += fails("cleanup_incomplete", boxes.delete, "ada") + repr(boxes.records())
        boxes.engine.compact()
    stored = site.stored().decode(errors="replace")
    assert "Bad key" in told and "Bad key" in stored
    for text in (told, stored, caplog.text):
        assert KEY[5:] not in text and "canary" not in text
    assert not any(KEY.encode() in call.body for call in sim.calls())


@pytest.mark.parametrize(
    "owner", ["a/b?c#d", "new\nline\r\nX-Evil: 1", "日本 🐈", "x" * 1000, "\0"]
)
def test_any_name_can_be_an_owner(boxes, sim, owner):
    box_id = boxes.ensure(owner).box_id
    assert [(it.owner, it.box_id) for it in boxes.records()] == [(owner, box_id)]
    assert boxes.delete(owner) == box_id


@pytest.mark.parametrize(
    ("code", "call"),
    [
        ("bad_argument", lambda it: it.ensure("")),
        ("bad_argument", lambda it: it.ensure(None)),
        ("bad_argument", lambda it: it.ensure("\ud800")),
        ("limit_exceeded", lambda it: it.ensure("x" * 1001)),
        ("bad_argument", lambda it: it.ensure("ada", ttl_seconds=0)),
        ("bad_argument", lambda it: it.ensure("ada", ttl_seconds=True)),
        ("bad_argument", lambda it: it.ensure("ada", timeout=float("inf"))),
        ("bad_argument", lambda it: it.stop("ada", timeout="soon")),
        ("bad_argument", lambda it: it.adopt("ada", "../limits")),
        ("bad_argument", lambda it: it.adopt("ada", "bx_1\r\nX: y")),
        ("bad_argument", lambda it: it.exec("ada", ["ls"])),
        ("bad_argument", lambda it: it.exec("ada", "a\0b")),
        ("limit_exceeded", lambda it: it.exec("ada", "x" * 100_001)),
        ("bad_argument", lambda it: box.Boxes(it.engine, KEY)),
        ("bad_argument", lambda it: box.Boxes(None, it._provider)),
        ("bad_argument", lambda it: box.Boxes(it.engine, it._provider, prefix="No Good")),
    ],
)
def test_bad_input_is_refused_before_anything_is_stored_or_sent(site, boxes, sim, code, call):
    assert KEY not in fails(code, call, boxes)
    assert not site.events() and not sim.calls()


def test_an_engine_without_the_machines_is_refused(site, sim):
    with open_engine(site.data, box.MACHINES[:1]) as engine:
        assert "box-id" in fails("bad_argument", box.Boxes, engine, box.Boat(KEY, sim.base_url))


def test_a_call_that_the_engine_could_not_serve_is_refused_at_once(site, sim):
    with site.open() as boxes:
        boxes.ensure("ada")
        boxes.stop("ada")
        stranger = box.Boxes(boxes.engine, box.Boat(OTHER_KEY, sim.base_url))
        assert "box.handlers(provider)" in fails("bad_argument", stranger.ensure, "bob")
    with site.open(serve=False) as boxes:
        for call in (boxes.ensure, boxes.stop, boxes.delete, lambda it: boxes.exec(it, "true")):
            assert "box.handlers(provider)" in fails("bad_argument", call, "ada")
        assert not boxes.engine.pending_effects() and len(boxes.records()) == 1


def test_a_killed_command_reports_its_signal(site, boxes, sim):
    boxes.ensure("ada")
    assert boxes.exec("ada", "kill -TERM $$") == box.ExecResult("finished", signal="SIGTERM")
    sim.fail("exec", "oom_killed", 2)
    assert boxes.exec("ada", "true") == box.ExecResult(
        "finished", signal="SIGKILL", oom_killed=True
    )
    said = site.run("exec", "ada", "true", status=1).stderr
    assert "killed by SIGKILL: the box ran out of memory" in said
