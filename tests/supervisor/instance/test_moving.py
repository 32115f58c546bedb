"""Moves between two real supervisors, each with a data folder and a cgroup of its own."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from durafold import Refused
from durafold.log.reading import read_log
from durafold.supervisor.process.model import process
from durafold.supervisor.process.specs import Spec
from tests.end_to_end.project import freeze, kill
from tests.supervisor.instance.shuttle import shuttle
from tests.supervisor.instance.site import contents, in_order, put, until
from tests.support.cgroups import group_of

pytestmark = pytest.mark.thorough


def pair(east, west, **at_west):
    here = east.add()
    return here, west.add(here.name, **at_west)


def move(here, there):
    return here.ask("move", to=str(there.site.data))


def runs_strictly(host, who="instance"):
    def look():
        return read_log(host.site.data, [process]).state(process, f"{who}@{host.name}").run

    spec = until(look).spec
    return Spec(**json.loads((host.site.data / "specs" / f"{spec}.json").read_text())).strict


def time_of(host, kind):
    return [it.at for it in host.entries() if it.type == kind and it.key.startswith("instance@")]


def assert_stays(here, there, code):
    """The move is refused, and the instance is not even stopped."""
    pid = here.ask("wake")["pid"]
    assert here.refusal("move", to=str(there.site.data)).code == code
    assert (here.row(state="awake")["pid"], there.row()["state"]) == (pid, "asleep")
    assert not contents(there.site.store, there.staging)


def test_a_move_stages_a_copy_carries_the_transaction_and_stops_the_source_first(east, west):
    here, there = pair(east, west)
    here.change(env={"LAST_WORDS": "goodbye"})
    here.write("hello")
    assert not runs_strictly(here)
    moved = json.loads(
        east.run("instance", "move", here.name, "--to", west.folder, "--json").stdout
    )
    assert (moved["state"], moved["target"]) == ("moved", str(west.data))
    assert there.row()["state"] == "awake" and there.get() == ["hello", "goodbye"]
    assert time_of(here, "GenerationEnded") < time_of(there, "SpawnBegun")
    (arrived,) = (it for it in west.events(there.name) if it["type"] == "InstanceArrived")
    assert arrived["data"]["txid"] == moved["txid"]
    assert in_order(there.story(), "InstanceArrived", "PromotionBegun", "StagingDropped")
    receipts = contents(here.store, f"_receipts/{here.name}/{arrived['data']['move']}")
    copied = {it["name"] for receipt in receipts.values() for it in json.loads(receipt)}
    assert copied == contents(here.store, here.name).keys()
    assert not contents(there.store, "_receipts") and not contents(there.store, "moves")
    assert (here.request()[0], here.refusal("wake").code) == (421, "moved")
    assert move(here, there)["state"] == "moved", "asking again is harmless"

    assert runs_strictly(there), "though its config says best-effort"
    assert group_of(there.row()["pid"]).parent == group_of(west.owner)
    there.ask("park")
    there.get()
    assert not runs_strictly(there)


def test_a_live_instance_goes_there_and_back_under_writes_and_kills_and_loses_no_row(
    east, west, s3
):
    here, there = pair(east, west, replica=s3.url())
    rows, made = shuttle(here, there, [("PromotionBegun", "owner"), ("CopyBegun", "owner")])
    assert rows >= 9 and made == 2
    assert all(contents(it.store, f"_receipts/{it.name}") for it in (here, there))


def test_a_move_is_refused_by_a_target_that_keeps_staging_has_no_replica_or_is_in_use(east, west):
    here, there = pair(east, west, staging="keep")
    assert_stays(here, there, "staging_kept")
    there.change(staging="promote", replica=None)
    assert_stays(here, there, "no_replica")
    assert there.refusal("move", to=str(east.data)).code == "no_replica"
    assert here.refusal("move", to=str(east.data)).code == "same_supervisor"
    assert east.add().refusal("move", to=str(west.data)).code == "unknown_instance"
    there.change(replica=str(west.store))
    there.get()
    assert here.refusal("move", to=str(west.data)).code == "target_in_use"


def test_a_move_discards_rows_that_the_target_acknowledged_only_when_told_to(east, west):
    here, there = pair(east, west)
    there.parked_with("its own")
    before = contents(there.store, there.name)
    assert "--replace" in str(here.refusal("move", to=str(west.data)))
    assert contents(there.store, there.name) == before
    until(lambda: "MoveWithdrawn" in here.story(), "the target to hear of it")
    east.run("instance", "move", here.name, "--to", west.data / "control.sock", "--replace")
    assert (here.steps(), there.get()) == ([], []), "and its app never ran at the source"


def test_of_two_supervisors_that_share_a_store_only_one_at_a_time_runs_the_host(east, west):
    here, there = pair(east, west, replica=str(east.store))
    here.write("one")
    assert there.request()[0] == 503 and there.steps() == []
    row = there.row(state="asleep")
    assert row["error_code"] == "claimed" and str(east.data) in row["error"]
    here.ask("park")
    there.write("two")
    assert here.refusal("wake").code == "claimed"
    move(there, here)
    assert here.get() == ["one", "two"]


def test_a_move_starts_only_if_the_strict_preflight_passes_at_both_ends(east, site):
    here, there = pair(east, site)
    assert_stays(here, there, "strict_required")
    here.ask("park")
    assert there.refusal("move", to=str(east.data)).code == "strict_required"
    assert "MoveBegun" not in there.story()


def test_the_source_spawns_only_strictly_while_its_offer_is_open_and_can_cancel(east, west):
    here, there = pair(east, west)
    here.write("one")
    with ThreadPoolExecutor() as pool:
        with there.held_at("stop"):  # It answers once it has finished parking.
            there.get()
            parking = pool.submit(there.ask, "park")
            there.steps(2)
            moving = pool.submit(move, here, there)
            pid = here.row(state="moving")["pid"]
            until(lambda: runs_strictly(here, "litestream"), "Litestream to be made strict")
            kill(pid)
            until(lambda: "AppEnded" in here.story(), "the end of the app")
            assert here.get() == ["one"] and runs_strictly(here)
            here.ask("cancel")
        with pytest.raises(Refused, match="stays here: the move was cancelled"):
            moving.result()
        parking.result()
    until(lambda: "MoveWithdrawn" in here.story(), "the target to hear of it")
    assert there.row(state="asleep") and here.get() == ["one"]


def test_a_copy_that_fails_is_cleared_away_and_the_source_serves_again(east, west, tmp_path):
    here, there = pair(east, west)
    here.change(replica=str(tmp_path))
    (tmp_path / "_receipts").touch()
    here.write("one")
    assert here.refusal("move", to=str(west.data)).code == "replica_error"
    assert here.row(state="awake") and here.get() == ["one"]
    assert there.row(state="asleep") and not contents(there.store, there.staging)


def test_while_a_handover_is_unanswered_nobody_serves_and_only_the_target_can_call_it_off(
    east, west
):
    here, there = pair(east, west)
    here.write("one")
    with ThreadPoolExecutor() as pool:
        with here.held_at("stop"):
            moving = pool.submit(move, here, there)
            here.steps(2)
            waiting = pool.submit(there.request)
            until(lambda: "WakeRequested" in there.story(), "a request to be held at the target")
            there.ask("cancel")
            assert waiting.result()[0] == 503
            freeze(west.owner)
        try:
            assert here.row(step="handing_over")["pid"] is None
            assert here.refusal("cancel").code == "handing_over"
        finally:
            os.kill(west.owner, signal.SIGCONT)
        with pytest.raises(Refused, match="called the move off"):
            moving.result()
    assert here.get() == ["one"] and there.steps() == []
    until(lambda: "MoveWithdrawn" in here.story(), "the source to clear its copy away")
    assert not contents(there.store, there.staging)
    (begun,) = (it for it in east.events(here.name) if it["type"] == "MoveBegun")
    label = {"move.json": json.dumps({"move": begun["data"]["move"]}).encode()}
    put(there.store, there.staging, {**contents(here.store, here.name), **label})
    assert there.get() == [], "had it stayed there, it would not have been promoted"


def test_force_takes_back_an_instance_with_the_data_that_it_left_with(east, west):
    here, there = pair(east, west)
    here.write("one")
    move(here, there)
    there.parked_with("two")
    assert here.ask("wake", force=True)["state"] == "awake" and here.get() == ["one"]
