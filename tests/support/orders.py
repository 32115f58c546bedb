"""Versions of one machine, as a team would write them one after another."""

from durafold import Command, Effect, Event, Machine, State, replace


class Order(State):
    total: int = 0
    done: tuple[str, ...] = ()
    notes: int = 0


class Place(Command):
    total: int = 100


class Finish(Command):
    step: str


class Note(Command):
    pass


class Cancel(Command):
    pass


class Placed(Event):
    total: int


class Finished(Event):
    step: str


class Noted(Event):
    pass


class Cancelled(Event):
    pass


class Charge(Effect):
    total: int
    memo: str


class Screen(Effect):
    pass


class Thank(Effect):
    pass


def decide(state, command: Place | Finish | Note | Cancel, ctx):
    match command:
        case Place(total):
            return [Placed(total)]
        case Finish(step):
            return [Finished(step)]
    return [Noted() if isinstance(command, Note) else Cancelled()]


def evolve(state, event: Placed | Finished | Noted | Cancelled):
    match event:
        case Placed(total):
            return Order(total)
        case Finished(step):
            return replace(state, done=(*state.done, step))
        case Noted():
            return replace(state, notes=state.notes + 1)
    return Order()


def version(effect=Charge, *fields, before=None, beside=None):
    """It owes `effect(total, *fields)`, once `before` is done and together with `beside`."""
    fields = fields or ("diner",)
    owes = effect | (before or effect) | (beside or effect)

    def pending(state) -> list[owes]:
        if not state.total:
            return []
        first = before and before.__stored_name__ not in state.done
        wanted = [
            before() if first else effect(state.total, *fields),
            *([beside()] if beside else ()),
        ]
        return [it for it in wanted if it.__stored_name__ not in state.done]

    return Machine("order", Order, decide, evolve, pending)


def is_charged(state):
    return "Charge" in state.done
