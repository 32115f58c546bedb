import subprocess

import pytest

from durafold.supervisor.process import launch
from durafold.supervisor.process.launch import SHELL, Launcher, Place, without_shell_in_between
from durafold.supervisor.process.specs import Spec


@pytest.mark.parametrize(
    "line",
    [
        "python3 app.py",
        "./serve --port $PORT --name=${NAME:-x} >> log 2>&1\n",
        """python3 -c "import a; a.b('|')" 'x && y' z\\;""",
        "gunicorn \\\n  app:app",
    ],
)
def test_the_shell_makes_way_for_one_program(line):
    assert without_shell_in_between(line) == f"exec {line}"


@pytest.mark.parametrize(
    "line",
    [
        *("a; b", "a && b", "a | b", "a &", "a\nb", "(a)", "a 'open", "a $(b)", 'a "`b`"'),
        *("A=1", "$PROGRAM", "! a", "-a", "2>log a", "a # it's\nb 'c", "a # \\\nb"),
        *("exec a", "exit 3", "echo 'a\\n'", ". ./script", "ulimit -n"),
        *("A=1 \na", "A=${B:-c d e} a", 'A="${B:-"c d e"}" a', "A=$(b) a", "A=1 exec a"),
        *("cd a; b", "cd a && b && c", "cd a && b &", "cd a || b"),
    ],
)
def test_any_other_line_is_left_as_it_is(line):
    assert without_shell_in_between(line) == line


@pytest.mark.parametrize(
    "preamble", ["A='1 2' ", 'B= A="${NONE}1 2" PATH=/x:${PATH} ', "cd / && A=1' '2 "]
)
def test_the_shell_makes_way_after_a_cd_and_after_variables(preamble):
    line = without_shell_in_between(f"{preamble}sh -c 'echo $$ $A'")
    with subprocess.Popen([*SHELL, line], stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout.read() == f"{child.pid} 1 2\n"


def test_only_durafolds_own_references_are_filled_in_and_none_for_a_shell_or_a_job():
    def argv(written, **place):
        spec = Spec(written, "/", {"SECRET": "s3cret"})
        return Launcher(64, "socket").orders(spec, Place(port=80, **place))["argv"]

    written = ["a", ":${PORT}", "$PORT", "${SECRET}", "${DURAFOLD_DB}"]
    assert argv(written) == ["a", ":80", *written[2:]]
    assert argv(written, verbatim=True) == written
    assert argv([*SHELL, "echo '${PORT}'"]) == [*SHELL, "echo '${PORT}'"]


def test_no_pattern_has_a_possessive_group_which_the_python_of_debian_12_gets_wrong():
    patterns = launch._ONE_PROGRAM.pattern + launch._PREAMBLE.pattern
    assert ")*+" not in patterns and ")++" not in patterns
