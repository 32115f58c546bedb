"""Small machines that the tests of the engine share."""

from durafold import Command, Effect, Event, Machine, Refused, State, Timer, replace


class Journal(State):
    """Its state is its whole history, so a lost, doubled or reordered event shows."""

    lines: tuple[str, ...] = ()


class Write(Command):
    lines: tuple[str, ...]


class WriteOnce(Command):
    line: str


class Written(Event):
    line: str


def write(*lines):
    return Write(lines)


def decide_journal(state, command: Write | WriteOnce, ctx):
    if isinstance(command, WriteOnce):
        return [] if command.line in state.lines else [Written(command.line)]
    if "forbidden" in command.lines:
        raise Refused("forbidden", "that line may not be written")
    return [Written(line) for line in command.lines]


def evolve_journal(state, event: Written):
    return Journal((*state.lines, event.line))


def no_line_is_wrong(state):
    return "wrong" not in state.lines


journal = Machine("journal", Journal, decide_journal, evolve_journal, invariants=[no_line_is_wrong])
diary = Machine("diary", Journal, decide_journal, evolve_journal)


class Task(State):
    wanted: tuple[str, ...] = ()
    done: tuple[str, ...] = ()


class Want(Command):
    name: str = "it"


class Drop(Command):
    name: str = "it"


class Finish(Command):
    name: str = "it"


class Shrug(Command):
    pass


class Wanted(Event):
    name: str


class Dropped(Event):
    name: str


class Finished(Event):
    name: str


class Work(Effect):
    name: str


def decide_task(state, command: Want | Drop | Finish | Shrug, ctx):
    match command:
        case Want(name) if name not in state.wanted:
            return [Wanted(name)]
        case Drop(name) if name in state.wanted:
            return [Dropped(name)]
        case Finish("refused"):
            raise Refused("bad_result", "a secret in a refusal")
        case Finish(name):
            return [Finished(name)]
    return []


def evolve_task(state, event: Wanted | Dropped | Finished):
    others = tuple(name for name in state.wanted if name != event.name)
    match event:
        case Wanted(name):
            return replace(state, wanted=(*others, name))
        case Dropped():
            return replace(state, wanted=others)
        case Finished(name):
            return Task(others, (*state.done, name))


def pending_task(state) -> list[Work]:
    return [Work(name) for name in state.wanted]


task = Machine("task", Task, decide_task, evolve_task, pending_task)


def is_done(state):
    return bool(state.done) and not state.wanted


class Alarm(State):
    due: float | None = None
    rang_at: tuple[float, ...] = ()


class Arm(Command):
    seconds: float | None


class Ring(Command):
    pass


class Armed(Event):
    due: float | None


class Rang(Event):
    at: float


def decide_alarm(state, command: Arm | Ring, ctx):
    if isinstance(command, Ring):
        return [Rang(ctx.now)]
    return [Armed(None if command.seconds is None else ctx.now + command.seconds)]


def evolve_alarm(state, event: Armed | Rang):
    if isinstance(event, Armed):
        return replace(state, due=event.due)
    return Alarm(None, (*state.rang_at, event.at))


def pending_alarm(state) -> list[Timer]:
    return [] if state.due is None else [Timer(state.due, Ring())]


alarm = Machine("alarm", Alarm, decide_alarm, evolve_alarm, pending_alarm)
everything = [journal, diary, task, alarm]
