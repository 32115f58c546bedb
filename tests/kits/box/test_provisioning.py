"""From a box that exists to one that can be used, and what is rolled back when that fails."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import durafold
import durafold.aio
from durafold import box
from durafold.kits.box import model
from tests.kits.box.site import KEY, OTHER_KEY, Site, fails

LATER_FAILURES = [
    ("rename", "unauthorized", "unauthorized"),
    ("rename", "internal_error", "provider_unavailable"),
    ("desktop", "billing_required", "payment_required"),
]


def test_the_desktop_link_is_asked_for_once_the_box_is_ready_and_is_never_stored(site, boxes, sim):
    sim.fail("create", "never_ready")
    sim.fail("desktop", "provisioning", 2)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(boxes.ensure, "ada")
        sim.wait_for("get", 3)
        assert not sim.calls("desktop")
        sim.set_state(*sim.boxes(), "idle")
        ready = call.result()
    assert len(sim.calls("desktop")) == 3
    token = ready.desktop_url.partition("token=")[2]
    assert token and token.encode() not in site.stored() and token not in repr(ready)


def test_the_desktop_link_survives_a_lost_reply_and_can_be_done_without(boxes, sim):
    assert boxes.ensure("ada", desktop=False).desktop_url is None
    assert not sim.calls("desktop")
    sim.fail("desktop", "lose_reply")
    assert boxes.ensure("ada").desktop_url


@pytest.mark.parametrize(("route", "fault", "code"), LATER_FAILURES)
def test_a_box_that_the_failing_call_created_is_rolled_back(site, boxes, sim, route, fault, code):
    sim.fail(route, fault, None)
    assert "was deleted" in fails(code, boxes.ensure, "ada")
    assert not sim.boxes() and not boxes.records()
    assert dict(site.events())["DeletionBegun"]["reason"] == "rollback"


def test_a_new_box_that_never_gets_ready_is_rolled_back(boxes, sim):
    sim.fail("create", "never_ready")
    message = fails("box_timeout", boxes.ensure, "ada", timeout=2)
    assert "to be ready" in message and "was deleted" in message
    assert not sim.boxes()


@pytest.mark.parametrize(("route", "fault", "code"), LATER_FAILURES)
def test_a_recovered_box_is_never_rolled_back(site, boxes, sim, route, fault, code):
    box_id = site.leave_uncertain(boxes)
    sim.fail(route, fault, None)
    fails(code, boxes.ensure, "ada")
    sim.heal()
    assert boxes.ensure("ada").box_id == box_id
    assert not sim.calls("delete")


@pytest.mark.parametrize("how", ["adopted", "found by name", "given before"])
def test_a_box_that_was_there_before_the_call_is_never_rolled_back(boxes, sim, how):
    if how == "adopted":
        boxes.adopt("ada", sim.add_box("mine", api_key=KEY))
    elif how == "found by name":
        sim.add_box(boxes.name("ada"), api_key=KEY)
    else:
        boxes.ensure("ada")
    sim.fail("desktop", "billing_required")
    fails("payment_required", boxes.ensure, "ada")
    assert [it.box_id for it in boxes.records()] == list(sim.boxes()) != []
    assert not sim.calls("delete")


@pytest.mark.parametrize("use", ["ensure", "exec", "adopt"])
def test_a_new_box_that_somebody_else_was_given_is_not_rolled_back(site, boxes, sim, use):
    sim.fail("desktop", "provisioning", None)
    with site.open() as others, ThreadPoolExecutor() as pool:
        creator = pool.submit(fails, "provider_refused", boxes.ensure, "ada")
        sim.wait_for("desktop")
        [box_id] = sim.boxes()
        if use == "ensure":
            others.ensure("ada", desktop=False)
        else:
            getattr(others, use)("ada", "true" if use == "exec" else box_id)
        sim.set_state(box_id, "archived")  # So that the link is refused.
        creator.result()
    assert list(sim.boxes()) == [box_id]


def test_a_rollback_that_fails_is_reported_and_is_finished_by_the_next_call(boxes, sim):
    sim.fail("desktop", "billing_required")
    sim.fail("delete", "internal_error", None)
    assert "yet to be deleted" in fails("payment_required", boxes.ensure, "ada")
    [record] = boxes.records()
    assert (record.state, [record.box_id]) == ("deleting", list(sim.boxes()))
    boxes.engine.wait(box.MACHINES[2], "box/ada", lambda it: it.leases[0].failures == 3, timeout=30)
    sim.heal()
    assert [boxes.ensure("ada").box_id] == list(sim.boxes()) != [record.box_id]


def test_a_cancelled_box_fails_the_call_and_the_next_makes_another(site, boxes, sim):
    sim.fail("create", "cancelled")
    assert "No machine became available" in fails("box_gone", boxes.ensure, "ada")
    assert not boxes.records()
    assert [boxes.ensure("ada").box_id] == list(sim.boxes())
    assert len(set(site.keys())) == 2


def test_a_new_box_in_error_is_rolled_back(boxes, sim):
    sim.fail("create", "error")
    assert "failed to boot" in fails("box_failed", boxes.ensure, "ada")
    assert not sim.boxes()


def test_an_older_box_in_error_is_kept_and_not_replaced(boxes, sim):
    box_id = boxes.ensure("ada").box_id
    sim.set_state(box_id, "error")
    assert "box delete" in fails("box_failed", boxes.ensure, "ada")
    assert list(sim.boxes()) == [box_id]


@pytest.mark.parametrize("fault", [None, "lose_reply", "lose_request"])
def test_an_archived_box_is_resumed_once(boxes, sim, fault):
    box_id = boxes.ensure("ada", ttl_seconds=60).box_id
    sim.advance(61)
    assert sim.boxes()[box_id].state == "archived"
    if fault:
        sim.fail("resume", fault)
    assert boxes.ensure("ada").box_id == box_id
    assert sim.boxes()[box_id].state == "ready"
    assert len(sim.calls("resume")) == 1 + (fault == "lose_request")


def test_a_box_whose_disk_has_expired_says_so_and_is_kept(boxes, sim):
    box_id = boxes.ensure("ada").box_id
    sim.advance(15 * 86400)
    assert "snapshot_data_expired" in fails("provider_refused", boxes.ensure, "ada")
    assert list(sim.boxes()) == [box_id]


def test_a_box_that_is_confirmed_gone_is_replaced(site, boxes, sim):
    old = boxes.ensure("ada").box_id
    sim.set_state(old, None)
    new = boxes.ensure("ada")
    assert new.created and list(sim.boxes()) == [new.box_id] != [old]
    assert len(set(site.keys())) == 2


def test_a_recovered_box_that_is_gone_is_replaced_in_the_same_call(site, boxes, sim):
    sim.set_state(site.leave_uncertain(boxes), None)
    assert [boxes.ensure("ada").box_id] == list(sim.boxes())


@pytest.mark.parametrize("fault", ["internal_error", "unauthorized", "lose_request"])
def test_a_box_that_cannot_be_looked_at_is_not_replaced(boxes, sim, fault):
    box_id = boxes.ensure("ada").box_id
    sim.fail("get", fault, None)
    with pytest.raises(box.BoxError):
        boxes.ensure("ada")
    sim.heal()
    assert [boxes.ensure("ada").box_id] == list(sim.boxes()) == [box_id]


def test_a_404_for_the_rename_alone_is_no_proof_that_the_box_is_gone(site, boxes, sim):
    box_id = site.leave_uncertain(boxes)
    sim.fail("rename", "not_found")
    fails("provider_refused", boxes.ensure, "ada")
    assert boxes.ensure("ada").box_id == box_id


def test_absence_from_the_list_proves_nothing(site, boxes, sim):
    sim.fail("list", "omit", None)
    known, uncertain = boxes.ensure("ada").box_id, site.leave_uncertain(boxes, "bob")
    assert [boxes.ensure(owner).box_id for owner in ("ada", "bob")] == [known, uncertain]
    assert len(sim.boxes()) == 2


def test_another_accounts_404_proves_nothing(site, sim):
    with site.open() as boxes:
        box_id = boxes.ensure("ada").box_id
    with site.open(OTHER_KEY) as stranger:
        for call in (stranger.ensure, stranger.stop, stranger.delete):
            fails("other_account", call, "ada")
        fails("other_account", stranger.exec, "ada", "true")
        assert [it.box_id for it in stranger.records()] == list(sim.boxes()) == [box_id]


def test_a_rotated_key_that_sees_the_box_takes_it_over(site, sim):
    with site.open() as boxes:
        box_id = boxes.ensure("ada").box_id
    sim.rotate_key(KEY, OTHER_KEY)
    with site.open(OTHER_KEY) as boxes:
        assert boxes.ensure("ada").box_id == box_id
        sim.set_state(box_id, None)
        assert boxes.ensure("ada").created


def test_a_box_with_the_owners_name_is_found_on_any_page_and_none_is_created(tmp_path):
    with box.Simulator(page_size=2) as sim, Site(tmp_path, sim).open() as boxes:
        for number in range(5):
            sim.add_box(f"{boxes.name('ada')}-copy-{number}", api_key=KEY)
        box_id = sim.add_box(boxes.name("ada"), "archived", api_key=KEY)
        assert boxes.ensure("ada").box_id == box_id
        assert len(sim.calls("list")) == 3 and not sim.calls("create")


def test_stop_waits_until_the_box_has_stopped_and_can_be_repeated(tmp_path):
    with box.Simulator(delay=0.1) as sim, Site(tmp_path, sim).open() as boxes:
        box_id = boxes.ensure("ada").box_id
        sim.fail("stop", "lose_reply")
        assert boxes.stop("ada") == box_id
        assert sim.boxes()[box_id].state == "archived"
        assert boxes.stop("ada") == box_id
        assert len(sim.calls("stop")) == 1
        fails("no_box", boxes.stop, "bob")


def test_a_rate_limit_on_starts_does_not_hold_up_a_stop(boxes, sim):
    box_id = boxes.ensure("ada").box_id
    boxes.stop("ada")
    sim.fail("resume", "rate_limited", retry_after=3600)
    fails("rate_limited", boxes.ensure, "ada")
    sim.set_state(box_id, "ready")
    assert boxes.stop("ada") == box_id


async def test_a_cancelled_call_deletes_nothing_and_its_box_is_kept_for_the_next(site, sim):
    boat = box.Boat(KEY, sim.base_url)
    async with durafold.open_engine(site.data, box.MACHINES, handlers=box.handlers(boat)) as engine:
        boxes = box.Boxes(engine, boat)
        sim.fail("create", "hold_reply")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(boxes.ensure, "ada")
            await trio.to_thread.run_sync(sim.wait_for, "create")
            nursery.cancel_scope.cancel()
        sim.heal()
        await engine.wait(model.box, "ada", lambda it: it.phase == "resolved", timeout=30)
        assert [(await boxes.ensure("ada")).box_id] == list(sim.boxes())


def test_an_asyncio_program_has_the_same_calls(site, sim):
    async def main():
        boat = box.Boat(KEY, sim.base_url)
        opened = durafold.aio.open_engine(site.data, box.MACHINES, handlers=box.handlers(boat))
        async with opened as engine:
            boxes = box.Boxes(engine, boat)
            given = await asyncio.gather(*(boxes.ensure("ada") for _ in range(3)))
            assert {it.box_id for it in given} == set(sim.boxes())
            assert (await boxes.exec("ada", "echo hello")).stdout == "hello\n"
            assert await boxes.delete("ada") == given[0].box_id

    asyncio.run(main())
    assert len(sim.calls("create")) == 1 and not sim.boxes()
