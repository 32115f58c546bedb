"""Adopting, abandoning, forgetting and deleting: how a record changes hands or ends."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import trio

from durafold import Refused, box, cleanup, jobs, session
from durafold.blocking import open_engine
from durafold.kits.box import commits, handlers, model
from durafold.kits.box.calls import Call
from durafold.kits.box.registry import registry
from durafold.kits.box.vocabulary import Adopt
from tests.kits.box.site import ATTEMPTS, KEY, OTHER_KEY, Site, fails, move_clock


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(handlers, "CONFIRM_SECONDS", 0)


def await_parking(boxes, owner="ada"):
    engine, scope = boxes.engine, f"box/{owner}"
    parked = lambda _: engine.pending_effects(cleanup.machine, scope)[0].parked  # noqa: E731
    engine.wait(cleanup.machine, scope, parked, timeout=30)


def test_adopting_is_idempotent(site, boxes, sim):
    box_id = sim.add_box("by hand", api_key=KEY)
    boxes.adopt("ada", box_id)
    events = site.events()
    assert boxes.adopt("ada", box_id).box_id == box_id
    assert site.events() == events
    assert boxes.ensure("ada").box_id == box_id and not sim.calls("create")


def test_adopting_supersedes_a_pending_attempt_even_past_the_key_window(site, boxes, monkeypatch):
    box_id = site.leave_uncertain(boxes)
    move_clock(monkeypatch, 2 * 86400)
    assert [it.box_id for it in boxes.unowned()] == [box_id]
    assert boxes.adopt("ada", box_id).state == "creating"
    assert boxes.ensure("ada").box_id == box_id
    assert len(site.keys()) == ATTEMPTS and not boxes.unowned()


def test_adopting_fails_the_call_that_is_creating_and_ignores_its_late_reply(boxes, sim):
    box_id = sim.add_box("by hand", api_key=KEY)
    sim.fail("create", "hold_reply")
    with ThreadPoolExecutor() as pool:
        call = pool.submit(fails, "superseded", boxes.ensure, "ada")
        sim.wait_for("create")
        boxes.adopt("ada", box_id)
        sim.heal()
        call.result()
    assert boxes.ensure("ada").box_id == box_id and not sim.calls("delete")


def test_adopting_supersedes_an_earlier_box_which_is_kept_and_free_for_others(boxes, sim):
    earlier, later = boxes.ensure("ada").box_id, sim.add_box("by hand", api_key=KEY)
    assert boxes.adopt("ada", later).box_id == earlier
    boxes.adopt("bob", earlier)
    assert [(it.owner, it.box_id) for it in boxes.records()] == [("ada", later), ("bob", earlier)]


def test_adopting_is_refused_for_a_box_that_another_owner_has(site, boxes):
    box_id, pending = boxes.ensure("ada").box_id, site.leave_uncertain(boxes, "bob")
    assert "'ada'" in fails("box_taken", boxes.adopt, "bob", box_id)
    assert boxes.ensure("bob").box_id == pending


def test_of_two_owners_who_both_saw_a_box_free_only_one_adopts_it(boxes, sim):
    box_id, engine = sim.add_box("by hand", api_key=KEY), boxes.engine
    one, other = (commits.taking(engine, it, box_id, Adopt(box_id, "a")) for it in ("ada", "bob"))
    engine.send_all(one)
    fails("box_taken", engine.send_all, other)
    assert [it.owner for it in boxes.records()] == ["ada"]


def test_adopting_is_refused_for_a_box_that_the_account_does_not_have(boxes, sim):
    fails("box_gone", boxes.adopt, "ada", sim.add_box("theirs", api_key=OTHER_KEY))
    assert not boxes.records()


def test_a_create_whose_box_went_to_another_owner_makes_a_new_one(site, boxes, sim):
    box_id = site.leave_uncertain(boxes)
    boxes.adopt("bob", box_id)
    assert {boxes.ensure("ada").box_id, box_id} == set(sim.boxes())
    assert len(sim.boxes()) == 2


def test_a_box_with_the_owners_name_is_not_taken_from_another_owner(boxes, sim):
    box_id = sim.add_box(boxes.name("ada"), api_key=KEY)
    boxes.adopt("bob", box_id)
    assert boxes.ensure("ada").box_id != box_id


def test_abandoning_an_attempt_lets_a_new_key_be_used_and_deletes_nothing(site, boxes, sim):
    stray = site.leave_uncertain(boxes)
    assert boxes.abandon("ada").state == "creating"
    assert {boxes.ensure("ada").box_id, stray} == set(sim.boxes())
    assert len(set(site.keys())) == 2


def test_abandoning_leaves_a_resolved_box_recorded(boxes):
    box_id = boxes.ensure("ada").box_id
    boxes.abandon("ada")
    assert [it.box_id for it in boxes.records()] == [box_id]


def test_an_owner_with_an_unresolved_create_cannot_be_forgotten(site, boxes, sim):
    box_id = site.leave_uncertain(boxes)
    for call in (boxes.forget, boxes.stop):
        fails("create_unresolved", call, "ada")
    sim.fail("rename", "unauthorized")
    fails("unauthorized", boxes.ensure, "ada")
    fails("create_unresolved", boxes.forget, "ada")  # Its id is known, but it has no name yet.
    boxes.ensure("ada")
    assert boxes.forget("ada").box_id == box_id
    assert not boxes.records() and list(sim.boxes()) == [box_id]


@pytest.mark.parametrize(
    ("fault", "code"), [("lose_reply", "provider_unavailable"), ("unauthorized", "unauthorized")]
)
def test_delete_learns_the_id_of_an_unresolved_create_or_says_why_not(
    site, boxes, sim, fault, code
):
    box_id = site.leave_uncertain(boxes)
    sim.fail("create", fault, None)
    assert "key is kept" in fails(code, boxes.delete, "ada")
    assert [it.state for it in boxes.records()] == ["creating"]
    sim.heal()
    assert boxes.delete("ada") == box_id
    assert not sim.boxes() and not boxes.records() and len(set(site.keys())) == 1


def test_delete_takes_the_box_of_a_create_that_begins_just_before_it_commits(
    site, boxes, sim, monkeypatch
):
    settle_create, seen = Call.settle_create, []

    async def overtaken(call, account):
        seen.append(state := await settle_create(call, account))
        if len(seen) == 1:
            await trio.to_thread.run_sync(site.leave_uncertain, boxes)
        return state

    monkeypatch.setattr(Call, "settle_create", overtaken)
    box_id = boxes.delete("ada")
    assert box_id and [it.box_id for it in seen] == ["", box_id]
    assert not sim.boxes() and not boxes.records() and len(set(site.keys())) == 1


def test_delete_never_sends_a_create_under_another_key_or_too_late(site, sim, monkeypatch):
    with site.open() as boxes:
        site.leave_uncertain(boxes)
    with site.open(OTHER_KEY) as other:
        fails("create_unresolved", other.delete, "ada")
    move_clock(monkeypatch, 86400)
    with site.open() as boxes:
        fails("key_expired", boxes.delete, "ada")
    assert len(site.keys()) == ATTEMPTS and len(sim.boxes()) == 1


def test_a_box_id_in_place_of_its_owner_is_refused_and_not_taken_for_no_box(boxes, sim):
    box_id = boxes.ensure("ada").box_id
    for call in (boxes.delete, boxes.stop, lambda owner: boxes.exec(owner, "true")):
        assert "its owner is 'ada'" in fails("no_box", call, box_id)
    helper = boxes.ensure(box_id).box_id  # It is still a name that an owner may have.
    assert [boxes.delete(box_id), boxes.delete(box_id)] == [helper, None]
    assert list(sim.boxes()) == [box_id]


def test_a_leased_box_is_deleted_when_its_holder_has_died(site, sim):
    box_id = sim.add_box("by hand", api_key=KEY)
    script = f"""
from durafold import box, cleanup
from durafold.blocking import open_engine
with open_engine({str(site.data)!r}, box.MACHINES) as engine:
    boxes = box.Boxes(engine, box.Boat({KEY!r}, {sim.base_url!r}))
    cleanup.hold(engine, "nightly", "run-1", boxes.resource({box_id!r}))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    with site.open() as boxes:
        boxes.engine.wait(cleanup.machine, "nightly", lambda it: not it.leases, timeout=60)
    assert not sim.boxes()


def test_the_handlers_and_machines_of_every_module_add_up(site, sim):
    machines = box.MACHINES + session.MACHINES + jobs.MACHINES + cleanup.MACHINES
    boat = box.Boat(KEY, sim.base_url)
    handlers = box.handlers(boat) + session.HANDLERS + jobs.HANDLERS + cleanup.HANDLERS
    with open_engine(site.data, machines, handlers=handlers) as engine:
        boxes = box.Boxes(engine, boat)
        assert boxes.ensure("ada").box_id == boxes.delete("ada")


def test_a_base_url_without_its_path_is_pointed_out(site, sim):
    boat = box.Boat(KEY, sim.base_url.removesuffix("/api/v1"))
    with open_engine(site.data, box.MACHINES, handlers=box.handlers(boat)) as engine:
        assert "base URL" in fails("provider_refused", box.Boxes(engine, boat).ensure, "ada")


def test_a_forgotten_box_is_found_again_by_its_name(boxes, sim):
    box_id = boxes.ensure("ada").box_id
    boxes.forget("ada")
    assert boxes.ensure("ada").box_id == box_id and len(sim.calls("create")) == 1


def test_the_public_view_has_owner_box_id_and_resolved_and_never_key_or_body(site, boxes, sim):
    box_id = boxes.ensure("ada").box_id
    site.leave_uncertain(boxes, "bob")
    sim.fail("create", "limit_reached", message=f"Key {site.keys()[-1]} must wait.")
    fails("rate_limited", boxes.ensure, "bob")
    records = boxes.records()
    assert [(it.owner, it.box_id, it.resolved) for it in records] == [
        ("ada", box_id, True),
        ("bob", None, False),
    ]
    shown = msgspec.json.encode(records).decode()
    assert "must wait" in shown
    assert not any(hidden in shown for hidden in (*site.keys(), "ttlSeconds", KEY))


def test_deletion_is_a_lease_that_confirms_polls_and_then_asks_by_id(tmp_path):
    with box.Simulator() as sim, (site := Site(tmp_path, sim)).open() as boxes:
        box_id = boxes.ensure("ada").box_id
        sim.fail("operation", "blocked", 2)
        assert boxes.delete("ada") == box_id
        routes = [call.route for call in sim.calls()]
        assert routes[-5:] == ["delete", "operation", "operation", "operation", "get"]
        assert sim.calls("delete")[0].headers["x-ascii-confirm-delete"] == box_id
        assert sim.calls()[-1].status == 404
        steps = ["LeaseTaken", "ReleaseBegun", "ResourceReleased", "LeaseEnded"]
        assert site.types("cleanup") == steps
        assert not boxes.records() and boxes.delete("ada") is None


def test_a_blocked_deletion_keeps_the_record_across_restarts_and_is_sent_once(site, sim, impatient):
    with site.open() as boxes:
        box_id = boxes.ensure("ada").box_id
        sim.fail("operation", "blocked", None)
        assert "waiting_for_uploads" in fails("cleanup_incomplete", boxes.delete, "ada")
        await_parking(boxes)
    with site.open() as boxes:
        [record] = boxes.records()
        assert (record.box_id, record.state, "blocked" in record.problem) == (
            box_id,
            "deleting",
            True,
        )
        fails("cleanup_incomplete", boxes.ensure, "ada")
        fails("deletion_pending", boxes.forget, "ada")
        fails("deletion_pending", boxes.exec, "ada", "true")
        await_parking(boxes)
        sim.heal()
        boxes.engine.retry()
        boxes.engine.wait(model.box, "ada", lambda it: it.phase == "absent", timeout=30)
    assert len(sim.calls("delete")) == len(sim.calls("create")) == 1


def test_delete_waits_through_failed_attempts_while_its_timeout_lasts(boxes, sim, impatient):
    box_id = boxes.ensure("ada").box_id
    sim.fail("delete", "internal_error")
    sim.fail("operation", "blocked")
    assert boxes.delete("ada") == box_id
    assert not sim.boxes() and not boxes.records()


def test_a_deletion_that_needs_an_operator_fails_at_once_and_is_parked(boxes, sim):
    boxes.ensure("ada")
    sim.fail("delete", "unauthorized", None)
    assert "not valid. Left over" in fails("cleanup_incomplete", boxes.delete, "ada")
    assert len(sim.calls("delete")) == 1 and boxes.engine.pending_effects()[0].parked


def test_a_deletions_retry_after_binds_later_calls_and_restarts(site, sim, monkeypatch):
    sim.fail("delete", "rate_limited", retry_after=3600)
    with site.open() as boxes:
        box_id = boxes.ensure("ada").box_id
        assert "wait of 3,600 s" in fails("cleanup_incomplete", boxes.delete, "ada")
    sent = len(sim.calls())
    with site.open() as boxes:
        for call in (boxes.delete, boxes.ensure):
            assert "wait of" in fails("cleanup_incomplete", call, "ada")
        assert len(sim.calls()) == sent
        move_clock(monkeypatch, 3600)
        assert boxes.delete("ada") == box_id


def test_a_completed_operation_does_not_retire_a_box_that_cannot_be_asked_for(boxes, sim):
    box_id = boxes.ensure("ada").box_id
    sim.fail("delete", "hold_reply")
    with ThreadPoolExecutor() as pool:
        call = pool.submit(fails, "cleanup_incomplete", boxes.delete, "ada")
        sim.wait_for("delete")
        sim.fail("get", "internal_error", None)
        sim.heal("delete")
        call.result()
    await_parking(boxes)
    assert [it.box_id for it in boxes.records()] == [box_id]
    sim.heal()
    assert boxes.delete("ada") == box_id


def test_a_404_for_the_delete_alone_retires_nothing(boxes, sim, impatient):
    box_id = boxes.ensure("ada").box_id
    sim.fail("delete", "not_found", None)
    assert "still there" in fails("cleanup_incomplete", boxes.delete, "ada")
    assert [it.box_id for it in boxes.records()] == [box_id]


def test_a_deletion_whose_reply_is_lost_is_confirmed_by_id(boxes, sim):
    box_id = boxes.ensure("ada").box_id
    sim.fail("delete", "lose_reply")
    assert boxes.delete("ada") == box_id
    assert not boxes.records() and len(sim.calls("delete")) == 1


def test_a_deletion_that_is_stuck_under_an_old_key_is_finished_with_the_new_one(site, sim):
    with site.open() as boxes:
        box_id = boxes.ensure("ada").box_id
        sim.rotate_key(KEY, OTHER_KEY)
        fails("cleanup_incomplete", boxes.delete, "ada")
    with site.open(OTHER_KEY) as boxes:
        fails("deletion_pending", boxes.ensure, "ada")
        assert boxes.delete("ada") == box_id
        assert not sim.boxes() and not boxes.engine.pending_effects()


def test_an_operator_can_abandon_a_deletion(boxes, sim):
    box_id = boxes.ensure("ada").box_id
    sim.fail("delete", "unauthorized", None)
    fails("cleanup_incomplete", boxes.delete, "ada")
    with pytest.raises(Refused, match="'ada'"):
        boxes.adopt("bob", box_id)
    assert boxes.abandon("ada").state == "deleting"
    assert not boxes.records() and not boxes.engine.pending_effects()


def test_a_box_is_a_kind_of_resource_for_any_lease(boxes, sim):
    owned, loose = boxes.ensure("ada").box_id, sim.add_box("by hand", api_key=KEY)
    resources = [boxes.resource(box_id) for box_id in (owned, loose)]
    cleanup.hold(boxes.engine, "nightly", "run-1", *resources, outlive=True)
    cleanup.release(boxes.engine, "nightly")
    assert not sim.boxes() and not boxes.records()


def test_a_box_resource_with_no_account_is_never_taken_for_deleted(boxes, sim):
    resource = cleanup.Resource("box", sim.add_box("theirs", api_key=OTHER_KEY))
    cleanup.hold(boxes.engine, "nightly", "run-1", resource, outlive=True)
    assert "account" in fails("cleanup_incomplete", cleanup.release, boxes.engine, "nightly")
    assert not sim.calls()


def test_a_lease_under_another_account_does_not_retire_an_owners_record(site, boxes):
    box_id = boxes.ensure("ada").box_id
    with site.open(OTHER_KEY) as stranger:
        cleanup.hold(stranger.engine, "nightly", "run-1", stranger.resource(box_id), outlive=True)
        cleanup.release(stranger.engine, "nightly")
    assert [it.box_id for it in boxes.records()] == [box_id]


def test_one_lease_can_hold_a_box_and_a_directory(site, sim, tmp_path):
    boat = box.Boat(KEY, sim.base_url)
    with open_engine(site.data, box.MACHINES, handlers=box.handlers(boat)) as engine:
        resource = box.Boxes(engine, boat).resource(sim.add_box("by hand", api_key=KEY))
        cleanup.hold(engine, "nightly", "run-1", resource)
        cleanup.make_directory(engine, "nightly", "run-1", tmp_path / "scratch")
        cleanup.release(engine, "nightly")
    assert not sim.boxes() and not (tmp_path / "scratch").exists()


def test_concurrent_deletes_share_one_request_and_none_returns_early(site, boxes, sim):
    box_id = boxes.ensure("ada").box_id
    sim.fail("operation", "blocked", 4)

    def delete(through):
        return through.delete("ada"), through.records()

    with site.open() as others, ThreadPoolExecutor(6) as pool:
        results = list(pool.map(delete, [boxes, others] * 3))
    assert (box_id, []) in results and not any(records for _, records in results)
    assert len(sim.calls("delete")) == site.types("cleanup").count("LeaseTaken") == 1


def test_a_delete_that_is_abandoned_meanwhile_does_not_claim_success(boxes, sim):
    boxes.ensure("ada")
    sim.fail("operation", "blocked", None)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(fails, "superseded", boxes.delete, "ada")
        sim.wait_for("operation")
        boxes.abandon("ada")
        assert "may still exist" in call.result()


def test_a_deleted_box_and_its_owner_have_ended_and_the_owner_works_after_the_erasure(boxes):
    engine, box_id = boxes.engine, boxes.ensure("ada").box_id
    records = [(model.box, "ada"), (registry, box_id)]
    assert not any(it.final(engine.state(it, key)) for it, key in records)
    boxes.delete("ada")
    for machine, key in [*records, (cleanup.machine, "box/ada")]:
        assert machine.final(engine.state(machine, key))
        assert engine.erase(machine, key)
    assert boxes.ensure("ada").box_id != box_id
