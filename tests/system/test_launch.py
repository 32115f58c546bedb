import pytest

from durafold.system.launch import SHELL, Launcher, Place, without_shell_in_between
from durafold.system.specs import Spec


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
        *("A=1 a", "$PROGRAM", "! a", "-a", "2>log a", "a # it's\nb 'c", "a # \\\nb"),
        *("exec a", "exit 3", "echo 'a\\n'", ". ./script", "ulimit -n"),
    ],
)
def test_any_other_line_is_left_as_it_is(line):
    assert without_shell_in_between(line) == line


def test_only_durafolds_own_references_are_filled_in_and_none_for_a_shell_or_a_job():
    def argv(written, **place):
        spec = Spec(written, "/", {"SECRET": "s3cret"})
        return Launcher(64, "socket").orders(spec, Place(port=80, **place))["argv"]

    written = ["a", ":${PORT}", "$PORT", "${SECRET}", "${DURAFOLD_DB}"]
    assert argv(written) == ["a", ":80", *written[2:]]
    assert argv(written, verbatim=True) == written
    assert argv([*SHELL, "echo '${PORT}'"]) == [*SHELL, "echo '${PORT}'"]
