"""Readies a server's table for an engine's machines.

A commit needs its machines to be *live*: the table has all their events, and from then on only
commits write their rows. One that is not, as after a migration, an import or the loss of the table,
is first filled from the log, as in a folder. Nobody can commit to it meanwhile, and the filling
goes on from where a killed process has left it.
"""

import logging
import threading

from durafold.core.machine import AnyMachine
from durafold.log.server import Server
from durafold.log.table import opening, schema
from durafold.log.table.cache import Cache
from durafold.log.table.database import TableDamaged, TableLost
from durafold.log.table.live import LiveCache
from durafold.log.table.reading import Reading, Seat, Survey
from durafold.log.table.saving import save
from durafold.log.table.writing import Writing

log = logging.getLogger("durafold")


def open_live(
    server: Server,
    machines: list[AnyMachine],
    every_effect: bool,
    limit: float,
    lock: threading.RLock,
    now: int,
) -> LiveCache:
    reading = Reading(server.database)
    if not _has_all(survey := _survey(server, reading), machines, every_effect):
        lacking = [it for it in machines if not _is_live(survey, it.name)]
        _fill(Cache(server, lacking, every_effect, True, limit), server, now)
        survey = reading.survey()
        if not all(_is_live(survey, it.name) for it in machines):
            raise TableLost("the table of instances was deleted while it was being filled")
    cache = LiveCache(server, machines, every_effect, limit, lock)
    for name in survey.names if every_effect else ():
        if name not in cache.shelves and _is_live(survey, name):
            cache.shelve(name, None, 0)
    base, lineage, writing = server.base(), server.read_revisions(), Writing(server.database)
    entering = []
    for shelf in cache.shelves.values():
        if shelf.machine is not None:
            shelf.digest = opening.edition_of(shelf.machine, base, lineage)
            if survey.edition(id := survey.machines[shelf.name].id, shelf.digest) is None:
                entering += writing.enter_edition(id, shelf.digest, now)
    if entering:
        server.database.write(entering)
        survey = reading.survey()
    for shelf in cache.shelves.values():
        listing = survey.machines.get(shelf.name)
        edition = listing and survey.edition(listing.id, shelf.digest)
        if listing is None or (shelf.machine and not edition):
            raise TableLost("the table of instances was deleted while it was being filled")
        shelf.seat = Seat(listing.id, edition.id if edition else 0)
    return cache


def _survey(server: Server, reading: Reading) -> Survey:
    try:
        return reading.survey()
    except TableDamaged as error:
        log.warning("%s", error)
        server.database.discard()
        return reading.survey()


def _is_live(survey: Survey, name: str) -> bool:
    return name in survey.machines and survey.machines[name].is_live


def _has_all(survey: Survey, machines: list[AnyMachine], every_effect: bool) -> bool:
    names = [it.name for it in machines]
    if every_effect:
        names += survey.names or [""]  # Until one is live, nobody knows which there are.
    return all(_is_live(survey, it) for it in names)


def _fill(cache: Cache, server: Server, now: int) -> None:
    opening.read_on(cache, opening.begin(cache, server.reader, now, short_log=0), now)
    save(cache, now)
    for shelf in cache.shelves.values():
        assert shelf.seat is not None
        server.go_live(shelf.name, shelf.seat, cache.reading.facts(shelf.seat, 0, schema.OWES))
