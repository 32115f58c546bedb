"""The words.py of each built-in machine."""

import importlib
import importlib.util
import string
import subprocess
import sys

import pytest

from durafold.supervisor.builtin import MACHINES
from durafold.supervisor.words import WORDS


def test_every_built_in_machine_has_words():
    assert set(WORDS) == set(MACHINES)


@pytest.mark.parametrize("machine", WORDS, ids=lambda it: it.name)
def test_the_words_for_a_built_in_machine_fit_its_events_and_effects(machine):
    words = WORDS[machine]
    assert set(words.timers) <= {it.__stored_name__ for it in machine.commands}
    for phrases, classes in ((words.events, machine.events), (words.effects, machine.effects)):
        fields = {it.__stored_name__: it.__struct_fields__ for it in classes}
        assert set(phrases) <= set(fields)
        for name, phrase in phrases.items():
            parts = string.Formatter().parse(phrase) if isinstance(phrase, str) else ()
            assert {it[1].partition("[")[0] for it in parts if it[1]} <= set(fields[name]), name


@pytest.mark.parametrize("machine", WORDS, ids=lambda it: it.name)
def test_the_words_have_the_reactions_of_their_folder(machine):
    name = type(WORDS[machine]).__module__.replace(".words", ".reactions")
    module = importlib.util.find_spec(name) and importlib.import_module(name)
    reactions = getattr(module, "REACTIONS", None) or getattr(module, "reactions", list)()
    expected = {cls for it in reactions for cls in it._effects if cls in machine.effects}
    assert {cls for it in WORDS[machine].reactions() for cls in it._effects} == expected


def test_the_owner_imports_no_words():
    code = "import sys, durafold.supervisor.owner.__main__, durafold.supervisor.owner.serving\n"
    code += "print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in modules if name.startswith("durafold.") and ".words" in name] == []
