"""A generation's cgroup in the owner: made before its spawn, and closed by its lease's releaser.

The child joins its group before exec, and so do its hooks and command probes. A stop signals the
tree, which takes in the whole group, and waits `stop.timeout`. Releasing the lease then kills the
group with `cgroup.kill`, gives it 5 s to empty, and removes it. That also follows a failed start. A
limit that the kernel rejects for a `best-effort` spawn is noted in `run/diagnostics.txt`.
"""

import contextlib
from collections.abc import Callable

import trio

from durafold import Attempt, AttemptFailed, Engine, Handler, Refused, Retry, Send
from durafold import cleanup as leases
from durafold.kits.cleanup.model import (
    RETRY,
    Hold,
    Identify,
    RequireClear,
    Resource,
    Scope,
    cleanup,
)
from durafold.os.pacing import pauses
from durafold.os.processes import identity
from durafold.os.processes.identity import Stat
from durafold.supervisor.containment import cgroups, model
from durafold.supervisor.containment import status as report
from durafold.supervisor.containment import subtree as cgroups_subtree
from durafold.supervisor.containment.config import Containment
from durafold.supervisor.containment.model import Needs, Obstacle, Subtree, Verdict
from durafold.supervisor.containment.subtree import Site
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.guardian import daemons
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.state import APP_PREFIX
from durafold.supervisor.process import specs
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import family
from durafold.supervisor.process.specs import Spec

DEADLINE = 5.0
"""For the processes to die of SIGKILL, in each attempt."""

_FIRST_POLL = 0.002
_SLOWEST_POLL = 0.1


class Groups:
    """`slot` is a process's key, and `generation` the id of one of its generations.

    Each method may be repeated, or cancelled, at any point. The calls to the kernel are short, and
    are made without a thread, so that none can land after its attempt was cancelled.
    """

    def __init__(
        self, survey: Callable[[], Site], realm: str, default_limits: dict[str, str]
    ) -> None:
        self._survey = survey
        self._realm = realm
        self._default_limits = default_limits

    def begin(self, engine: Engine) -> None:
        """Called before the guardian is reached, which every user of a group waits for."""
        self._engine = engine

    async def prepare(self, slot: str, generation: str, spec: Spec) -> str | None:
        """The group for the child to join before exec, or None to go without. May refuse."""
        lease = self._scope(slot).lease(generation)
        if lease and not lease.releasing and (path := self.path(slot, generation)):
            return path
        await self.close(slot, generation)  # An earlier attempt was cut short.
        site, needs = self._survey(), model.needs_of(spec, self._default_limits)
        verdict = site.preflight(slot, needs, self._scope(slot), generation)
        if verdict.outcome == "cgroup":
            verdict = await self._make(site, slot, generation, needs)
            if verdict.outcome != "cgroup":
                await self.close(slot, generation)
                self.require_closed(slot)
            if verdict.obstacle and not verdict.code:
                daemons.complain("owner", f"{slot}: {verdict.obstacle.detail}")
        if verdict.code:
            raise Refused(verdict.code, model.explain(verdict))
        return site.path(slot) if verdict.outcome == "cgroup" else None

    async def _make(self, site: Site, slot: str, generation: str, needs: Needs) -> Verdict:
        scope, path = model.scope_of(slot), site.path(slot)
        assert path is not None and isinstance(site.subtree, Subtree)
        hold = Hold(generation, (Resource(model.KIND, path),))
        await self._engine.send_all(
            [Send(cleanup, scope, RequireClear(vacant=True)), Send(cleanup, scope, hold)]
        )
        try:
            group = cgroups.create(path)
        except OSError as error:
            obstacle = Obstacle("cannot_prepare", f"its cgroup can't be made: {error.strerror}")
            return model.without_group(needs, obstacle)
        verdict = model.with_group(needs, _limit(site.subtree, path, needs.limits))
        if verdict.outcome == "cgroup":
            identify = Identify(generation, cgroups.resource_of(group, self._realm))
            await self._engine.send(cleanup, scope, identify)
        return verdict

    def path(self, slot: str, generation: str) -> str | None:
        group = self._group(slot, generation)
        return group.path if group and group.exists() else None

    def members(self, slot: str, generation: str) -> list[Stat]:
        group = self._group(slot, generation)
        return group.members() if group else []

    def kill(self, slot: str, generation: str) -> None:
        if group := self._group(slot, generation):
            group.kill()

    async def close(self, slot: str, generation: str) -> None:
        """Returns when the group is gone, or after one failure. The lease then blocks the slot."""
        if self._scope(slot).lease(generation):
            with contextlib.suppress(leases.CleanupIncomplete):
                await leases.release(self._engine, model.scope_of(slot), generation, timeout=None)

    async def wait_until_closed(self, slot: str) -> None:
        await self._engine.wait(cleanup, model.scope_of(slot), lambda scope: not scope.leftovers)

    def require_closed(self, slot: str) -> None:
        if why := model.why_stuck(self._scope(slot)):
            raise Refused("cleanup_pending", f"{slot}: {why} [cleanup_pending]")

    def _scope(self, slot: str) -> Scope:
        return self._engine.state(cleanup, model.scope_of(slot))

    def _group(self, slot: str, generation: str) -> cgroups.Group | None:
        return cgroups.leased_group(self._scope(slot), generation, self._realm)


def _limit(subtree: Subtree, path: str, limits: dict[str, str]) -> dict[str, str]:
    """The limits that could not be set, and why."""
    with contextlib.suppress(OSError):  # With or without a limit, this is what counts OOM kills.
        cgroups_subtree.hand_down(subtree, ["memory.events"])
    try:
        cgroups_subtree.hand_down(subtree, limits)
    except OSError as error:
        why = f"the controller can't be enabled: {error.strerror}"
        unset = dict.fromkeys(cgroups.set_limits(path, limits), why)
    else:
        unset = cgroups.set_limits(path, limits)
    return unset | model.unavailable(subtree, limits)


def closer(realm: str, deadline: float = DEADLINE, retry: Retry = RETRY) -> Handler:
    async def close_group(resource: Resource, attempt: Attempt) -> None:
        try:
            if group := cgroups.group_of(resource, realm):
                await _empty_and_remove(group, deadline)
            elif not resource.identity and resource.name.endswith(cgroups.suffix(realm)):
                cgroups.remove_if_empty(resource.name)
        except OSError as error:
            raise AttemptFailed(f"it can't be removed: {error.strerror}") from error

    # No limit on concurrency: a group that won't die must not hold up another.
    return leases.releaser(
        model.KIND, close_group, retry=retry, timeout=None, concurrency=None, trio=True
    )


async def _empty_and_remove(group: cgroups.Group, deadline: float) -> None:
    pace, give_up_at = pauses(_FIRST_POLL, _SLOWEST_POLL), None
    while not group.remove():
        if give_up_at is None:
            give_up_at = trio.current_time() + deadline
        elif trio.current_time() >= give_up_at:
            left = group.members()
            what = f"pid {min(left).pid} is still alive" if left else "it is still busy"
            raise AttemptFailed(f"{what} {deadline:g} s after SIGKILL")
        group.kill()
        await trio.sleep(next(pace))


def wire(settings: Containment) -> tuple[Groups, list[Handler]]:
    realm = identity.realm()
    groups = Groups(lambda: report.survey(settings, "."), realm, settings.default_limits)
    return groups, [closer(realm), *leases.HANDLERS]


async def finish(engine: Engine) -> None:
    """Gives each group that has yet to close one more attempt, before the owner goes."""

    async def try_again(scope: str) -> None:
        with contextlib.suppress(leases.CleanupIncomplete):
            await leases.finish(engine, scope)

    async with trio.open_nursery() as nursery:
        for key, scope in engine.states(cleanup).items():
            if key.startswith(model.SCOPE_PREFIX) and scope.leftovers:
                nursery.start_soon(try_again, key)


def preflight(engine: Engine, settings: Containment, name: str | None) -> Status:
    """Whether the next spawn of each process, or of one, would be strict, and why not."""
    states = engine.states(process)
    declared = {key: it.spec and specs.load(it.spec) for key, it in states.items()}
    found = {key: spec for key, spec in declared.items() if spec}
    host = report.host_of(name, {family.plain(it) for it in family.replicas(states)})
    hosted = engine.states(instance).get(host or "")
    if hosted and hosted.setup and (configured := specs.load(hosted.setup.spec)):
        name = f"{APP_PREFIX}{host}"
        found[name] = report.next_spec(configured, hosted)
    return report.describe(settings, ".", found, engine.states(cleanup), states, name)
