import sys
import types

import pytest

from tests.support.programs import hear, program

SOURCE = """
import enum, functools, re, datetime
from durafold import *
import tests_settings as settings
RATE = 2
TABLE = {"a": (1, frozenset({"x", "y"}))}
WORD = re.compile("old")
class Colour(enum.Enum):
    RED = "red"
class Rules:
    def __init__(self): self.floor = 7
    @staticmethod
    def bonus(): return 11
RULES = Rules()
class Inner(State):
    depth: int = 13
class S(State):
    n: int = 0
    inner: Inner = Inner()
    @property
    def doubled(self): return self.n * 17
class C(Command): pass
class E(Event):
    extra: int = 19
@functools.cache
def helper(n): return n + 23
def decide(state, command: C, ctx): return [E(29)]
def make(step):
    def evolve(state, event: E):
        WORD, Colour, TABLE, RULES
        return S(helper(state.n) * RATE + step + settings.OFFSET + sum(i for i in (31,)))
    return evolve
machine = Machine("m", S, decide, make(37), version=41)
"""


HIDDEN = """
import collections, functools, types
from durafold import *
PROXY, SPACE = types.MappingProxyType({"a": 43}), types.SimpleNamespace(step=47)
QUEUE = collections.deque([53])
class Rules:
    _TABLE = {"a": 59}
    @staticmethod
    def _step(): return 61
    @property
    def _size(self): return 67
    @functools.cached_property
    def weight(self): return 71
class S(State): pass
class C(Command): pass
class E(Event): pass
def decide(state, command: C, ctx): return []
def evolve(state, event: E):
    from tests_settings import OFFSET
    return PROXY, SPACE, QUEUE, Rules, OFFSET
machine = Machine("m", S, decide, evolve)
"""


@pytest.mark.parametrize("old", ["43", "47", "53", "59", "61", "67", "71", "an import"])
def test_private_members_other_containers_and_local_imports_count(monkeypatch, old):
    changed = fingerprint(monkeypatch, HIDDEN.replace(old, "0"), offset=int(old == "an import"))
    assert changed != fingerprint(monkeypatch, HIDDEN) == fingerprint(monkeypatch, HIDDEN)


def fingerprint(monkeypatch, source=SOURCE, offset=0):
    settings = types.ModuleType("tests_settings")
    settings.OFFSET = offset
    monkeypatch.setitem(sys.modules, "tests_settings", settings)
    exec(source, namespace := {"__name__": "an_app"})
    return namespace["machine"]._fingerprint


@pytest.mark.parametrize(
    "old",
    ["RATE = 2", '"y"', '"old"', '"red"', "= 7", "11", "13", "17", "19", "23", "31", "37", "41"],
)
def test_a_change_in_anything_that_evolve_reaches_changes_the_reducer_version(monkeypatch, old):
    new = old[:-1] + ('s"' if old.endswith('"') else "0")
    assert fingerprint(monkeypatch) != fingerprint(monkeypatch, SOURCE.replace(old, new))


def test_a_constant_of_another_module_counts(monkeypatch):
    assert fingerprint(monkeypatch) != fingerprint(monkeypatch, offset=1)


def test_decide_and_the_layout_of_the_file_do_not_count(monkeypatch):
    changed = "# a comment\n\n" + SOURCE.replace("29", "30")
    assert fingerprint(monkeypatch) == fingerprint(monkeypatch, changed)


def test_every_process_finds_the_same_version():
    code = "from durafold.supervisor.builtin import *; say(*(m._fingerprint for m in MACHINES))"
    with program(code) as one, program(code) as other:
        assert hear(one) == hear(other) != ""
