"""The rules for the proxy. There is one instance, with the key `KEY`.

A generation is an instance of the process machine, which keeps it running. Routes and connections
are not here: routes follow from the states of other machines, and connections are live facts.

    closed -> starting -> serving -> closing -> closed
                 ^-----------' a new generation; the old ones leave once it serves

Invariants:

- No generation is told to leave before the current one has been seen to accept connections.
- Every generation gets routes for as long as it may have a connection.
- A listening socket is either held on purpose or being given up.
- Maintenance ends only when it is told to, whatever becomes of the generations.

An old generation has no deadline of its own: it obeys routes and drain deadlines, and exits with
its last connection. One that is stopped with SIGSTOP holds up switches and drains, since it may
still have the old routes. If a new address or generation fails, the old one stays in use and the
new one is tried again every second or two.
"""

from typing import Literal

from msgspec import Struct, field

from durafold import Command, Context, Effect, Event, Machine, Refused, State, replace

KEY = "proxy"
PREFIX = "proxy@"
ALL = "*"
"""In place of a name: all requests are in maintenance."""

Phase = Literal["closed", "starting", "serving", "closing"]


class Generation(Struct, frozen=True):
    key: str
    """Of its process. It is used again once that has ended."""
    blueprint: str
    """The digest of its code and its settings."""
    address: str
    mode: int
    """Of a Unix socket."""


class Maintenance(Struct, frozen=True):
    since: float
    retry_after: int
    page: str | None
    """The name of its file in the data folder."""
    routes: tuple[str, ...] = ()
    """Those that the process had. They stay closed if a later release has no such process."""


class Proxy(State):
    current: Generation | None = None
    serving: bool = False
    """The current generation has been seen to accept connections."""
    leaving: tuple[Generation, ...] = ()
    address: str | None = None
    """What was listened on last. With `port`, it lets port 0 become the same port again."""
    port: int | None = None
    listening: bool = False
    error: str | None = None
    """Why the address of the current generation can't be listened on."""
    maintenance: dict[str, Maintenance] = field(default_factory=dict)
    """By the name of a proxied process, the host of an instance, or `ALL`."""

    @property
    def phase(self) -> Phase:
        if self.current:
            return "serving" if self.serving else "starting"
        return "closing" if self.listening else "closed"

    @property
    def keys(self) -> tuple[str, ...]:
        """Of all generations, oldest first."""
        return tuple(it.key for it in (*self.leaving, self.current) if it)


# Commands.


class Begin(Command):
    """Sent along with the declaration of the generation's process."""

    generation: Generation


class Close(Command):
    """Sent along with the removal of every generation's process."""


class BeginMaintenance(Command):
    """For a name that is in maintenance already, it changes the answer."""

    names: tuple[str, ...]
    retry_after: int
    page: str | None
    routes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Of the names that are processes."""


class EndMaintenance(Command):
    names: tuple[str, ...] = ()
    """With none, all of it ends."""


class NoteListening(Command):
    address: str
    port: int | None


class NoteCannotListen(Command):
    address: str
    error: str


class NoteServing(Command):
    key: str


class NoteEmptied(Command):
    key: str


class NoteGivenUp(Command):
    pass


# Events.


class ProxyGenerationBegun(Event):
    generation: Generation


class ListenerBound(Event):
    address: str
    port: int | None


class ListenFailed(Event):
    error: str


class ProxyTookOver(Event):
    key: str


class ProxyDrained(Event):
    key: str


class ProxyClosed(Event):
    pass


class ListenerClosed(Event):
    pass


class MaintenanceBegun(Event):
    names: tuple[str, ...]
    retry_after: int
    page: str | None
    at: float
    routes: dict[str, tuple[str, ...]] = field(default_factory=dict)


class MaintenanceEnded(Event):
    names: tuple[str, ...]


# Effects.


class HoldListener(Effect):
    """Get the socket from a survivor, or else bind it, and keep guardian and proxy supplied."""

    generation: Generation
    former: str | None
    port: int | None
    known: bool
    """The log has it that this address is listened on, at that port."""
    error: str | None


class GiveUpListener(Effect):
    """Close the socket, once the last generation has ended."""

    address: str


class FollowRoutes(Effect):
    """Pass on each change of a route to all generations."""


class Attend(Effect):
    """Give each process of the generation its routes, and pass on the wakes that it asks for."""

    key: str


class AwaitServing(Effect):
    key: str


class Drain(Effect):
    """Have it hand its connections to its successor, and stop it once it has none."""

    generation: Generation
    successor: str


Report = NoteListening | NoteCannotListen | NoteServing | NoteEmptied | NoteGivenUp
ProxyCommand = Begin | Close | BeginMaintenance | EndMaintenance | Report
ProxyEvent = (ProxyGenerationBegun | ProxyTookOver | ProxyDrained | ProxyClosed) | (
    ListenerBound | ListenFailed | ListenerClosed | MaintenanceBegun | MaintenanceEnded
)
ProxyEffect = HoldListener | GiveUpListener | FollowRoutes | Attend | AwaitServing | Drain


def decide(state: Proxy, command: ProxyCommand, ctx: Context) -> list[ProxyEvent]:
    if isinstance(command, Report) and _is_late(state, command):
        return []
    match command:
        case Begin(generation) if generation == state.current:
            return []
        case Begin(generation) if generation.key in state.keys:
            raise Refused("key_in_use", f"{generation.key} is still a generation of the proxy")
        case Begin(generation):
            return [ProxyGenerationBegun(generation)]
        case Close():
            return [ProxyClosed()] if state.current else []
        case BeginMaintenance():
            return _begin_maintenance(state, command, ctx.now)
        case EndMaintenance(names):
            return _end_maintenance(state, names)
        case NoteListening(address, port):
            return [] if _is_known(state) and port == state.port else [ListenerBound(address, port)]
        case NoteCannotListen(_, error):
            return [] if error == state.error else [ListenFailed(error)]
        case NoteServing(key):
            return [ProxyTookOver(key)]
        case NoteEmptied(key):
            return [ProxyDrained(key)]
        case NoteGivenUp():
            return [ListenerClosed()]


def _begin_maintenance(state: Proxy, command: BeginMaintenance, now: float) -> list[ProxyEvent]:
    if state.current is None:
        raise Refused("no_proxy", "maintenance mode needs the proxy: set [proxy] listen")
    answer = (command.retry_after, command.page)
    same = {name for name, it in state.maintenance.items() if (it.retry_after, it.page) == answer}
    names = tuple(it for it in command.names if it not in same)
    routes = {name: it for name, it in command.routes.items() if name in names}
    return [MaintenanceBegun(names, *answer, now, routes)] if names else []


def _end_maintenance(state: Proxy, names: tuple[str, ...]) -> list[ProxyEvent]:
    if names and ALL in state.maintenance:
        why = "all requests are in maintenance: `durafold maintenance off` without a name ends that"
        raise Refused("all_in_maintenance", why)
    ended = tuple(sorted(state.maintenance.keys() & (names or state.maintenance)))
    return [MaintenanceEnded(ended)] if ended else []


def _is_late(state: Proxy, report: Report) -> bool:
    """Whether what it is about has been replaced or settled. Such a report is dropped."""
    match report:
        case NoteListening(address) | NoteCannotListen(address):
            return state.current is None or address != state.current.address
        case NoteServing(key):
            return state.phase != "starting" or key != state.keys[-1]
        case NoteEmptied(key):
            return all(old.key != key for old in state.leaving)
        case NoteGivenUp():
            return state.phase != "closing"


def evolve(state: Proxy, event: ProxyEvent) -> Proxy:
    match event:
        case ProxyGenerationBegun(generation):
            leaving = (*state.leaving, state.current) if state.current else state.leaving
            return replace(state, current=generation, serving=False, leaving=leaving, error=None)
        case ListenerBound(address, port):
            return replace(state, address=address, port=port, listening=True, error=None)
        case ListenFailed(error):
            return replace(state, error=error)
        case ProxyTookOver():
            return replace(state, serving=True)
        case ProxyDrained(key):
            return replace(state, leaving=tuple(it for it in state.leaving if it.key != key))
        case ProxyClosed():
            return replace(state, current=None, serving=False, leaving=(), error=None)
        case ListenerClosed():
            return replace(state, listening=False)
        case MaintenanceBegun(names, retry_after, page, at, routes):
            since = {name: it.since for name, it in state.maintenance.items()}
            begun = {
                it: Maintenance(since.get(it, at), retry_after, page, routes.get(it, ()))
                for it in names
            }
            return replace(state, maintenance=state.maintenance | begun)
        case MaintenanceEnded(names):
            left = {name: it for name, it in state.maintenance.items() if name not in names}
            return replace(state, maintenance=left)


def pending(state: Proxy) -> list[ProxyEffect]:
    current = state.current
    if current is None:
        return [GiveUpListener(state.address)] if state.listening and state.address else []
    effects: list[ProxyEffect] = [
        HoldListener(current, state.address, state.port, _is_known(state), state.error),
        FollowRoutes(),
        *map(Attend, state.keys),
    ]
    if state.phase == "starting":
        return [*effects, AwaitServing(current.key)]
    return [*effects, *(Drain(old, current.key) for old in state.leaving)]


def _is_known(state: Proxy) -> bool:
    """Whether the log says that the current generation's address is listened on."""
    wanted = state.current and state.current.address
    return state.listening and state.address == wanted and state.error is None


def none_leaves_before_its_successor_serves(state: Proxy) -> bool:
    return state.serving or not any(isinstance(it, Drain) for it in pending(state))


def every_generation_is_attended_to(state: Proxy) -> bool:
    attended = [it.key for it in pending(state) if isinstance(it, Attend)]
    return attended == list(state.keys) and len(set(attended)) == len(attended)


def a_listener_is_never_forgotten(state: Proxy) -> bool:
    minding = (HoldListener, GiveUpListener)
    return not state.listening or any(isinstance(it, minding) for it in pending(state))


proxy = Machine(
    "proxy",
    Proxy,
    decide,
    evolve,
    pending,
    invariants=[
        none_leaves_before_its_successor_serves,
        every_generation_is_attended_to,
        a_listener_is_never_forgotten,
    ],
)
