"""The verbs, with an owner that does not know all of their arguments."""

import contextlib
from types import SimpleNamespace

import pytest

from durafold import Refused
from durafold_projections.cli import lifecycle


def test_an_argument_that_the_owner_does_not_know_is_answered_with_how_to_upgrade(monkeypatch):
    def ask(verb, **arguments):
        raise Refused("bad_request", f"{verb}: Object contains unknown field `all`")

    monkeypatch.setattr(lifecycle, "open_client", lambda *_: SimpleNamespace(ask=ask))
    monkeypatch.setattr(lifecycle.hold_ups, "told", lambda *_: contextlib.nullcontext())
    with pytest.raises(Refused, match=r"too old .* `durafold up -d` upgrades it"):
        lifecycle.stop.main(["--all"], standalone_mode=False)
