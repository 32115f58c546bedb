"""Projections whose result shows a skipped or a repeated event, and machines with faults."""

import sqlite3

from durafold import Machine, State
from durafold.projections import Projection
from tests.support.machines import Journal, Written, decide_journal, evolve_journal, journal


def collect(lines, record):
    lines.append(record.event.line)
    return lines


def seed(lines, key, state):
    return [*lines, *state.lines]


def count(counts, record):
    counts[record.key] = counts.get(record.key, 0) + 1
    return counts


def insert(db, record):
    db.execute("INSERT INTO lines VALUES (?, ?)", (record.seq, record.event.line))
    return db


def choke(lines, record):
    return [*lines, 1 / (record.event.line != "two")]


RESET = "DROP TABLE IF EXISTS lines; CREATE TABLE lines (seq, line DEFAULT ';') -- no key"

lines = Projection("lines", list[str], collect, [journal])
seeded = Projection("lines", list[str], collect, [journal], seed=seed)
counts = Projection("counts", dict[str, int], count, [journal])
table = Projection("table", sqlite3.Connection, insert, [journal])
choking = Projection("choking", list[float], choke, [journal])


class Pages(State):
    lines: list[str] = []  # noqa: RUF012


def spoil(state, event: Written):
    state.lines.append(event.line)
    if event.line == "two":
        raise KeyError(event.line)
    return state


def forget(state, event: Written):
    return None if event.line == "two" else evolve_journal(state, event)


def is_even(state):
    return len(state.lines) % 2 == 0


raising = Machine("journal", Pages, decide_journal, spoil)
forgetful = Machine("journal", Journal, decide_journal, forget)
paired = Machine("journal", Journal, decide_journal, evolve_journal, invariants=[is_even])
