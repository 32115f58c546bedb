"""Which process a one-off is run as, and what the next child of that process would be given."""

import contextlib
import os
import resource
from collections.abc import Callable
from typing import Any, NamedTuple

from durafold import LogMissing, Refused, replace
from durafold.reading import read
from durafold.supervisor.config.plan import Config
from durafold.supervisor.process import roster, specs
from durafold.supervisor.process.launch import Launcher, Unlaunchable
from durafold.supervisor.process.places import place_of
from durafold.supervisor.process.rules import family, scaling
from durafold.supervisor.process.rules.family import States
from durafold.supervisor.process.specs import Spec
from durafold.supervisor.process.state import Policy, Process
from durafold.supervisor.release import plans, refusals
from durafold.supervisor.release.model import KEY, release
from durafold.supervisor.release.vocabulary import INITIAL, Member, Release, Releases


class Choice(NamedTuple):
    release: Release | None
    orders: dict[str, Any]
    """As for the guardian, without a command. There is always a `user`."""


def choose(
    name: str,
    states: States,
    releases: Releases,
    launcher: Launcher,
    load: Callable[[str], Spec | None] = specs.load,
) -> Choice:
    """Of several replicas it is the first. The process need not run, nor its release be active."""
    if family.is_managed(name):
        raise Refused("unknown_process", f"{name[:200]} is no [process] of the config")
    states, declared = dict(states), family.replicas(states)
    if meant := releases.get(family.release_of(name) or releases.active):
        for member in meant.members:
            if (scoped := family.scoped(member.name, meant.id)) not in declared:
                states |= _as_if_declared(scoped, member.spec, member.policy)
    refusals.require_declared(name, releases, states)
    key = roster.resolve(states, name, releases.active)[0]
    digest = states[key].spec
    if not digest or (spec := load(digest)) is None:
        raise Refused("not_running", f"the launch spec of {key} is gone: run `durafold up`")

    def state_of(key: str) -> Process:
        return replace(state := states.get(key, Process()), port=_port(state))

    place = place_of(state_of, releases, key, state_of(key).port)
    try:
        orders = launcher.orders(spec, place._replace(one_off=True))
    except Unlaunchable as problem:
        raise Refused("start_failed", f"{name}: {problem}") from None
    del orders["argv"]
    own = {"uid": os.geteuid(), "gid": os.getegid(), "groups": os.getgroups()}
    return Choice(releases.get(family.release_of(key)), orders | {"user": orders["user"] or own})


def choose_while_down(name: str, config: Config) -> Choice:
    """What an `up` from this shell would give it. A deployed release is still the active one."""
    plan, releases = config.plan, Releases()
    with contextlib.suppress(LogMissing):
        releases = read(config.data_dir, [release]).state(release, KEY)
    wanted = plans.services(plan)
    if releases.active in (None, INITIAL) and not releases.awaiting_first:
        placed = plans.place(plan, INITIAL, plan.releases.folder)
        members = tuple(Member(member, member, it.policy) for member, it in placed.items())
        initial = Release(INITIAL, plan.releases.folder, None, members, "active", "", 0.0)
        others = (it for it in releases.releases if it.id != INITIAL)
        releases, wanted = Releases((initial, *others), INITIAL), wanted | placed
    states: dict[str, Process] = {}
    for service, it in plans.services(plan).items():
        states |= _as_if_declared(service, service, it.policy)

    def load(digest: str) -> Spec | None:
        """What has yet to be stored has its name in place of a digest."""
        if digest in wanted:
            return wanted[digest].spec
        with contextlib.chdir(config.data_dir):
            return specs.load(digest)

    control_socket = os.path.join(config.data_dir, plan.settings.control_path)
    launcher = Launcher(resource.getrlimit(resource.RLIMIT_NOFILE)[0], control_socket)
    return choose(name, states, releases, launcher, load)


def _as_if_declared(name: str, spec: str, policy: Policy) -> dict[str, Process]:
    keys = [f"{name}#{number}" for number in range(policy.replicas or 0)] or [name]
    return {key: Process(spec, scaling.policy_of(policy, n)) for n, key in enumerate(keys)}


def _port(state: Process) -> int | None:
    """The one that it has, or would get again. None if it has yet to be chosen."""
    if (ports := state.policy.ports) is None:
        return None
    return ports.low if ports.low == ports.high else state.port
