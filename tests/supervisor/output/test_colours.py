"""A child's own colours reach a terminal, and nothing else does."""

import re

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from durafold_projections.cli import logs as command
from durafold_projections.logs.colours import readable
from durafold_projections.terminal import plain

RESET = "\x1b[0m"


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("\x1b[1;31mred\x1b[0m\tx\r", "\x1b[1;31mred\x1b[0m\tx"),
        ("\x1b[38;5;8mgrey\r\x1b[0m", "\x1b[38;5;8mgrey\x1b[0m"),
        ("\x1b[48;2;5;8;255;1mleft open", "\x1b[48;2;5;8;255;1mleft open\x1b[0m"),
        ("\x1b[38:2::1:2:3mx\x1b[39m", "\x1b[38:2::1:2:3mx\x1b[39m\x1b[0m"),
        ("\x1b[01;31m\x1b[Kgrep\x1b[m\x1b[K", "\x1b[01;31mgrep\x1b[0m"),
        ("\x1b[32mtput\x1b(B\x1b[m", "\x1b[32mtput\x1b[0m"),
        ("\x1b]8;;http://a.example\x1b\\link\x1b]8;;\x1b\\", "link"),
        ("\x1b[8mhidden\x1b[5;32;11m!\x1b[38;8m", "hidden\x1b[32m!\x1b[0m"),
        ("\x1b[2J\x1b]0;t\x07\x9b31m\rx\x1b[>4;2m", r"\x1b[2J\x1b]0;t\x07\x9b31m\rx\x1b[>4;2m"),
    ],
)
def test_colours_pass_and_other_escapes_do_not(written, shown):
    assert readable(written, colour=True) == shown
    assert readable(written, colour=False) == re.sub(r"\x1b\[[\d;:]*m", "", shown)


@given(st.lists(st.sampled_from([*"\x1b[];:m8K\r\x07\x9b0(B", "\x1b[", "\x1b[31m", "\x1b[38;5"])))
def test_no_line_leaves_anything_but_colours_or_leaves_one_on(pieces):
    shown = readable("".join(pieces), colour=True)
    assert re.sub(r"\x1b\[[\d;:]+m", "", shown).isprintable()
    assert re.findall(r"\x1b\[[\d;:]+m", shown)[-1:] in ([], [RESET])


def test_logs_shows_them_on_a_terminal_and_keeps_them_out_of_the_next_line(site, monkeypatch):
    def logs():
        return CliRunner().invoke(command.logs, ["--data-dir", str(site.folder), "web"]).stdout

    site.write(b"\x1b[31mone\ntwo\n")
    assert logs() == "one\ntwo\n"
    monkeypatch.setattr(command, "wants_colour", lambda: True)
    assert logs() == f"\x1b[31mone{RESET}\ntwo\n"


def test_joined_emoji_and_persian_stay_whole_and_stray_joiners_show():
    scotland = "\U0001f3f4\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f"
    for text in ("\U0001f469\u200d\U0001f4bb", "\u0645\u06cc\u200c\u0631\u0648\u0645", scotland):
        assert plain(f"{text}\n") == f"{text}\\n"
    assert plain("a\u200db\u202e\u200c\U000e0067") == r"a\u200db\u202e\u200c\U000e0067"
