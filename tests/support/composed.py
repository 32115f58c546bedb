"""Machines that know each other."""

from durafold import (
    Command,
    Effect,
    Event,
    Machine,
    Reaction,
    Reader,
    Refused,
    Send,
    State,
    Tell,
    replace,
)


# Accounts pay each other by Tell. Nothing in them would catch a credit that came twice.
class Account(State):
    credits: tuple[str, ...] = ()
    owing: tuple[tuple[str, str], ...] = ()
    outcomes: tuple[str, ...] = ()
    closed: bool = False


class Pay(Command):
    to: str
    ref: str


class Credit(Command):
    ref: str


class Settle(Command):
    ref: str
    outcome: str = "paid"


class SetClosed(Command):
    closed: bool = True


class Changed(Event):
    what: str
    ref: str = ""
    detail: str = ""


def decide_account(state, command: Pay | Credit | Settle | SetClosed, ctx):
    match command:
        case Pay(to, ref):
            return [Changed("owed", ref, to)]
        case Credit(ref):
            if state.closed:
                raise Refused("closed", "a secret")
            return [Changed("credited", ref)]
        case Settle(ref, outcome):
            return [Changed("settled", ref, outcome)]
        case SetClosed(closed):
            return [Changed("closed" if closed else "opened")]


def evolve_account(state, event: Changed):
    if event.what == "owed":
        return replace(state, owing=(*state.owing, (event.detail, event.ref)))
    if event.what == "credited":
        return replace(state, credits=(*state.credits, event.ref))
    if event.what == "settled":
        owing = tuple(it for it in state.owing if it[1] != event.ref)
        return replace(state, owing=owing, outcomes=(*state.outcomes, event.detail))
    return replace(state, closed=event.what == "closed")


def payments(state) -> list[Tell]:
    return [
        Tell(
            account,
            to,
            Credit(ref),
            then=Settle(ref),
            refused=lambda error, ref=ref: Settle(ref, error.code),
        )
        for to, ref in state.owing
    ]


account = Machine("account", Account, decide_account, evolve_account, payments)


def payer(tell, name="payer"):
    """An account that owes `tell(to, ref)` for each payment."""

    def pending(state) -> list[Tell]:
        return [tell(to, ref) for to, ref in state.owing]

    return Machine(name, Account, decide_account, evolve_account, pending)


# A task waits until those that it needs are done.
class Task(State):
    needs: tuple[str, ...] = ()
    done: int = 0


class Begin(Command):
    needs: tuple[str, ...]


class Finish(Command):
    pass


class Begun(Event):
    needs: tuple[str, ...]


class Finished(Event):
    pass


class AwaitNeeds(Effect):
    needs: tuple[str, ...]


def decide_task(state, command: Begin | Finish, ctx):
    return [Begun(command.needs) if isinstance(command, Begin) else Finished()]


def evolve_task(state, event: Begun | Finished):
    if isinstance(event, Begun):
        return replace(state, needs=event.needs)
    return Task(done=state.done + 1)


def needs(state) -> list[AwaitNeeds]:
    return [AwaitNeeds(state.needs)] if state.needs else []


task = Machine("task", Task, decide_task, evolve_task, needs)


def await_needs(effect: AwaitNeeds, reader: Reader) -> Finish | None:
    return Finish() if all(reader.state(task, key).done for key in effect.needs) else None


awaiting = Reaction(await_needs)


# A player returns the ball until it has been hit `left` more times.
class Player(State):
    left: int = 0
    hits: int = 0
    to: str = ""


class Serve(Command):
    left: int
    to: str


class NoteHit(Command):
    pass


class Served(Event):
    left: int
    to: str


class Hit(Event):
    pass


class AwaitTurn(Effect):
    other: str
    hits: int


def decide_player(state, command: Serve | NoteHit, ctx):
    return [Served(command.left, command.to) if isinstance(command, Serve) else Hit()]


def evolve_player(state, event: Served | Hit):
    if isinstance(event, Served):
        return Player(event.left, state.hits, event.to)
    return Player(0, state.hits + 1, state.to)


def players(most, onward=False):
    """Two machines that tell each other. `onward`, each ball goes to a new key."""

    def side(name, other):
        def pending(state) -> list[Tell]:
            serve = Serve(state.left - 1, f"k{state.left}" if onward else state.to)
            return [Tell(other, state.to, serve, then=NoteHit())] if state.left else []

        return Machine(name, Player, decide_player, evolve_player, pending, max_rounds=most)

    return side("ping", "pong"), side("pong", "ping")


def chaser(most, whole=False):
    """Each instance hits whenever the one that it follows has hit as often, for ever."""

    def pending(state) -> list[AwaitTurn]:
        return [AwaitTurn(state.to, state.hits)] if state.to else []

    machine = Machine("chaser", Player, decide_player, evolve_player, pending, max_rounds=most)

    def await_turn(effect: AwaitTurn, reader):
        if whole:
            other = reader.states(machine).get(effect.other, Player())
        else:
            other = reader.state(machine, effect.other)
        return [Send(machine, reader.key, NoteHit())] if other.hits >= effect.hits else None

    return machine, Reaction(await_turn)


# A parent starts its children by Tell, and awaits them by a reaction. A leaf does real work.
class Node(State):
    children: int = -1
    unstarted: tuple[int, ...] = ()
    starts: int = 0
    ends: int = 0
    key: str = ""


class Start(Command):
    children: int


class NoteStarted(Command):
    child: int


class Started(Event):
    key: str
    children: int


class ChildStarted(Event):
    child: int


class AwaitChildren(Effect):
    count: int


class DoWork(Effect):
    pass


def decide_node(state, command: Start | NoteStarted | Finish, ctx):
    match command:
        case Start(children):
            return [Started(ctx.key, children)]
        case NoteStarted(child):
            return [ChildStarted(child)]
    return [Finished()]


def evolve_node(state, event: Started | ChildStarted | Finished):
    match event:
        case Started(key, children):
            return Node(children, tuple(range(children)), state.starts + 1, state.ends, key)
        case ChildStarted(child):
            return replace(state, unstarted=tuple(it for it in state.unstarted if it != child))
    return replace(state, ends=state.ends + 1)


def node_pending(state) -> list[Tell | AwaitChildren | DoWork]:
    if state.ends or not state.starts:
        return []
    starts = [Tell(node, f"{state.key}/{n}", Start(0), NoteStarted(n)) for n in state.unstarted]
    return [*starts, AwaitChildren(state.children)] if state.children else [DoWork()]


node = Machine("node", Node, decide_node, evolve_node, node_pending, index=["ends"])


@Reaction
def await_children(effect: AwaitChildren, reader: Reader) -> Finish | None:
    children = (reader.state(node, f"{reader.key}/{n}") for n in range(effect.count))
    return Finish() if all(it.ends for it in children) else None


async def do_work(effect: DoWork, attempt):
    return Finish()
