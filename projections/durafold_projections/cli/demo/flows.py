"""The scene in which a flow is killed after it has charged a card, and before it hears so."""

from durafold_projections.cli.demo.stage import Stage

# calls.txt is the services' own record. With "hang", the bank takes the money and never answers.
_SHOP = """\
import sys, threading
from durafold import Attempt
from durafold.blocking import open_engine
from durafold.flows import Run, flow, step

def call(attempt, what):
    with open("calls.txt", "a") as calls:
        calls.write(f"{attempt.idempotency_key} {what}\\n")

@step
def reserve(attempt: Attempt, item: str) -> None:
    call(attempt, f"reserve {item}")

@step
def charge(attempt: Attempt, cents: int) -> None:
    call(attempt, "charge")
    if "hang" in sys.argv:
        threading.Event().wait(60)

@step
def ship(attempt: Attempt) -> str:
    call(attempt, "ship")
    return "parcel 1"

@flow
async def checkout(run: Run, items: list[str], cents: int) -> str:
    await run.all([reserve(item) for item in items])
    await charge(cents)
    return await ship()

with open_engine(".durafold", [checkout], handlers=checkout.steps) as engine:
    engine.send(checkout, "ada", checkout.start(["tea", "jam"], 1200))
    engine.wait(checkout, "ada", lambda state: state.done)
"""


def play(stage: Stage) -> None:
    (stage.folder / "durafold.toml").touch()
    (stage.folder / "shop.py").write_text(_SHOP)
    (record := stage.folder / "calls.txt").touch()
    stage.heading("A flow is killed after the bank has taken the money, and before it answers.")
    stage.show(_SHOP[_SHOP.index("@flow") : _SHOP.index("\nwith open_engine")])
    with stage.start("shop.py", "hang", is_script=True) as doomed:
        stage.until("the charge", lambda: "charge\n" in record.read_text())
        stage.kill(doomed.pid)
    summary = stage.read("why", "ada").partition("\n")[0]
    stage.check("for the step charge(" in summary, f"`durafold why ada` says: {summary}")

    stage.heading("Run the program again. The flow goes on from that line.")
    with stage.start("shop.py", is_script=True) as again:
        stage.until("the flow's end", lambda: again.poll() is not None)
    stage.run("list", "checkout")
    calls = [line.split(" ", 1) for line in record.read_text().splitlines()]
    others = sorted(what for _, what in calls if what != "charge")
    stage.check(others == ["reserve jam", "reserve tea", "ship"], "each other step ran once")
    keys = [key for key, what in calls if what == "charge"]
    is_one = len(keys) == 2 and keys[0] == keys[1]
    stage.check(is_one, "the charge was sent again with the same key, so the bank takes it once")
