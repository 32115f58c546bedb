"""A box that is handed out is private, is not being stopped, and has time left."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from durafold import box
from durafold.kits.box import handlers
from tests.kits.box.site import KEY, OTHER_KEY, Site, fails

HOURS = 3600
UNSTATED = '{"ttlSeconds": 28800, "noEnv": true}'


@pytest.fixture
def team(tmp_path):
    with box.Simulator(organization=True) as sim:
        yield Site(tmp_path / "data", sim)


def visibilities(site):
    return [it.visibility for it in site.sim.boxes().values()]


def test_a_box_is_private_in_an_organization_that_shares_unless_asked(team):
    with team.open() as boxes:
        boxes.ensure("ada")
    team.run("ensure", "bob", "--shared")
    assert visibilities(team) == ["private", "shared"] and not team.sim.calls("unshare")


def test_a_create_in_flight_keeps_its_bytes_and_its_box_is_made_private(team, monkeypatch):
    with monkeypatch.context() as earlier, team.open() as boxes:
        earlier.setattr(box.Boat, "body", lambda self, ttl_seconds: UNSTATED)
        box_id = team.leave_uncertain(boxes)
    assert visibilities(team) == ["shared"]
    with team.open() as boxes:
        team.sim.fail("unshare", "unauthorized", None)
        assert "key is kept" in fails("provider_unavailable", boxes.ensure, "ada")
        team.sim.heal()
        assert boxes.ensure("ada").box_id == box_id
    assert {it.body for it in team.sim.calls("create")} == {UNSTATED.encode()}
    assert visibilities(team) == ["private"] and len(set(team.keys())) == 1


def test_a_teammates_box_with_the_owners_name_is_not_taken_for_the_owners(team):
    with team.open(OTHER_KEY, shared=True) as theirs:
        shared = theirs.ensure("bob").box_id
        name = theirs.name("bob")
        theirs.forget("bob")
    private = team.sim.add_box(name, api_key=OTHER_KEY)
    with team.open() as boxes:
        assert boxes.ensure("bob").box_id not in (shared, private)
        assert boxes.unowned() == []
        assert "teammate" in fails("forbidden", boxes.adopt, "cy", private)
        boxes.adopt("cy", shared)
        assert boxes.exec("cy", "true").exit_code == 0


@pytest.mark.parametrize(("ttl", "used"), [(8 * HOURS, 8 * HOURS - 300), (1200, 700)])
@pytest.mark.parametrize("fault", [None, "lose_reply"])
def test_a_box_that_is_about_to_expire_gets_its_whole_ttl_again(boxes, sim, ttl, used, fault):
    box_id = boxes.ensure("ada", ttl_seconds=ttl).box_id
    sim.advance(used)
    if fault:
        sim.fail("rename", fault)
    assert boxes.ensure("ada").box_id == box_id
    sim.advance(ttl - 200)
    assert (sim.boxes()[box_id].state, sim.boxes()[box_id].ttl) == ("ready", ttl)
    sim.advance(200)
    assert sim.boxes()[box_id].state == "archived"


def test_a_command_is_not_started_in_a_box_that_is_about_to_expire(boxes, sim):
    box_id = boxes.ensure("ada").box_id
    sim.advance(8 * HOURS - 20)
    assert boxes.exec("ada", "true", timeout=600).exit_code == 0
    assert [it.route for it in sim.calls()[-2:]] == ["rename", "exec"]
    sim.advance(600)
    assert sim.boxes()[box_id].state == "ready"


def test_a_command_is_sent_although_its_box_can_not_get_more_time(boxes, sim):
    boxes.ensure("ada")
    sim.advance(8 * HOURS - 300)
    sim.fail("rename", "billing_required")
    assert boxes.exec("ada", "true").exit_code == 0


@pytest.mark.parametrize("ttl", [8 * HOURS, None])
def test_a_box_with_time_left_keeps_its_deadline(boxes, sim, ttl):
    boxes.ensure("ada", ttl_seconds=ttl)
    sim.advance(6 * HOURS)
    boxes.ensure("ada")
    assert len(sim.calls("rename")) == 1


def test_a_box_that_can_not_get_more_time_is_kept_and_not_handed_out(boxes, sim):
    box_id = boxes.ensure("ada").box_id
    sim.advance(8 * HOURS - 300)
    sim.fail("rename", "billing_required")
    assert "extend" in fails("payment_required", boxes.ensure, "ada")
    assert list(sim.boxes()) == [box_id]


def test_a_box_that_expires_while_it_is_given_more_time_is_resumed(boxes, sim):
    box_id = boxes.ensure("ada").box_id
    sim.advance(8 * HOURS - 300)
    sim.fail("rename", "hold_reply")
    with ThreadPoolExecutor() as pool:
        call = pool.submit(boxes.ensure, "ada")
        sim.wait_for("rename", 2)
        sim.set_state(box_id, "archiving")
        sim.heal()
        assert call.result().box_id == box_id
    assert sim.boxes()[box_id].state == "ready" and len(sim.calls("resume")) == 1


def test_a_failing_stop_gives_its_reason_and_ensure_calls_it_off(boxes, sim):
    box_id = boxes.ensure("ada").box_id
    sim.fail("stop", "failing")
    with ThreadPoolExecutor() as pool:
        stop = pool.submit(fails, "superseded", boxes.stop, "ada")
        sim.wait_for("stop")
        assert "could not be saved" in fails("box_timeout", boxes.stop, "ada", timeout=0.01)
        assert boxes.ensure("ada").box_id == box_id
        stop.result()
    sim.heal()  # A stop that was still being retried would get through.
    assert sim.boxes()[box_id].state == "ready"


def test_a_stop_that_fails_for_a_time_is_waited_for(boxes, sim):
    box_id = boxes.ensure("ada").box_id
    sim.fail("stop", "failing")
    with ThreadPoolExecutor() as pool:
        stop = pool.submit(boxes.stop, "ada")
        sim.wait_for("stop")
        sim.wait_for("get", len(sim.calls("get")) + 2)
        assert not stop.done()
        sim.heal()
        assert stop.result() == box_id
    assert sim.boxes()[box_id].state == "archived"


def test_a_stop_that_would_erase_the_disk_is_refused(boxes, sim):
    sim.fail("create", "no_snapshots")
    box_id = boxes.ensure("ada").box_id
    fails("stop_would_erase", boxes.stop, "ada")
    assert sim.boxes()[box_id].state == "ready" and boxes.delete("ada") == box_id


def test_a_refused_resume_keeps_its_reason(boxes, sim, monkeypatch):
    monkeypatch.setattr(handlers, "RACE_SECONDS", 0.05)
    boxes.ensure("ada")
    boxes.stop("ada")
    sim.fail("resume", "snapshot_data_expired", None, message="It is on another planet.")
    assert "another planet" in fails("provider_refused", boxes.ensure, "ada")
    assert "another planet" in fails("provider_refused", boxes.exec, "ada", "true")
    assert "another planet" in boxes.records()[0].problem


def test_a_resume_that_is_refused_since_another_came_first_succeeds(site, sim):
    class Slow(box.Boat):
        async def resume(self, box_id):
            sim.set_state(box_id, "provisioning")
            await super().resume(box_id)

    with site.serve(Slow(KEY, sim.base_url)) as boxes:
        box_id = boxes.ensure("ada").box_id
        boxes.stop("ada")
        assert boxes.ensure("ada").box_id == box_id
    assert [it.status for it in sim.calls("resume")] == [409]
