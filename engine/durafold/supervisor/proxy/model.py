"""The rules for the proxy. There is one instance, with the key `KEY`.

A generation is an instance of the process machine, which keeps it running. Routes and connections
are not here: routes follow from the states of other machines, and connections are live facts.

Invariants:

- No generation is told to leave before the current one has been seen to accept connections.
- Every generation gets routes for as long as it may have a connection.
- A listening socket is either held on purpose or being given up.
"""

from msgspec import Struct

from durafold import Command, Context, Effect, Event, Machine, Refused, State, replace

KEY = "proxy"
PREFIX = "proxy@"


class Generation(Struct, frozen=True):
    key: str
    """Of its process. It is used again once that has ended."""
    blueprint: str
    """The digest of its code and its settings."""
    address: str
    mode: int
    """Of a Unix socket."""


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

    @property
    def keys(self) -> tuple[str, ...]:
        """Of all generations, oldest first."""
        return tuple(it.key for it in (*self.leaving, self.current) if it)


class Begin(Command):
    """Sent along with the declaration of the generation's process."""

    generation: Generation


class Close(Command):
    """Sent along with the removal of every generation's process."""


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


class HoldListener(Effect):
    """Get the socket from a survivor, or else bind it, and keep guardian and proxy supplied."""

    generation: Generation
    former: str | None
    port: int | None
    known: bool
    """The log has it that this address is listened on, at that port."""
    error: str | None


class GiveUpListener(Effect):
    address: str


class FollowRoutes(Effect):
    pass


class Attend(Effect):
    """Give each process of the generation its routes, and pass on the wakes that it asks for."""

    key: str


class AwaitServing(Effect):
    key: str


class Drain(Effect):
    generation: Generation
    successor: str


ProxyCommand = (
    Begin | Close | NoteListening | NoteCannotListen | NoteServing | NoteEmptied | NoteGivenUp
)
ProxyEvent = (ProxyGenerationBegun | ProxyTookOver | ProxyDrained | ProxyClosed) | (
    ListenerBound | ListenFailed | ListenerClosed
)
ProxyEffect = HoldListener | GiveUpListener | FollowRoutes | Attend | AwaitServing | Drain


def decide(state: Proxy, command: ProxyCommand, ctx: Context) -> list[ProxyEvent]:
    current = state.current
    match command:
        case Begin(generation) if generation != current:
            if generation.key in state.keys:
                raise Refused("key_in_use", f"{generation.key} is still a generation of the proxy")
            return [ProxyGenerationBegun(generation)]
        case Close() if current:
            return [ProxyClosed()]
        case NoteListening(address, port) if current and address == current.address:
            return [] if _is_known(state) and port == state.port else [ListenerBound(address, port)]
        case NoteCannotListen(address, error) if current and address == current.address:
            return [] if error == state.error else [ListenFailed(error)]
        case NoteServing(key) if current and key == current.key and not state.serving:
            return [ProxyTookOver(key)]
        case NoteEmptied(key) if any(it.key == key for it in state.leaving):
            return [ProxyDrained(key)]
        case NoteGivenUp() if state.listening and not current:
            return [ListenerClosed()]
    return []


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


def pending(state: Proxy) -> list[ProxyEffect]:
    current = state.current
    if current is None:
        return [GiveUpListener(state.address)] if state.listening and state.address else []
    effects: list[ProxyEffect] = [
        HoldListener(current, state.address, state.port, _is_known(state), state.error),
        FollowRoutes(),
        *map(Attend, state.keys),
    ]
    if not state.serving:
        return [*effects, AwaitServing(current.key)]
    return [*effects, *(Drain(it, current.key) for it in state.leaving)]


def _is_known(state: Proxy) -> bool:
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
