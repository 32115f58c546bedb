"""The rules for instances that are added and removed at run time.

A host is the config's or was added, and only a removal changes which. A removal takes two steps:

    InstanceRetired --parks, again and again until that succeeds--> InstanceRemoved
"""

from durafold import Refused
from durafold.supervisor.instance import vocabulary as v
from durafold.supervisor.instance.state import Instance, Setup, owes_its_replica


def require_same_origin(state: Instance, setup: Setup, host: str) -> None:
    if state.setup is None or bool(state.setup.added) == bool(setup.added):
        return
    if setup.added:
        raise Refused(
            "instance_in_config",
            f"{host} is an instance of the config: change its table there, or remove that table "
            "and run `durafold up` first",
        )
    raise clash(host)


def clash(host: str) -> Refused:
    return Refused(
        "instance_added",
        f"the config has a table for {host}, which `instance add` has added already: remove the "
        f"table, or first run `durafold instance remove {host}`, which keeps its data",
    )


def add(state: Instance, command: v.Add, host: str) -> list[v.InstanceEvent]:
    setup = command.setup
    require_same_origin(state, setup, host)
    if state.setup and state.setup.added != setup.added and not command.replacing:
        raise Refused(
            "instance_exists", f"{host} was added with other settings, which --replace would change"
        )
    is_repeat = setup == state.setup and not (state.removing or state.suspended)
    return [] if is_repeat else [v.InstanceAdded(setup)]


def remove(state: Instance, force: bool, host: str) -> list[v.InstanceEvent]:
    if state.setup is None:
        return []
    if not state.setup.added:
        raise Refused(
            "instance_in_config",
            f"{host} is an instance of the config: remove its table there, and run `durafold up`",
        )
    if state.move or state.expected:
        raise Refused("moving", f"{host} is in a move: wait for that, or cancel it")
    if force:
        return [v.InstanceRemoved()]
    # Asking again cuts the pause after a failure short.
    return [] if state.removing and state.stint else [v.InstanceRetired()]


def next_step(state: Instance) -> list[v.InstanceEvent]:
    is_done = state.removing and state.stint is None and not owes_its_replica(state)
    return [v.InstanceRemoved()] if is_done else []
