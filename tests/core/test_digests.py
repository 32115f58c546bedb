"""What counts as other code: for cached states, and for a machine's revision."""

import shutil
import subprocess
import sys
import textwrap

import pytest

from tests.support.programs import ENVIRONMENT, REPOSITORY

APP = """
import dataclasses, functools, importlib, logging, os, re, string, collections, operator
import rules
from durafold import *

class Account(State):
    balance: int = 0
class Fill(Command): pass
class Deposited(Event): amount: int
class Refunded(Event): amount: int
class Tell(Effect): pass

{definitions}

def decide(state, command: Fill, ctx):
    return [Deposited(100), Refunded(10)]
def evolve(state, event: Deposited | Refunded):
    return Account(state.balance + {expression})
def pending(state) -> list[Tell]:
    return [Tell()] if state.balance > 1000 else []
def tell(effect: Tell, attempt):
    return "handled"
account = Machine("account", Account, decide, evolve, pending)
if __name__ == "__main__":
    print(account._fingerprint, account._revision, account._revision_by_files)
"""

EDITS = {
    "an entry of a dispatch table": (
        "def up(n): return n\ndef down(n): return -n\n"
        "TABLE = {Deposited: up, Refunded: <down|up>, 0: down}",
        "TABLE[type(event)](event.amount)",
    ),
    "a field of a dataclass with slots": (
        "@dataclasses.dataclass(frozen=True, slots=True)\nclass Fee: n: int\nFEE = Fee(<1|2>)",
        "FEE.n",
    ),
    "two constants that swap": ("A, B = <1, 2|2, 1>", "A - B"),
    "the nesting of a list": ("PARTS = <[[1], [2, 3]]|[[1, 2], [3]]>", "sum(PARTS[0])"),
    "a bound method of a dict": ("RATE = {'a': <1|2>}.get", "RATE('a')"),
    "a long pattern": ("WORD = re.compile('a' * 300 + '<b|c>')", "len(WORD.pattern)"),
    "a template": ("TEXT = string.Template('<a|b>')", "len(TEXT.template)"),
    "a defaultdict's factory": ("D = collections.defaultdict(lambda: <1|2>)", "D.get(0, 0)"),
    "an item getter": ("PICK = operator.itemgetter(<0|1>)", "PICK((1, 2))"),
    "an attribute of a function": ("def f(): pass\nf.rate = <1|2>", "f.rate"),
    "a method that is looked up by name": (
        "class On:\n    def Deposited(self): return <1|2>\n    def Refunded(self): return 0",
        "getattr(On(), type(event).__name__)()",
    ),
    "a function that is looked up by name": (
        "def on_Deposited(): return <1|2>\ndef on_Refunded(): return 0",
        "globals()['on_' + type(event).__name__]()",
    ),
    "a single dispatch": (
        "@functools.singledispatch\ndef of(e): return 0\n"
        "@of.register\ndef _(e: Refunded): return <1|2>",
        "of(event)",
    ),
    "a decorated helper": (
        "def twice(f):\n    return lambda: 2 * f()\n@twice\ndef fee(): return <1|2>",
        "fee()",
    ),
}
IN_ANOTHER_MODULE = {
    "by attribute": "rules.fee()",
    "by name": "getattr(rules, 'f' + 'e' * len('ab'))()",
    "handed to a helper": "(lambda module: module.fee())(rules)",
}


def digests(folder, definitions="", expression="event.amount", rules="", edit=None, **how):
    folder.mkdir(exist_ok=True)
    source = APP.replace("{definitions}", definitions).replace("{expression}", expression)
    (folder / "app.py").write_text(source.replace(*edit) if edit else source)
    (folder / "rules.py").write_text(rules)
    return run(folder, **how)


def run(folder, python=sys.executable, arguments=("app.py",), environment=ENVIRONMENT):
    argv = [python, "-B", *arguments]
    return subprocess.check_output(argv, cwd=folder, text=True, env=environment).split()


def both(text):
    start, _, rest = text.partition("<")
    choices, _, end = rest.rpartition(">")
    return [start + it + end for it in choices.split("|")]


@pytest.mark.thorough
@pytest.mark.parametrize(("definitions", "expression"), EDITS.values(), ids=EDITS)
def test_an_edit_that_evolve_reaches_changes_every_digest(tmp_path, definitions, expression):
    old, new = (digests(tmp_path, it, expression) for it in both(definitions))
    assert [one != other for one, other in zip(old, new, strict=True)] == [True] * 3


@pytest.mark.thorough
@pytest.mark.parametrize("expression", IN_ANOTHER_MODULE.values(), ids=IN_ANOTHER_MODULE)
def test_an_edit_in_another_module_changes_every_digest(tmp_path, expression):
    old, new = (digests(tmp_path, "", expression, it) for it in both("def fee(): return <1|2>"))
    assert [one != other for one, other in zip(old, new, strict=True)] == [True] * 3


def test_an_edit_in_a_module_that_is_imported_by_name_discards_cached_states(tmp_path):
    def digest(fee):
        (tmp_path / "later.py").write_text(f"FEE = {fee}")
        return digests(tmp_path, "", "importlib.import_module('later').FEE")[0]

    assert digest(1) == digest(1) != digest(2)


def test_a_library_counts_for_cached_states_and_not_for_the_revision(tmp_path):
    (site := tmp_path / "site-packages").mkdir()
    environment = ENVIRONMENT | {"PYTHONPATH": f"{site}:{REPOSITORY}"}
    found = []
    for fee in (1, 2):
        (site / "tariffs.py").write_text(f"def fee(): return {fee}")
        found.append(
            digests(tmp_path / "app", "import tariffs", "tariffs.fee()", environment=environment)
        )
    assert found[0][0] != found[1][0] and found[0][1:] == found[1][1:]


@pytest.mark.parametrize(
    ("edit", "counts"),
    [
        (("Deposited(100)", "Deposited(5)"), True),
        (("> 1000", "> 5"), True),
        (('"handled"', "1"), False),
    ],
    ids=["decide", "pending", "a handler"],
)
def test_the_revision_covers_the_rules_and_no_handler(tmp_path, edit, counts):
    old, new = digests(tmp_path), digests(tmp_path, edit=edit)
    assert old[0] == new[0] and (old[1] != new[1]) == counts


AMBIENT = textwrap.dedent("""
    HERE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "x")
    MEMO, log = {}, logging.getLogger(__name__)
    class Settings:
        def __init__(self): self.fee = 1
    settings = Settings()
    settings.pid = os.getpid()
    def fee(n):
        log.debug("%s", HERE)
        MEMO[n] = settings.fee
        return MEMO[n]
    fee(os.getpid())
""")


def test_two_programs_that_import_one_machine_have_one_revision(tmp_path):
    """Whatever its module is called, wherever it is, and whatever else they have done."""
    script = digests(tmp_path / "one", AMBIENT, "fee(1)")
    shutil.copytree(tmp_path / "one", tmp_path / "other")
    show = "from app import account as it; print('', it._revision, it._revision_by_files)"
    assert run(tmp_path / "other", arguments=("-c", show)) == script[1:]


def test_the_digests_are_of_the_code_as_it_was_imported(tmp_path):
    before = digests(tmp_path)
    show = (
        "from app import account as it; open('app.py', 'w').write('# The next release.');"
        "print(it._fingerprint, it._revision, it._revision_by_files or 'none')"
    )
    assert run(tmp_path, arguments=("-c", show)) == [*before[:2], "none"]


def number(folder, *flags, **variables):
    opening = (
        "from app import account; from durafold.blocking import open_engine\n"
        "with open_engine('data', [account]) as it: print(it._ledger.ranks.numbers['account'])"
    )
    [found] = run(folder, arguments=(*flags, "-c", opening), environment=ENVIRONMENT | variables)
    return int(found)


def test_bytecode_of_another_kind_is_the_same_revision(tmp_path):
    definitions = "def fee():\n    'Words.'\n    assert True is not None\n    return 1"
    plain = digests(tmp_path, definitions, "fee()")
    assert plain[1] != run(tmp_path, arguments=("-OO", "app.py"))[1]
    assert number(tmp_path) == number(tmp_path, "-OO") == 1


@pytest.mark.thorough
def test_a_setting_that_differs_between_processes_makes_no_other_revision(tmp_path):
    """Or workers would wait for ever for the "newer code" of a web process."""

    def deploy(fee, **edit):
        settings = f"import os\nROLE, FEE = os.environ.get('ROLE', ''), {fee}"
        digests(tmp_path, "from rules import FEE, ROLE", "FEE + 0 * len(ROLE)", settings, **edit)
        return [number(tmp_path, ROLE=role) for role in ("worker", "web")]

    assert deploy(1) == deploy(1, edit=('"handled"', "None")) == [1, 1]
    assert deploy(2) == [2, 2]
    assert deploy(1) == [1, 1]


MODEL_EDITS = {
    "a default": "class Fee(BaseModel):\n    n: int = <1|2>",
    "a factory": "class Fee(BaseModel):\n    n: int = Field(default_factory=lambda: <1|2>)",
    "a validator": "class Fee(BaseModel):\n    n: int = 0\n    @field_validator('n')\n"
    "    def check(cls, n): return n + <1|2>",
    "a validator in an annotation": "class Fee(BaseModel):\n"
    "    n: list[Annotated[int, AfterValidator(lambda n: n + <1|2>)]] = []",
    "a setting": "class Fee(BaseModel, str_to_lower=<True|False>):\n    n: int = 0",
}


@pytest.mark.thorough
@pytest.mark.parametrize("edit", MODEL_EDITS.values(), ids=MODEL_EDITS)
def test_an_edit_of_a_model_changes_every_digest_and_nothing_else_does(tmp_path, edit):
    pytest.importorskip("pydantic")
    imports = "from typing import Annotated\n"
    imports += "from pydantic import AfterValidator, BaseModel, Field, field_validator\n"
    old, new = (digests(tmp_path, imports + it, "Fee().n") for it in both(edit))
    assert [one != other for one, other in zip(old, new, strict=True)] == [True] * 3
    assert run(tmp_path) == new
