"""What a type checker makes of flows."""

import re
import subprocess
import sys

import pytest

from tests.support.programs import REPOSITORY

CHECKOUT = REPOSITORY / "fixtures/examples/checkout.py"
MISTAKES = """

@step(timeout=1)
async def weigh(attempt: Attempt, item: str) -> float:
    return 1.0


@flow
async def mistaken(run: Run) -> float:
    await charge("12")  # Wrong.
    await weigh()  # Wrong.
    refund("p")  # Wrong.
    await refund(await weigh("tea"))  # Wrong.
    await checkout(1)  # Wrong.
    print((await run.receive(Approve, timeout=1)).by)  # Wrong.
    print((await run.receive(Approve)).by, (await checkout(1, ())).upper())
    return await run.race(weigh("tea"), run.sleep(1)) or sum(await run.all([weigh("tea")]))


with open_engine("data", [checkout, mistaken], handlers=[*checkout.steps, weigh]) as other:
    other.send(checkout, "k", checkout.start("12", ()))  # Wrong.
    other.state(mistaken, "k").result.upper()  # Wrong.
"""


@pytest.mark.thorough
def test_mypy_passes_the_example_and_finds_each_mistake(tmp_path):
    (file := tmp_path / "mistakes.py").write_text(text := CHECKOUT.read_text() + MISTAKES)
    command = [sys.executable, "-m", "mypy", "--strict", file]
    said = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True).stdout
    wrong = {n for n, line in enumerate(text.splitlines(), 1) if line.endswith("# Wrong.")}
    assert set(map(int, re.findall(r"mistakes.py:(\d+): error", said))) == wrong, said
