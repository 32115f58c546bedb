"""A shop whose process is killed over and over: python -m tests.flows.killing LOG LEDGER KILLS

Each life of the shop is a fork of this program, so it costs no imports. Its steps write to the
ledger, a file that stands for the services outside. So does its client, once a send has returned.
"""

import contextlib
import itertools
import json
import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

from durafold import Attempt, Command, Event, Machine, Refused, Retry, State
from durafold.flows import Cancel, Cancelled, Run, StepFailed, flow, step
from tests.support.fronts import Front

FATES = ("placed", "sold_out", "unshippable", "cancelled_early", "abandoned", "cancelled_late")
ITEMS = ("tea", "jam", "oil", "rye")
AT_ONCE = 4


def read_ledger(path):
    """A kill may cut a line short, which is a call that did not arrive."""
    lines = Path(path).read_text().split("\n")
    return [json.loads(line) for line in lines if line.endswith("}")]


class Life:
    """One process. At its `fatal` step call it dies at once, or has its parent told to kill it."""

    def __init__(self, ledger, fatal=None, alarm=None):
        self.file = os.open(ledger, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        before = read_ledger(ledger)
        self.acknowledged = sum("sent" in it for it in before)
        self._keys = {it.get("key") for it in before}
        self._calls, self._fatal, self._alarm = itertools.count(1), fatal, alarm

    def write(self, **fields):
        os.write(self.file, b"\n" + json.dumps(fields | {"pid": os.getpid()}).encode())

    def call(self, attempt, name, order, detail=""):
        self.write(step=name, order=order, detail=detail, key=attempt.idempotency_key)
        # Only a first attempt is fatal, since a step that dies again and again is given up.
        if attempt.idempotency_key not in self._keys and next(self._calls) == self._fatal:
            if self._alarm is None:
                os.kill(os.getpid(), signal.SIGKILL)
            os.write(self._alarm, b"!")
        self._keys.add(attempt.idempotency_key)


life: Life


@step(retry=Retry(delay=0.001))
def charge(attempt: Attempt, order: str) -> str:
    life.call(attempt, "charge", order)
    if attempt.number == 1:
        raise ConnectionError("the reply was lost")
    return attempt.idempotency_key


@step
def reserve(attempt: Attempt, order: str, item: str) -> None:
    life.call(attempt, "reserve", order, item)
    if order.endswith("sold_out") and item == "oil":
        raise StepFailed("sold out")


@step
def pack(attempt: Attempt, order: str, label: str) -> None:
    life.call(attempt, "pack", order, label)


@step
def ship(attempt: Attempt, order: str) -> None:
    if order.endswith("unshippable"):
        raise StepFailed("no such address", uncertain=False)
    life.call(attempt, "ship", order)


@step
def undo(attempt: Attempt, order: str, name: str, detail: str = "") -> None:
    life.call(attempt, f"undo {name}", order, detail)


class Sales(State):
    orders: tuple[str, ...] = ()


class Sell(Command):
    order: str


class Sold(Event):
    order: str


def decide(state, command: Sell, ctx):
    return [Sold(command.order)]


def evolve(state, event: Sold):
    return Sales((*state.orders, event.order))


sales = Machine("sales", Sales, decide, evolve)


class Approve(Command):
    by: str


@flow
async def parcel(run: Run, order: str) -> str:
    label = run.new_id()
    try:
        await pack(order, label)
        await run.sleep(0.005)
        await ship(order)
    except (StepFailed, Cancelled):
        await undo(order, "pack", label)
        raise
    return label


@flow(receives=[Approve])
async def purchase(run: Run, items: tuple[str, ...]) -> tuple[str, ...]:
    try:
        payment = await charge(run.key)
        await run.all([reserve(run.key, item) for item in items], limit=3)
        await run.sleep(0.002)
        run.set_stage("approval")
        first = await run.receive(Approve)
        second = await run.race(run.receive(Approve), run.sleep(3600))
        run.set_stage("shipping")
        label = await parcel(run.key)
    except (StepFailed, Cancelled):
        await run.all([undo(run.key, "reserve", item) for item in items])
        await undo(run.key, "charge")
        raise
    with run.shield():
        await run.send(sales, "all", Sell(run.key))
    return payment, first.by, second.by, label


MACHINES = [purchase, parcel, sales]


def key_of(number):
    return f"{number}-{FATES[number % len(FATES)]}"


def follow_up(key):
    """Each is a command to send, or a stage to wait for."""
    approvals = [Approve("ada"), Approve("bob")]
    return {
        "cancelled_early": [Cancel()],
        "abandoned": [Approve("ada"), "approval", Cancel()],
        "cancelled_late": [*approvals, "shipping", Cancel()],
    }.get(key.partition("-")[2], approvals)


def script(orders=None):
    """What the client does, through all lives. Without `orders` it never ends."""
    for number in itertools.count() if orders is None else range(orders + AT_ONCE):
        if orders is None or number < orders:
            yield key_of(number), purchase.start(ITEMS)
        if number and (orders is None or number <= orders):
            yield from ((key_of(number - 1), it) for it in follow_up(key_of(number - 1)))
        if number >= AT_ONCE:
            yield key_of(number - AT_ONCE), "the end"


async def serve(front, location, actions):
    """What was acknowledged is never sent again. The one that was under way is."""
    handlers = {*purchase.steps, *parcel.steps}
    async with front.open(location, MACHINES, handlers=handlers) as engine:
        for key, action in itertools.islice(actions, life.acknowledged, None):
            if isinstance(action, str):

                def is_there(state, stage=action):
                    return state.done or state.stage == stage

                await front.call(engine.wait(purchase, key, is_there, timeout=120))
            else:
                id = action.by if isinstance(action, Approve) else None
                with _unless_ended():
                    await front.call(engine.send(purchase, key, action, command_id=id))
            life.write(sent=type(action).__name__, order=key)


@contextlib.contextmanager
def _unless_ended():
    try:
        yield
    except Refused as error:
        if error.code != "ended":
            raise


def fork(location, ledger, front, actions, *fate):
    global life
    if pid := os.fork():
        return pid
    try:
        life = Life(ledger, *fate)
        front.run(lambda: serve(front, location, actions))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main(location, ledger, kills):
    import durafold.runtime.front_ends.engine

    if "://" in location:
        import durafold.runtime.server.ledger  # noqa: F401
    for machine in MACHINES:
        _ = machine._revision, machine._edition, machine._revision_by_files
    chance = random.Random(kills)
    fronts = itertools.cycle(map(Front, ("blocking", "trio", "asyncio")))
    for number in range(int(kills)):
        alarm, bell = os.pipe()
        is_within_a_step = number % 4 == 0
        fate = chance.randint(1, 16), None if is_within_a_step else bell
        pid = fork(location, ledger, next(fronts), script(), *fate)
        os.close(bell)
        if os.read(alarm, 1):
            time.sleep(chance.random() * 0.008)  # So that it falls on any part of a commit.
            os.kill(pid, signal.SIGKILL)
        os.close(alarm)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
    # One more than were acknowledged, since that start may have been committed.
    orders = sum(it.get("sent") == "Start" for it in read_ledger(ledger)) + 1
    pid = fork(location, ledger, next(fronts), script(max(orders, len(FATES))))
    assert os.waitpid(pid, 0)[1] == 0


if __name__ == "__main__":
    main(*sys.argv[1:])
