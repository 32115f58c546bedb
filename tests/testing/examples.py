"""The volume example in two worlds, and a way to define a machine in a few lines."""

from durafold import Command, Effect, Event, Machine, State, Timer
from durafold.testing import Model, Outcome, World
from fixtures.examples.volume import Confirm, Create, volume


def create(effect: Create, attempt, scene):
    path = f"{attempt.idempotency_key}.img"
    yield Outcome(Confirm(path), scene.world | {path})


def create_carelessly(effect: Create, attempt, scene):
    yield Outcome(Confirm("new.img"), scene.world + 1)


def one_file(scene):
    return (scene.world if isinstance(scene.world, int) else len(scene.world)) <= 1


def careful(**options):
    return Model([volume], World(frozenset(), [create]), invariants=[one_file], **options)


def careless():
    return Model([volume], World(0, [create_carelessly]), invariants=[one_file])


class Cell(State):
    phase: str = ""
    number: int = 0
    at: float = 0.0
    id: str = ""


class Go(Command):
    pass


class Say(Command):
    word: str


class Became(Event):
    state: Cell


class Do(Effect):
    what: str = ""


def cell(step, owes=lambda state: [], name="cell", **options):
    """`step(state, word, ctx)` gives the next state, or None. The word of `Go` is "go"."""

    def decide(state, command: Go | Say, ctx):
        after = step(state, getattr(command, "word", "go"), ctx)
        return [] if after is None else [Became(after)]

    def evolve(state, event: Became):
        return event.state

    def pending(state) -> list[Do | Timer]:
        return owes(state) if state.phase else []

    return Machine(name, Cell, decide, evolve, pending, **options)


def table(**moves):
    """A step from `phase_word="next phase"`. The first phase is written `new`."""

    def step(state, word, ctx):
        phase = moves.get(f"{state.phase or 'new'}_{word}")
        return None if phase is None else Cell(phase)

    return step


def doing(*phases):
    return lambda state: [Do(state.phase)] if state.phase in phases else []
