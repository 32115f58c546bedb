"""A slot's group on the real cgroup2 mount, with the real engine and real processes."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest
import trio

from durafold import Refused, Retry, open_engine
from durafold.kits.cleanup.handlers import HANDLERS
from durafold.kits.cleanup.model import Hold, Release, Resource, Scope, cleanup
from durafold.supervisor.containment import cgroups, model
from durafold.supervisor.containment import groups as wiring
from durafold.supervisor.containment import subtree as cgroups_subtree
from durafold.supervisor.containment.groups import Groups, closer
from durafold.supervisor.containment.subtree import Site
from durafold.supervisor.process.specs import Spec
from tests.support.cgroups import groups_in, join, scratch_group, unkillable

REALM = "boot/1:2"
EASY = Spec(["x"], "/")
STRICT = Spec(["x"], "/", strict=True)


class Host:
    """A subtree, and a process within it that stands for the supervisor."""

    def __init__(self, root, log):
        self.root, self.log, self.started = root, log, []
        self.configured = str(root)
        self.supervisor = self.sleeper(root).pid

    def sleeper(self, group):
        self.started.append(subprocess.Popen(["sleep", "600"]))
        join(group, self.started[-1].pid)
        return self.started[-1]

    def site(self, realm=REALM):
        return Site(cgroups_subtree.find(self.configured, [self.supervisor]), realm)

    def path(self, slot):
        return Path(cgroups.path_of(str(self.root), slot, REALM))

    def scope(self, slot):
        return self.engine.state(cleanup, model.scope_of(slot))

    def query(self, slot, spec, generation=None):
        return self.site().preflight(slot, model.needs_of(spec, {}), self.scope(slot), generation)

    @contextlib.asynccontextmanager
    async def owner(self, realm=REALM, deadline=30):
        handler = closer(realm, deadline, Retry(attempts=2, delay=0.01))
        async with open_engine(self.log, [cleanup], handlers=[handler, *HANDLERS]) as self.engine:
            self.groups = Groups(lambda: self.site(realm), realm, {})
            self.groups.begin(self.engine)
            yield self.groups

    async def refusal(self, slot, spec):
        """Its code and reason, on which the query and the spawn must agree."""
        foreseen = self.query(slot, spec)
        with pytest.raises(Refused) as caught:
            await self.groups.prepare(slot, "refused", spec)
        assert (caught.value.code, str(caught.value)) == (foreseen.code, model.explain(foreseen))
        assert self.scope(slot).lease("refused") is None
        return foreseen.code, foreseen.obstacle.reason


@pytest.fixture
def host(tmp_path):
    with scratch_group() as root:
        host = Host(root, tmp_path / "data")
        yield host
    for process in host.started:
        process.kill()
        process.wait()


async def test_closing_kills_all_within_and_removes_groups_that_they_made(host):
    async with host.owner() as groups:
        path = Path(await groups.prepare("web", "g1", EASY))
        (path / "a" / "b").mkdir(parents=True)
        inside = [host.sleeper(path), host.sleeper(path / "a" / "b")]
        assert {it.pid for it in groups.members("web", "g1")} == {it.pid for it in inside}
        await groups.close("web", "g1")
        assert [it.wait() for it in inside] == [-9, -9]
        assert (groups_in(host.root), host.scope("web")) == ([], Scope())
        assert host.started[0].poll() is None


async def test_releases_replicas_and_odd_names_each_get_a_group_of_their_own(host):
    slots = ["web@r1#0", "web@r1#1", "web@r2#0", "cgroup.procs", "supervisor", "../x", "a\nb"]
    slots += ["é" * 300 + "1", "é" * 300 + "2"]
    async with host.owner() as groups:
        paths = [Path(await groups.prepare(slot, "g1", STRICT)) for slot in slots]
        assert groups_in(host.root) == sorted(paths)
        old, new = host.sleeper(paths[0]), host.sleeper(paths[2])
        await groups.close(slots[0], "g1")
        assert (old.wait(), new.poll()) == (-9, None)


async def test_a_repeated_prepare_finds_the_same_group_after_a_restart(host):
    async with host.owner() as groups:
        path = await groups.prepare("web", "g1", STRICT)
        child = host.sleeper(path)
    async with host.owner() as groups:
        assert await groups.prepare("web", "g1", STRICT) == path
        assert child.poll() is None
        assert host.query("web", STRICT, "g1") == model.Verdict("cgroup")


@pytest.mark.parametrize("made", [False, True], ids=["before mkdir", "after mkdir"])
@pytest.mark.parametrize("stopped", [False, True], ids=["then started", "then stopped"])
async def test_a_crash_while_a_group_is_prepared_leaks_nothing(host, made, stopped):
    async with host.owner():
        hold = Hold("g1", (Resource(model.KIND, str(host.path("web"))),))
        await host.engine.send(cleanup, model.scope_of("web"), hold)
        if made:
            host.path("web").mkdir()
    async with host.owner() as groups:
        if not stopped:
            child = host.sleeper(await groups.prepare("web", "g1", STRICT))
            assert [it.pid for it in groups.members("web", "g1")] == [child.pid]
        await groups.close("web", "g1")
        assert (groups_in(host.root), host.scope("web")) == ([], Scope())


async def test_a_close_that_a_crash_cut_short_is_finished_by_the_next_owner(host):
    async with host.owner() as groups:
        child = host.sleeper(await groups.prepare("web", "g1", EASY))
    async with open_engine(host.log, [cleanup]) as engine:
        await engine.send(cleanup, model.scope_of("web"), Release("g1"))
    async with host.owner() as groups:
        await groups.wait_until_closed("web")
        assert (child.wait(), groups_in(host.root)) == (-9, [])


async def test_without_delegation_strict_is_refused_and_best_effort_records_nothing(host):
    host.configured = None
    async with host.owner() as groups:
        assert await host.refusal("web", STRICT) == ("strict_required", "no_delegation")
        assert await groups.prepare("web", "g1", EASY) is None
        await groups.close("web", "g1")
        assert (host.engine.states(cleanup), groups_in(host.root)) == ({}, [])


async def test_a_supervisor_outside_its_subtree_makes_no_group_in_it(host):
    host.supervisor = os.getpid()
    async with host.owner() as groups:
        assert await host.refusal("web", STRICT) == ("strict_required", "outside_subtree")
        assert await groups.prepare("web", "g1", EASY) is None
        assert (host.engine.states(cleanup), groups_in(host.root)) == ({}, [])


async def test_a_populated_group_is_refused_and_those_in_it_are_left_alone(host):
    host.path("web").mkdir()
    stranger = host.sleeper(host.path("web"))
    async with host.owner() as groups:
        assert await host.refusal("web", STRICT) == ("strict_required", "group_populated")
        assert await host.refusal("web", EASY) == ("group_in_use", "group_populated")
        await groups.close("web", "refused")
        assert stranger.poll() is None
        stranger.kill()
        stranger.wait()
        (host.path("web") / "nested").mkdir()
        assert groups_in(await groups.prepare("web", "g1", STRICT)) == []


async def test_best_effort_fails_while_the_slots_strict_child_lives(host):
    async with host.owner() as groups:
        child = host.sleeper(await groups.prepare("web", "g1", STRICT))
        assert await host.refusal("web", EASY) == ("group_in_use", "group_populated")
        host.configured = None
        assert await host.refusal("web", EASY) == ("group_in_use", "group_populated")
        assert await host.refusal("web#0", EASY) == ("group_in_use", "group_populated")
        assert child.poll() is None
        await groups.close("web", "g1")
        assert await groups.prepare("web", "g2", EASY) is None


async def test_a_group_that_cannot_be_made_refuses_strict_and_lets_best_effort_fall_back(host):
    (host.root / "cgroup.max.descendants").write_text("0")
    async with host.owner() as groups:
        assert await host.refusal("web", STRICT) == ("strict_required", "cannot_prepare")
        assert await groups.prepare("web", "g1", EASY) is None
        assert host.scope("web") == Scope()


async def test_a_limit_without_a_controller_refuses_strict_but_best_effort_keeps_its_group(host):
    limits = {"absent.max": "1"}
    async with host.owner() as groups:
        strict = Spec(["x"], "/", strict=True, limits=limits)
        assert await host.refusal("web", strict) == ("strict_required", "cannot_prepare")
        assert groups_in(host.root) == []
        assert await groups.prepare("web", "g1", Spec(["x"], "/", limits=limits))


async def test_default_limits_are_set_and_one_that_the_kernel_rejects_closes_the_group(host):
    # A core file stands in for a controller's, which the test's group may not have.
    subtree = host.site().subtree._replace(controllers=("cgroup",))
    async with host.owner():
        groups = Groups(lambda: Site(subtree, REALM), REALM, {"cgroup.max.depth": "3"})
        groups.begin(host.engine)
        bad = Spec(["x"], "/", strict=True, limits={"cgroup.max.depth": "junk"})
        with pytest.raises(Refused, match=r"depth can't be set.*strict_required"):
            await groups.prepare("web", "g1", bad)
        assert (host.path("web").exists(), host.scope("web")) == (False, Scope())
        path = await groups.prepare("web", "g2", STRICT)
        assert cgroups.read(path, "cgroup.max.depth") == "3\n"


async def test_pending_cleanup_blocks_its_slot_alone_until_a_retry_closes_the_group(host):
    async def assert_blocked():
        inode = host.path("web").stat().st_ino
        for spec in (STRICT, EASY):
            assert await host.refusal("web", spec) == ("cleanup_pending", "cleanup_pending")
        with pytest.raises(Refused, match=f"pid {child.pid} is still alive"):
            host.groups.require_closed("web")
        assert host.path("web").stat().st_ino == inode

    def parked(_):
        return all(it.parked for it in host.engine.pending_effects())

    child = host.sleeper(host.root)
    with unkillable(child.pid):
        async with host.owner(deadline=0.05) as groups:
            join(await groups.prepare("web", "g1", STRICT), child.pid)
            await groups.close("web", "g1")
            await assert_blocked()
            await host.engine.wait(cleanup, model.scope_of("web"), parked)
        async with host.owner() as groups:
            await assert_blocked()
            assert await groups.prepare("web@r2", "g1", STRICT)
            host.configured = None
            await assert_blocked()
    host.configured = str(host.root)
    async with host.owner() as groups:
        with trio.move_on_after(0.05) as waiting:
            await groups.wait_until_closed("web")
        assert waiting.cancelled_caught
        await host.engine.retry()
        await groups.wait_until_closed("web")
        assert not host.path("web").exists()
        assert await groups.prepare("web", "g2", STRICT)


async def test_an_owner_that_goes_down_tries_a_failed_close_once_more(host):
    async with host.owner(deadline=0.05) as groups:
        child = host.sleeper(await groups.prepare("web", "g1", STRICT))
        with unkillable(child.pid):
            await groups.close("web", "g1")
            await wiring.finish(host.engine)
            assert host.scope("web").leftovers
        child.wait()
    async with host.owner():
        await wiring.finish(host.engine)
        assert (groups_in(host.root), host.scope("web")) == ([], Scope())


async def test_cleanup_deletes_only_its_own_generations_group(host):
    async with host.owner() as groups:
        path = await groups.prepare("web", "g1", STRICT)
        os.rmdir(path)
        os.mkdir(path)
        successor = host.sleeper(path)
        assert groups.members("web", "g1") == []
        groups.kill("web", "g1")
        await groups.close("web", "g1")
        assert (successor.poll(), os.path.isdir(path), host.scope("web")) == (None, True, Scope())


async def test_a_copy_of_the_data_folder_leaves_the_originals_groups_alone(host):
    async with host.owner() as groups:
        child = host.sleeper(await groups.prepare("web", "g1", STRICT))
        host.path("half").mkdir()
        hold = Hold("g1", (Resource(model.KIND, str(host.path("half"))),))
        await host.engine.send(cleanup, model.scope_of("half"), hold)
    async with host.owner(realm="boot/1:3") as groups:
        await groups.close("half", "g1")
        assert await groups.prepare("web", "g1", STRICT) != str(host.path("web"))
        await groups.close("web", "g1")
        assert child.poll() is None
        assert groups_in(host.root) == [host.path("half"), host.path("web")]
