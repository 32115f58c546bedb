"""A create is made once, whatever happens to its requests and replies."""

import json
import re
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from durafold.box import Simulator
from durafold.kits.box.model import MOST_PAUSES, box
from durafold.runtime.effects.claims import shard_of
from tests.kits.box.site import ATTEMPTS, BODY, KEY, OTHER_KEY, Site, fails, move_clock

DAY = 86400


def test_a_create_is_begun_then_remembered_then_resolved_by_the_rename(site, boxes, sim):
    ready = boxes.ensure("ada")
    story = [name for name in site.types() if name.startswith(("Create", "BoxRe"))]
    assert story == ["CreateBegun", "BoxRemembered", "BoxResolved", "BoxReady"]
    begun = dict(site.events())["CreateBegun"]
    [call] = sim.calls("create")
    assert call.headers["idempotency-key"] == begun["key"] == str(uuid.UUID(begun["key"]))
    assert call.body == begun["body"].encode() == BODY
    assert re.fullmatch("[0-9a-f]{16}", begun["account"])
    [made] = sim.boxes().values()
    assert (made.id, made.name, made.no_env) == (ready.box_id, boxes.name("ada"), True)
    assert ready.created


def test_the_key_is_on_disk_before_the_request_and_the_id_before_the_rename(site, boxes, sim):
    sim.fail("rename", "hold_reply")
    with ThreadPoolExecutor() as pool:
        call = pool.submit(boxes.ensure, "ada")
        sim.wait_for("rename")
        types, [record] = site.types(), boxes.records()
        sim.heal()
        assert types[-2:] == ["CreateBegun", "BoxRemembered"]
        assert (record.box_id, record.resolved) == (call.result().box_id, False)


def test_a_second_ensure_gives_the_same_box_and_another_owner_another(boxes, sim):
    first, again, other = boxes.ensure("ada"), boxes.ensure("ada"), boxes.ensure("bob")
    assert first.box_id == again.box_id != other.box_id
    assert not again.created
    assert len(sim.calls("create")) == 2


def test_a_name_is_a_prefix_an_installation_hash_a_slug_and_an_owner_hash(site, sim, tmp_path):
    with site.open() as boxes:
        name, twin = boxes.name("Zoë / QA"), boxes.name("zoe qa")
        odd = [boxes.name(owner) for owner in ("日本", "x" * 1000, "../\r\n?")]
    with site.open(OTHER_KEY) as reopened:
        assert reopened.name("Zoë / QA") == name
    with Site(tmp_path / "elsewhere", sim).open() as elsewhere:
        foreign = elsewhere.name("Zoë / QA")
    assert re.fullmatch("durafold-[0-9a-f]{12}-zoe-qa-[0-9a-f]{12}", name)
    assert twin[:-12] == name[:-12] and twin != name
    assert foreign[22:] == name[22:] and foreign != name
    assert all(re.fullmatch("[a-z0-9-]{1,120}", it) for it in odd)


@pytest.mark.parametrize(
    "fault",
    ["lose_reply", "lose_request", "bad_gateway", "internal_error", "idempotency_in_progress"],
)
def test_an_attempt_with_no_clear_answer_is_repeated_with_its_key_and_bytes(
    site, boxes, sim, fault
):
    sim.fail("create", fault, 2)
    ready = boxes.ensure("ada")
    assert len(site.keys()) == 3 and len(set(site.keys())) == 1
    assert {call.body for call in sim.calls("create")} == {BODY}
    assert list(sim.boxes()) == [ready.box_id]


def test_a_reply_that_never_comes_is_given_up_on_and_asked_for_again(site, sim):
    sim.fail("create", "hold_reply")
    with site.open(request_timeout=0.5) as boxes:
        assert [boxes.ensure("ada").box_id] == list(sim.boxes())
    assert len(site.keys()) > 1 and len(set(site.keys())) == 1


def test_a_call_that_cannot_finish_fails_with_the_providers_message_and_the_next_carries_on(
    site, boxes, sim
):
    sim.fail("create", "bad_gateway", None, message="Our hamster is asleep.")
    message = fails("provider_unavailable", boxes.ensure, "ada")
    assert "Our hamster is asleep" in message and "key is kept" in message
    assert len(site.keys()) == ATTEMPTS
    sim.heal()
    assert [boxes.ensure("ada").box_id] == list(sim.boxes())
    assert len(set(site.keys())) == 1


def test_a_call_ends_at_its_timeout_and_the_create_is_still_seen_through(boxes, sim):
    sim.fail("create", "hold_reply")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(boxes.ensure, "ada")
        sim.wait_for("create")
        assert "creating the box" in fails("box_timeout", boxes.ensure, "ada", timeout=0.05)
        sim.heal()
        assert [waiting.result().box_id] == list(sim.boxes())


def test_a_restart_replays_the_stored_bytes_whatever_the_next_caller_asks_for(site, sim):
    with site.open() as boxes:
        box_id = site.leave_uncertain(boxes)
    with site.open(size="large") as boxes:
        assert boxes.ensure("ada", ttl_seconds=60).box_id == box_id
    assert {call.body for call in sim.calls("create")} == {BODY}
    assert len(set(site.keys())) == 1


def test_retry_carries_a_parked_create_on_with_no_caller(site, boxes):
    box_id = site.leave_uncertain(boxes)
    boxes.engine.retry()
    state = boxes.engine.wait(box, "ada", lambda it: it.phase == "resolved", timeout=30)
    assert state.box_id == box_id


def test_callers_in_two_engines_share_one_create(site, sim):
    with site.open() as one, site.open() as other, ThreadPoolExecutor(8) as pool:
        given = list(pool.map(lambda it: it.ensure("ada").box_id, [one, other] * 4))
    assert set(given) == set(sim.boxes()) and len(site.keys()) == 1


REFUSALS = [
    ("unauthorized", "unauthorized"),
    ("billing_required", "payment_required"),
    ("api_key_expired", "forbidden"),
    ("limit_reached", "rate_limited"),
]


@pytest.mark.parametrize(("fault", "code"), REFUSALS)
def test_a_refusal_after_an_uncertain_attempt_keeps_the_key(site, boxes, sim, fault, code):
    sim.fail("create", "lose_reply")
    sim.fail("create", fault, 2, message="Not today.")
    assert "Not today" in fails(code, boxes.ensure, "ada")
    fails(code, boxes.ensure, "ada")  # The first attempt of this call, but not of this key.
    assert [boxes.ensure("ada").box_id] == list(sim.boxes())
    assert len(site.keys()) == 4 and len(set(site.keys())) == 1


def test_a_refused_uncertain_create_is_parked_until_a_retry_carries_it_on(site, sim):
    sim.fail("create", "lose_reply")
    sim.fail("create", "billing_required", 2)
    with site.open() as boxes:
        fails("payment_required", boxes.ensure, "ada")
    with site.open() as boxes:
        engine = boxes.engine
        for sent in (2, 3):
            engine.wait(box, "ada", lambda _: engine.pending_effects()[0].parked, timeout=30)
            assert len(site.keys()) == sent
            [retried] = engine.retry()
            assert "no plan or funds" in retried.error
        state = engine.wait(box, "ada", lambda it: it.phase == "resolved", timeout=30)
    assert [state.box_id] == list(sim.boxes()) and len(set(site.keys())) == 1


def test_a_retry_of_a_refused_create_waits_out_retry_after(site, boxes, sim):
    sim.fail("create", "lose_reply")
    sim.fail("create", "rate_limited", MOST_PAUSES, retry_after=0.01)
    sim.fail("create", "rate_limited", retry_after=3600)
    assert "wait of" in fails("rate_limited", boxes.ensure, "ada")
    sent = len(site.keys())
    assert boxes.engine.retry()
    boxes.engine.wait(box, "ada", lambda it: it.request.status == "paused", timeout=30)
    assert len(site.keys()) == sent


@pytest.mark.parametrize(("fault", "code"), REFUSALS)
def test_a_refusal_of_the_only_attempt_discards_the_key(site, boxes, sim, fault, code):
    sim.fail("create", fault)
    assert "key is kept" not in fails(code, boxes.ensure, "ada")
    assert boxes.records() == []
    boxes.ensure("ada")
    assert len(set(site.keys())) == 2


def test_an_uncertain_create_past_the_key_window_sends_nothing(site, boxes, sim, monkeypatch):
    site.leave_uncertain(boxes)
    sent = len(sim.calls())
    move_clock(monkeypatch, DAY)
    assert "box resolve" in fails("key_expired", boxes.ensure, "ada")
    boxes.engine.retry()
    state = boxes.engine.wait(box, "ada", lambda it: not it.request.live, timeout=30)
    assert (state.phase, state.request.problem.code) == ("creating", "key_expired")
    assert len(sim.calls()) == sent


def test_an_uncertain_create_is_still_replayed_late_in_the_key_window(site, boxes, monkeypatch):
    box_id = site.leave_uncertain(boxes)
    move_clock(monkeypatch, DAY - 600)
    assert boxes.ensure("ada").box_id == box_id


def test_an_uncertain_create_of_unknown_age_sends_nothing(site, boxes, monkeypatch):
    site.leave_uncertain(boxes)
    move_clock(monkeypatch, -3600)
    assert "clock" in fails("key_expired", boxes.ensure, "ada")
    assert len(site.keys()) == ATTEMPTS


def test_an_uncertain_create_made_under_another_account_sends_nothing(site, sim):
    with site.open() as boxes:
        box_id = site.leave_uncertain(boxes)
    with site.open(OTHER_KEY) as stranger:
        stranger.engine.retry()  # Now it is pending, with only the wrong key at hand.
        assert "another API key" in fails("other_account", stranger.ensure, "ada")
        stranger.ensure("bob")
        with site.open() as boxes:
            assert boxes.ensure("ada").box_id == box_id
    assert [call.account for call in sim.calls("create")].count(OTHER_KEY) == 1


def test_a_process_with_another_key_neither_runs_nor_delays_an_owners_steps(site, sim):
    with site.open(OTHER_KEY) as stranger, site.open() as boxes, ThreadPoolExecutor() as pool:
        sim.fail("create", "hold_reply")
        held = pool.submit(stranger.ensure, "bob")
        sim.wait_for("create")
        owners = [f"owner {number}" for number in range(8)]
        assert shard_of("box", "bob") in {shard_of("box", owner) for owner in owners}
        given = [boxes.ensure(owner, desktop=False).box_id for owner in owners]
        sim.heal()
        held.result()
    assert {sim.boxes()[box_id].account for box_id in given} == {KEY}


@pytest.mark.parametrize(("fault", "keys"), [("rate_limited", 2), ("out_of_capacity", 1)])
def test_retry_after_is_waited_out(site, boxes, sim, fault, keys):
    sim.fail("create", fault, retry_after=1)
    began = time.monotonic()
    boxes.ensure("ada")
    assert time.monotonic() - began >= 1
    assert len(site.keys()) == 2 and len(set(site.keys())) == keys


def test_a_rate_limit_after_a_lost_reply_is_waited_out_with_the_same_key(site, boxes, sim):
    sim.fail("create", "lose_reply")
    sim.fail("create", "rate_limited", retry_after=1)
    assert [boxes.ensure("ada").box_id] == list(sim.boxes())
    assert len(set(site.keys())) == 1


def test_a_long_retry_after_fails_at_once_and_binds_later_calls_and_restarts(
    site, sim, monkeypatch
):
    sim.fail("create", "rate_limited", retry_after=3600)
    with site.open() as boxes:
        assert "wait of 3,600 s" in fails("rate_limited", boxes.ensure, "ada")
    sent = len(sim.calls())
    with site.open() as boxes:
        assert "Too many starts" in fails("rate_limited", boxes.ensure, "ada")
        assert len(sim.calls()) == sent
        move_clock(monkeypatch, 3600)
        assert boxes.ensure("ada").created


def test_a_call_that_will_not_wait_out_retry_after_leaves_no_create_behind(site, boxes, sim):
    sim.fail("create", "rate_limited", retry_after=50)
    for _ in range(2):
        assert "wait of" in fails("rate_limited", boxes.ensure, "ada", timeout=20)
        assert boxes.engine.pending_effects() == []
    assert len(site.keys()) == 1


def test_a_provider_that_keeps_asking_for_time_is_given_up_on(site, boxes, sim):
    sim.fail("create", "rate_limited", None, retry_after=0.01)
    fails("rate_limited", boxes.ensure, "ada")
    assert len(site.keys()) == MOST_PAUSES + 1


def test_a_trial_gets_its_ttl_with_a_new_body_and_a_new_key(tmp_path):
    with Simulator(trial=True) as sim, (site := Site(tmp_path, sim)).open() as boxes:
        assert boxes.ensure("ada", ttl_seconds=None).created
        bodies = [json.loads(call.body) for call in sim.calls("create")]
        assert bodies == [
            {"ttlSeconds": ttl, "noEnv": True, "visibility": "private"} for ttl in (None, 7200)
        ]
        assert len(set(site.keys())) == 2


def test_a_trial_refusal_after_an_uncertain_attempt_changes_neither_key_nor_body(tmp_path):
    with Simulator(trial=True) as sim, (site := Site(tmp_path, sim)).open() as boxes:
        sim.fail("create", "lose_request")
        message = fails("provider_refused", boxes.ensure, "ada")
        assert "box resolve" in message and "only after `resolve --abandon`" in message
        assert {call.body for call in sim.calls("create")} == {BODY}
        assert len(set(site.keys())) == 1
        boxes.abandon("ada")
        box_id = boxes.ensure("ada").box_id
        assert sim.boxes()[box_id].ttl == 7200


def test_no_box_is_created_while_the_list_cannot_be_read(boxes, sim):
    sim.fail("list", "internal_error", None)
    fails("provider_unavailable", boxes.ensure, "ada")
    assert not sim.calls("create") and not boxes.engine.pending_effects()


def test_an_uncertain_create_outwaits_a_long_retry_after_with_no_caller(site, sim, monkeypatch):
    sim.fail("create", "bad_gateway", retry_after=3600)
    with site.open() as boxes:
        for _ in range(2):
            assert "wait of" in fails("provider_unavailable", boxes.ensure, "ada")
    assert len(site.keys()) == 1
    move_clock(monkeypatch, 3600)
    with site.open() as boxes:
        state = boxes.engine.wait(box, "ada", lambda it: it.phase == "resolved", timeout=30)
    assert [state.box_id] == list(sim.boxes())
