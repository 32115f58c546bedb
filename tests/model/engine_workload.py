"""Three small machines that between them use every feature of the engine, and their world.

A job holds a token in the world from its work until its release. It has generations, a timer, a
result that is a list of `Send`, a bounded retry policy and `on_failure`. The tally has a dict in
its state. The lamp's one effect leaves `pending` and comes back unchanged.
"""

from typing import Literal

from durafold import (
    AttemptFailed,
    Command,
    Effect,
    Event,
    Handler,
    Machine,
    Refused,
    Retry,
    Send,
    State,
    Timer,
    replace,
)
from durafold.testing import Model, Outcome, World


class Job(State):
    phase: Literal["idle", "working", "releasing"] = "idle"
    generation: int = 0
    token: str = ""
    deadline: float = 0.0
    stumbled: bool = False


class Begin(Command):
    pass


class Cancel(Command):
    pass


class Finish(Command):
    generation: int


class Expire(Command):
    generation: int


class NoteReleased(Command):
    pass


class NoteStumble(Command):
    pass


class Begun(Event):
    token: str
    deadline: float


class Ended(Event):
    how: str


class Released(Event):
    pass


class Stumbled(Event):
    pass


class Work(Effect):
    generation: int
    token: str


class Release(Effect):
    token: str


def decide_job(state, command: Begin | Cancel | Finish | Expire | NoteReleased | NoteStumble, ctx):
    match command, state.phase:
        case Begin(), "idle":
            return [Begun(ctx.new_id(), ctx.now + 30)]
        case Begin(), _:
            raise Refused("busy")
        case Cancel(), "working":
            return [Ended("cancelled")]
        case Finish(state.generation), "working":
            return [Ended("finished")]
        case Expire(state.generation), "working":
            return [Stumbled(), Ended("expired")]
        case NoteReleased(), "releasing":
            return [Released()]
        case NoteStumble(), _ if not state.stumbled:
            return [Stumbled()]
    return []


def evolve_job(state, event: Begun | Ended | Released | Stumbled):
    match event:
        case Begun(token, deadline):
            return Job("working", state.generation + 1, token, deadline)
        case Ended():
            return replace(state, phase="releasing", deadline=0.0)
        case Released():
            return Job(generation=state.generation)
        case Stumbled():
            return replace(state, stumbled=True)


def pending_job(state) -> list[Work | Release | Timer]:
    if state.phase == "working":
        expiry = Timer(state.deadline, Expire(state.generation))
        return [Work(state.generation, state.token), expiry]
    return [Release(state.token)] if state.phase == "releasing" else []


def only_a_busy_job_has_a_token(state):
    return bool(state.token) == (state.phase != "idle")


job = Machine(
    "job", Job, decide_job, evolve_job, pending_job, invariants=[only_a_busy_job_has_a_token]
)


class Tally(State):
    finished: dict[str, int] = {}  # noqa: RUF012


class Count(Command):
    job: str


class Counted(Event):
    job: str


def decide_tally(state, command: Count, ctx):
    return [Counted(command.job)]


def evolve_tally(state, event: Counted):
    state.finished[event.job] = state.finished.get(event.job, 0) + 1  # In place, on purpose.
    return state


tally = Machine("tally", Tally, decide_tally, evolve_tally, command_window=3)


class Lamp(State):
    phase: Literal["off", "warming", "lit"] = "off"


class Switch(Command):
    on: bool


class NoteLit(Command):
    pass


class Switched(Event):
    phase: Literal["off", "warming", "lit"]


class Warm(Effect):
    pass


def decide_lamp(state, command: Switch | NoteLit, ctx):
    match command, state.phase:
        case Switch(True), "off":
            return [Switched("warming")]
        case Switch(False), "warming" | "lit":
            return [Switched("off")]
        case NoteLit(), "warming":
            return [Switched("lit")]
    return []


def evolve_lamp(state, event: Switched):
    return Lamp(event.phase)


def pending_lamp(state) -> list[Warm]:
    return [Warm()] if state.phase == "warming" else []


lamp = Machine("lamp", Lamp, decide_lamp, evolve_lamp, pending_lamp)


def work(effect: Work, attempt, scene):
    sends = [
        Send(job, attempt.key, Finish(effect.generation)),
        Send(tally, "all", Count(attempt.key)),
    ]
    yield Outcome(sends, scene.world | {effect.token})
    yield Outcome(AttemptFailed("503", retry_after=5), fault=True)


def release(effect: Release, attempt, scene):
    yield Outcome(NoteReleased(), scene.world - {effect.token})
    yield Outcome(None, fault=True, note="not yet")


def warm(effect: Warm, attempt, scene):
    yield Outcome(NoteLit())
    yield Outcome(AttemptFailed("the bulb is gone", park=True), fault=True)


def no_token_is_leaked(scene):
    return scene.world <= {it.token for it in scene.states(job).values()}


def no_job_is_counted_twice(scene):
    counts = scene.state(tally, "all").finished
    return all(count <= scene.state(job, key).generation for key, count in counts.items())


releasing = Handler(release, retry=Retry(attempts=2), on_failure=lambda effect, why: NoteStumble())


def jobs(keys=("a",)):
    return Model(
        [job, tally],
        World(frozenset(), [work, releasing]),
        keys={job: keys},
        invariants=[no_token_is_leaked, no_job_is_counted_twice],
    )


def lamps():
    return Model([lamp], World(None, [warm]))


def everything():
    off_and_on = [Send(lamp, "a", Switch(False)), Send(lamp, "a", Switch(True))]
    both = [Send(job, "a", Begin()), Send(job, "b", Begin())]
    return Model(
        [job, tally, lamp],
        World(frozenset(), [work, releasing, warm]),
        keys={job: ["a", "b"], lamp: ["a"]},
        commands=[Begin, Cancel, Switch, off_and_on, both],
        invariants=[no_token_is_leaked, no_job_is_counted_twice],
        waits=[20],
    )
