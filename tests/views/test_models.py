"""The views show a pydantic model as it is stored, and `send` has it validated."""

import json

import pytest

pytest.importorskip("pydantic")

from durafold.blocking import open_engine
from tests.support.shop import Order, pay, purchase, shop
from tests.support.viewing import call

APP = ("--app", "tests.support.shop:shop", "--app", "tests.support.shop:purchase")
ORDER = {"customer": "Ada", "payment": {"kind": "card", "lastFour": "4242"}}


def test_a_model_is_sent_as_json_and_shown_by_its_fields(tmp_path):
    data, page = tmp_path / "data", tmp_path / "page.html"
    with open_engine(data, [shop, purchase], handlers=[pay]) as engine:
        engine.send(purchase, "p", purchase.start(Order(**ORDER)))
        engine.wait(purchase, "p", lambda run: run.done)
    command = json.dumps({"order": ORDER, "login": {"password": "hunter2"}})
    views = [("send", "shop", "k", "Place", command, *APP), ("tail",), ("replay", *APP)]
    for view in (*views, ("why", "shop", "k", *APP), ("why", "purchase", "p")):
        said = call(data, *view).out
        assert '"last_four":"4242"' in said
        assert "$exact" not in said
        assert "hunter2" not in said
    call(data, "verify", *APP)
    call(data, "replay", *APP, "--html", page)
    assert page.exists()
    said = call(data, "send", "shop", "k", "Place", '{"order": {"customer": 1}}', *APP, status=2)
    assert "Input should be a valid string" in said.err


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "word"), [("shop", "Placed"), ("purchase", "pay")])
def test_a_machine_with_models_has_a_graph(tmp_path, name, word):
    assert word in call(tmp_path, "graph", name, *APP).out
