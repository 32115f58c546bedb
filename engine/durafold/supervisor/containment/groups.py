"""What the process machine's handlers do with a generation's group.

Each method may be repeated, or cancelled, at any point. The calls to the kernel are short, and
are made without a thread, so that none can land after its attempt was cancelled.
"""

import contextlib
from collections.abc import Callable

import trio

from durafold import Engine, Refused, Send
from durafold.cleanup import CleanupIncomplete, release
from durafold.kits.cleanup.model import Hold, Identify, RequireClear, Resource, Scope, cleanup
from durafold.os.processes.identity import Stat
from durafold.supervisor.containment import cgroups, model
from durafold.supervisor.containment import subtree as cgroups_subtree
from durafold.supervisor.containment.model import Verdict, Wish
from durafold.supervisor.containment.preflight import Site
from durafold.supervisor.containment.subtree import Obstacle, Subtree
from durafold.supervisor.guardian import daemons
from durafold.supervisor.process.specs import Spec


class Groups:
    """`slot` is a process's key, and `generation` the id of one of its generations."""

    def __init__(
        self, survey: Callable[[], Site], realm: str, default_limits: dict[str, str]
    ) -> None:
        self._survey = survey
        self._realm = realm
        self._default_limits = default_limits
        self._begun = trio.Event()

    def begin(self, engine: Engine) -> None:
        self._engine = engine
        self._begun.set()

    async def prepare(self, slot: str, generation: str, spec: Spec) -> str | None:
        """The group for the child to join before exec, or None to go without. May refuse."""
        await self._begun.wait()
        lease = self._scope(slot).lease(generation)
        if lease and not lease.releasing and (path := self.path(slot, generation)):
            return path
        await self.close(slot, generation)  # An earlier attempt was cut short.
        site, wish = self._survey(), model.wish_of(spec, self._default_limits)
        verdict = site.preflight(slot, wish, self._scope(slot), generation)
        if verdict.outcome == "cgroup":
            verdict = await self._make(site, slot, generation, wish)
            if verdict.outcome != "cgroup":
                await self.close(slot, generation)
                self.require_closed(slot)
            if verdict.obstacle and not verdict.code:
                daemons.complain("owner", f"{slot}: {verdict.obstacle.detail}")
        if verdict.code:
            raise Refused(verdict.code, model.explain(verdict))
        return site.path(slot) if verdict.outcome == "cgroup" else None

    async def _make(self, site: Site, slot: str, generation: str, wish: Wish) -> Verdict:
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
            return model.without_group(wish, obstacle)
        verdict = model.with_group(wish, _limit(site.subtree, path, wish.limits))
        if verdict.outcome == "cgroup":
            identify = Identify(generation, model.resource_of(group, self._realm))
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
        await self._begun.wait()
        if self._scope(slot).lease(generation):
            with contextlib.suppress(CleanupIncomplete):
                await release(self._engine, model.scope_of(slot), generation, timeout=None)

    async def wait_until_closed(self, slot: str) -> None:
        await self._begun.wait()
        await self._engine.wait(cleanup, model.scope_of(slot), lambda scope: not scope.leftovers)

    def require_closed(self, slot: str) -> None:
        """Refuses once a close has failed. A first attempt is part of an ordinary stop."""
        scope = self._scope(slot)
        if any(lease.failures for lease in scope.leases):
            raise Refused(
                "cleanup_pending", f"{slot}: {model.why_blocked(scope)} [cleanup_pending]"
            )

    def _scope(self, slot: str) -> Scope:
        return self._engine.state(cleanup, model.scope_of(slot))

    def _group(self, slot: str, generation: str) -> cgroups.Group | None:
        return model.leased_group(self._scope(slot), generation, self._realm)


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
