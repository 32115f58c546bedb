"""Logs that two versions of one machine have had to do with, and the versions for `--app`."""

from durafold import Effect, Machine, replace
from durafold.blocking import open_engine
from durafold.core.notices import InstanceStranded
from durafold.log.reading import read_log
from tests.support import orders
from tests.support.orders import Cancelled, Charge, Finished, Noted, Order, Place, Placed, version
from tests.support.programs import eventually

plain, corrected = version(), version(Charge, "dinner")
screened, thanking = version(before=orders.Screen), version(beside=orders.Thank)


class Share(Effect):
    payer: str
    total: int
    memo: str


def split(payers, memo):
    def pending(state) -> list[Share]:
        return [Share(it, state.total, memo) for it in payers if state.total]

    return Machine("order", Order, orders.decide, orders.evolve, pending)


def _raise(state) -> list[Charge]:
    return {0: []}[state.total]


def _doubled(state, event: Placed | Finished | Noted | Cancelled):
    after = orders.evolve(state, event)
    return replace(after, notes=after.notes + 1) if isinstance(event, Noted) else after


def _only_placed(state, event: Placed):
    return Order(event.total)


def _place(state, command: Place, ctx):
    return [Placed(command.total)]


failing = Machine("order", Order, orders.decide, orders.evolve, _raise)
doubling = Machine("order", Order, orders.decide, _doubled, plain.pending)
forgetful = Machine("order", Order, _place, _only_placed, plain.pending)


def app(name, option="--app"):
    return option, f"{__name__}:{name}"


def place(location, machine, *keys):
    """By a process without handlers, so that the effects stay in flight."""
    with open_engine(location, [machine], rollback_after=0) as engine:
        for key in keys:
            engine.send(machine, key, Place())


def worker(location, machine, calls=None):
    """Its attempts never answer. `calls` gets the key of each effect."""

    def work(effect, attempt):
        if calls is not None:
            calls[attempt.key, effect] = attempt.idempotency_key
        eventually(lambda: attempt.cancelled)

    work.__annotations__["effect"] = machine.pending.__annotations__["return"].__args__[0]
    return open_engine(location, [machine], handlers=[work], rollback_after=0, close_timeout=0)


def instances(location):
    return read_log(location, [], every_effect=True).tables["order"].instances


def strand(location, machine, count=1):
    """Opens the log with that code, until it has recorded what it can't serve."""

    def recorded():
        notices = (it.extra and it.extra.stranded for it in instances(location).values())
        return sum(isinstance(it, InstanceStranded) for it in notices) == count

    with worker(location, machine):
        eventually(recorded)


def keys_in_flight(location, key):
    return list(instances(location)[key].owed or ())
