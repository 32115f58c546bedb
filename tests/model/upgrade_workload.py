"""The edits that a team makes to one machine, each as a model of the old code and the new.

The world is a provider that does a piece of work once for each idempotency key.
"""

from durafold import (
    Command,
    Effect,
    Event,
    Handler,
    Machine,
    Refused,
    Retry,
    State,
    Timer,
    Upcaster,
    replace,
)
from durafold.testing import Model, Outcome, World


class Order(State):
    total: int = 0
    done: tuple[str, ...] = ()
    points: int = 0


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


class Debit(Effect):
    total: int
    memo: str


class WithCurrency(Effect, name="Charge"):
    total: int
    memo: str
    currency: str = "USD"


class ByTotal(Effect, name="Charge", identity=("total",)):
    total: int
    memo: str


def decide(state, command: Place | Finish | Note | Cancel, ctx):
    match command:
        case Place(total) if not state.total:
            return [Placed(total)]
        case Finish(step) if state.total and step not in state.done:
            return [Finished(step)]
        case Note() if state.total and not state.points:
            return [Noted()]
        case Cancel() if state.total:
            return [Cancelled()]
        case Place():
            raise Refused("placed")
    return []


def evolve(state, event: Placed | Finished | Noted | Cancelled):
    match event:
        case Placed(total):
            return Order(total)
        case Finished(step):
            return replace(state, done=(*state.done, step))
        case Noted():
            return replace(state, points=1)
    return Order()


def step_of(effect):
    """A charge is one step under any name and in any spelling, but for each amount."""
    return f"charge {effect.total}" if hasattr(effect, "total") else effect.__stored_name__


def version(effect=Charge, *fields, before=None, beside=None, split=False, **rules):
    """It owes `effect(total, *fields)`, once `before` is done and together with `beside`."""
    fields = fields or ("diner",)
    owes = effect | (before or effect) | (beside or effect)

    def pending(state) -> list[owes]:
        if not state.total:
            return []
        wanted = [effect(it, *fields) for it in (state.total, 1)[: 1 + split]]
        if before and step_of(before()) not in state.done:
            wanted = [before()]
        wanted += [beside()] if beside else []
        return [it for it in wanted if step_of(it) not in state.done]

    rules = {"decide": decide, "evolve": evolve} | rules
    return Machine("order", Order, pending=pending, **rules)


class PlacedWithCoupon(Event, name="Placed"):
    total: int
    coupon: str = ""


class PlacedInCents(Event, name="Placed", version=2):
    cents: int


class Gifted(Event):
    pass


def with_coupons():
    def decide_anew(state, command: Place | Finish | Note | Cancel, ctx):
        events = decide(state, command, ctx)
        return [PlacedWithCoupon(it.total) if isinstance(it, Placed) else it for it in events]

    def evolve_anew(state, event: PlacedWithCoupon | Finished | Noted | Cancelled):
        return Order(event.total) if isinstance(event, PlacedWithCoupon) else evolve(state, event)

    return version(decide=decide_anew, evolve=evolve_anew)


def in_cents(upcast=lambda fields: {"cents": fields["total"] * 100}):
    def decide_anew(state, command: Place | Finish | Note | Cancel, ctx):
        events = decide(state, command, ctx)
        return [PlacedInCents(it.total * 100) if isinstance(it, Placed) else it for it in events]

    def evolve_anew(state, event: PlacedInCents | Finished | Noted | Cancelled):
        is_placed = isinstance(event, PlacedInCents)
        return Order(event.cents // 100) if is_placed else evolve(state, event)

    upcasters = [Upcaster(PlacedInCents, 1, upcast)]
    return version(decide=decide_anew, evolve=evolve_anew, upcasters=upcasters)


def with_gifts():
    def decide_anew(state, command: Place | Finish | Note | Cancel, ctx):
        return [Gifted() if it == Noted() else it for it in decide(state, command, ctx)]

    def evolve_anew(state, event: Placed | Finished | Noted | Cancelled | Gifted):
        return evolve(state, Noted() if event == Gifted() else event)

    return version(decide=decide_anew, evolve=evolve_anew)


def evolve_generously(state, event: Placed | Finished | Noted | Cancelled):
    after = evolve(state, event)
    return replace(after, points=10) if isinstance(event, Noted | Finished) else after


def with_a_deadline(at):
    def pending(state) -> list[Charge | Timer]:
        charges = plain.pending(state)
        return [*charges, Timer(at, Cancel())] if charges else []

    return Machine("order", Order, decide, evolve, pending)


def pending_once_noted(state) -> list[Charge]:
    return plain.pending(state) if state.points else []


def pending_screen_last(state) -> list[Charge | Screen]:
    is_due = state.total and "Screen" not in state.done
    return plain.pending(state) or ([Screen()] if is_due else [])


def evolve_with_tax(state, event: Placed | Finished | Noted | Cancelled):
    return Order(event.total + 7) if isinstance(event, Placed) else evolve(state, event)


plain = version()

EDITS = {
    "a step in front": (plain, version(before=Screen)),
    "a step beside": (plain, version(beside=Thank)),
    "a step removed": (version(before=Screen, beside=Thank), plain),
    "steps in another order": (
        version(before=Screen),
        Machine("order", Order, decide, evolve, pending_screen_last),
    ),
    "a new condition": (plain, Machine("order", Order, decide, evolve, pending_once_noted)),
    "a corrected amount": (plain, version(evolve=evolve_with_tax)),
    "a typo": (plain, version(Charge, "dinner")),
    "a typo in two effects": (version(split=True), version(Charge, "dinner", split=True)),
    "a typo and a step in front": (plain, version(Charge, "dinner", before=Screen)),
    "a typo outside the identity": (plain, version(ByTotal, "dinner")),
    "a renamed effect": (plain, version(Debit)),
    "a field added to an effect": (plain, version(WithCurrency)),
    "a field added to an event": (plain, with_coupons()),
    "a new version of an event": (plain, in_cents()),
    "a new event": (plain, with_gifts()),
    "a corrected evolve": (plain, version(evolve=evolve_generously)),
    "no effects at all": (plain, Machine("order", Order, decide, evolve)),
    "a later deadline": (with_a_deadline(1_700_000_100), with_a_deadline(1_700_000_200)),
}


def provide(effect: Charge | Debit | Screen | Thank, attempt, scene):
    yield Outcome(Finish(step_of(effect)))


def provide_and_count(effect: Charge | Debit | Screen | Thank, attempt, scene):
    done = (attempt.key, step_of(effect), attempt.idempotency_key)
    yield Outcome(Finish(step_of(effect)), scene.world | {done})


def nobody_is_charged_twice(scene):
    charges = [(order, step) for order, step, _ in scene.world if step.startswith("charge")]
    return len(charges) == len(set(charges))


def model(edit, **options):
    """An order may be cancelled and placed again, so only the engine's promises are checked."""
    old, new = EDITS[edit]
    options = {"commands": [Place(), Note(), Cancel()]} | options
    return Model([old], World(None, [provide]), new=[new], **options)


def parking(edit):
    """Two amounts, and a provider that is given up after its first failure."""
    old, new = EDITS[edit]
    handler = Handler(provide, retry=Retry(attempts=1), on_failure=lambda effect, why: Note())
    commands = [Place(), Place(5), Cancel()]
    return Model([old], World(None, [handler]), new=[new], commands=commands)


def counting(edit, **options):
    old, new = EDITS[edit]
    world = World(frozenset(), [provide_and_count])
    options = {"commands": [Place(), Note()], "invariants": [nobody_is_charged_twice]} | options
    return Model([old], world, new=[new], **options)
