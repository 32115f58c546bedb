"""What mypy and pyright make of machines."""

import re
import subprocess
import sys

import pytest

from tests.support.programs import REPOSITORY

PROGRAM = """
from durafold import (
    Attempt, Command, Context, Effect, Event, Handler, Machine, Reaction, Reader, Send, State, Tell,
    replace,
)
from durafold.blocking import open_engine
from durafold.flows import Cancel, Run, flow
from durafold.reading import read
from durafold.testing import Model, World

class Count(State):
    number: int = 0
class Note(State):
    text: str = ""
class Add(Command): pass
class Reset(Command): pass
class Write(Command): pass
class Changed(Event):
    by: int
    why: str
class Ring(Effect): pass

def count(state: Count, command: Add | Reset, ctx: Context) -> list[Changed]: return []
def note(state: Note, command: Write, ctx: Context) -> list[Changed]: return []
def noted(state: Note, event: Changed) -> Note: return state
def counted(state: Count, event: Changed) -> Count:
    replace(state, numbr=1)  # Wrong.
    replace(state, number="1")  # Wrong.
    replace(state, number=1).text  # Wrong.
    replace(event, bye=1)  # Wrong for mypy.
    return replace(state, number=replace(event, by=1).by)

def ring(effect: Ring, attempt: Attempt) -> Add: return Add()
async def ring_later(effect: Ring, attempt: Attempt) -> Reset: return Reset()
def react(effect: Ring, reader: Reader) -> Add | None: return None

@flow
async def plain(run: Run) -> int: return 1
@flow(receives=[Add])
async def adding(run: Run) -> None: pass
@flow(name="both", receives=[Add, Reset])
async def both(run: Run) -> None: pass
class Rename(Command): name: str
@flow(receives=[Add, Rename])
async def unlike(run: Run) -> None: pass

counter = Machine("counter", Count, count, counted)
notes = Machine("notes", Note, note, noted)
machines = [counter, notes]
functions = [ring, ring_later]
handlers = [ring, Handler(ring_later), Reaction(react)]
read("data", machines)
Model(machines, World(0, handlers))
open_engine("data", machines, handlers=functions)
with open_engine("data", machines, handlers=handlers) as engine:
    engine.send(counter, "k", Add()).state.number
    engine.send_all([Send(counter, "k", Reset()), Send(notes, "k", Write())])
    Tell(notes, "k", Write(), then=Add())
    engine.send(counter, "k", Write())  # Wrong.
    engine.send(notes, "k", Add())  # Wrong.
    Send(counter, "k", Write())  # Wrong.
    Tell(counter, "k", Write(), then=Add())  # Wrong.
    engine.send(plain, "k", plain.start()).state.result + 1
    engine.send(plain, "k", Cancel())
    engine.send(adding, "k", Add())
    engine.send_all([Send(both, "k", Reset()), Send(both, "k", both.start())])
    engine.send(unlike, "k", Rename("a"))
    engine.send(plain, "k", Add())  # Wrong.
    engine.send(adding, "k", Reset())  # Wrong.
    engine.send(both, "k", Write())  # Wrong for pyright.
"""
OPTIONS = {"mypy": ["--strict"], "pyright": ["--pythonpath", sys.executable]}


@pytest.mark.thorough
@pytest.mark.parametrize("checker", OPTIONS)
def test_a_checker_finds_each_mistake_and_accepts_plain_lists(tmp_path, monkeypatch, checker):
    pytest.importorskip(checker)
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # Or it asks PyPI for its version.
    (file := tmp_path / "mistakes.py").write_text(PROGRAM)
    command = [sys.executable, "-m", checker, *OPTIONS[checker], file]
    said = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True).stdout
    endings = ("# Wrong.", f"# Wrong for {checker}.")
    wrong = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith(endings)}
    found = re.findall(r"mistakes.py:(\d+):(?:\d+ -)? error", said)
    assert set(map(int, found)) == wrong, said
