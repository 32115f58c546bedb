"""A world in which real reactions read a release machine that only knows which one is active."""

from types import SimpleNamespace

from durafold import Command, Event, Machine, Reaction, State
from durafold.kits.cleanup.model import cleanup
from durafold.supervisor.release import vocabulary as r
from durafold.supervisor.release.model import release


class Active(State):
    id: str | None = None


class Switch(Command):
    id: str


class Switched(Event):
    id: str


def decide(state, command: Switch, ctx):
    return [] if state.id == command.id else [Switched(command.id)]


def evolve(state, event: Switched):
    return Active(event.id)


active = Machine("active", Active, decide, evolve)


def without_releases(real, members=()):
    """Loading the release and cleanup machines would need a world for their effects."""

    def state(reader, machine, key):
        if machine is release:
            id = reader.state(active, "it").id
            known = (r.Release(id, "", None, members, "active", "", 0.0),) if id else ()
            return r.Releases(known, id, staffed=True)
        return SimpleNamespace(leftovers=()) if machine is cleanup else reader.state(machine, key)

    def serve(effect, reader):
        reads = SimpleNamespace(
            key=reader.key, states=reader.states, state=lambda *it: state(reader, *it)
        )
        return real.function(effect, reads)

    serve.__annotations__["effect"] = real.function.__annotations__["effect"]
    serve.__name__ = real.function.__name__
    return Reaction(serve, retry=real.retry)
