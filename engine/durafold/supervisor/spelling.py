"""Guesses what a mistyped name was meant to be."""

from collections.abc import Iterable

_LONGEST = 200
"""Comparing takes time by the square of a word's length."""


def nearest(word: str, choices: Iterable[str]) -> str | None:
    import difflib

    spelled = {choice.lower().replace("-", "_"): choice for choice in choices}
    near = difflib.get_close_matches(word[:_LONGEST].lower().replace("-", "_"), spelled, n=1)
    return spelled[near[0]] if near else None
