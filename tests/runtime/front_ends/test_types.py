"""What a type checker makes of opening and declaring an engine."""

import re
import subprocess
import sys

import pytest

from tests.support.programs import REPOSITORY

PROGRAM = """
import durafold
from durafold import Attempt, Command, Effect, Event, Handler, Machine, State, aio, blocking

class Lamp(State):
    is_on: bool = False
class Door(State): ...
class Blink(Effect): ...

def blink(effect: Blink, attempt: Attempt) -> None: ...
async def ring(effect: Effect, attempt: Attempt, engine: aio.Engine) -> None: ...
def make(kind: type[Lamp]) -> Machine[Lamp, Command, Event]: raise NotImplementedError
door: Machine[Door, Command, Event]

lamp = make(Lamp)
machines, handlers = [lamp, door], [blink, ring, Handler(blink)]
durafold.open_engine("data", machines, handlers=handlers)
aio.open_engine("data", machines, handlers=handlers)
blocking.open_engine("data", machines, handlers=handlers)
aio.declare_engine(lambda: "data", machines, handlers=handlers)
engine: blocking.Engine = blocking.declare_engine("data", machines, handlers=handlers)
blocking.declare_engine("data", machines).state(lamp, "a").is_off  # Wrong.
blocking.declare_engine("data", lamp)  # Wrong.
blocking.declare_engine("data", machines, handlers=blink)  # Wrong.
blocking.declare_engine("data", machines, thread=1)  # Wrong.
"""


@pytest.mark.thorough
def test_mypy_accepts_plain_lists_of_machines_and_handlers(tmp_path):
    (file := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", file]
    said = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True).stdout
    wrong = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# Wrong.")}
    assert set(map(int, re.findall(r"program.py:(\d+): error", said))) == wrong, said
