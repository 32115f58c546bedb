import re

from tests.docs import debugging
from tests.support.programs import contents
from tests.views.support import SHOP


def test_the_guides_commands_print_what_it_says():
    text, before = debugging.PAGE.read_text(), contents(SHOP)
    assert len(debugging.EXAMPLE.findall(text)) == text.count("```console") == 5
    assert debugging.page() == text, f"run `{debugging.COMMAND}`"
    assert contents(SHOP) == before


def test_the_recording_names_no_folder():
    paths = re.compile(rb"""[\s"'=]/[\w.-]+/""")
    assert [it for it, data in contents(SHOP).items() if paths.search(data)] == []
