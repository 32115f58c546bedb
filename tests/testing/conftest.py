import pytest
from hypothesis.internal.conjecture.providers import HypothesisProvider


@pytest.fixture(autouse=True)
def draws_depend_only_on_the_seed(monkeypatch):
    """Hypothesis mixes in constants from whatever modules earlier tests happen to have imported."""
    monkeypatch.setattr(HypothesisProvider, "_maybe_draw_constant", lambda *_, **__: None)
