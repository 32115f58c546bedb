"""Carries out `maintenance`. A page is a file named by its digest, which the log refers to."""

import contextlib
import hashlib
import os

import trio

from durafold import Engine, Reader, Refused
from durafold.os import files
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.plan import canonical
from durafold.supervisor.proxy import status
from durafold.supervisor.proxy.model import ALL, KEY, BeginMaintenance, EndMaintenance, proxy
from durafold.supervisor.proxy.program import PAGES
from durafold.supervisor.proxy.requests import MOST_PAGE_BYTES, MaintenanceRequest
from durafold.supervisor.proxy.traffic import Traffic
from durafold.supervisor.release.model import KEY as RELEASES
from durafold.supervisor.release.model import release
from durafold.supervisor.spelling import nearest

_PATIENCE = 10.0
_turn = trio.Lock()
"""So that no page is deleted between its being written and the commit that names it."""


async def perform(
    engine: Engine, traffic: Traffic, request: MaintenanceRequest, cause: str
) -> Status:
    def choose(reader: Reader) -> BeginMaintenance | EndMaintenance:
        names = _resolve(reader, request)
        if request.on:
            known = status.stored_routes(reader.state(release, RELEASES))
            routes = {name: known[name] for name in names if name in known}
            return BeginMaintenance(names or (ALL,), request.retry_after, page, routes)
        return EndMaintenance(names)

    async with _turn:
        try:
            page = await trio.to_thread.run_sync(_store_page, request)
            await engine.read_and_send(proxy, KEY, choose, command_id=request.id, cause=cause)
        finally:
            _drop_unused_pages(engine)
    with trio.move_on_after(_PATIENCE):
        await traffic.all_in_force()
        return {"maintenance": status.maintenance(engine.state(proxy, KEY))}
    raise Refused(
        "proxy_failed",
        f"the change is recorded, but the proxy has not answered for {_PATIENCE:.0f} s. "
        "It takes effect once the proxy does: see `durafold status`",
    )


def _resolve(reader: Reader, request: MaintenanceRequest) -> tuple[str, ...]:
    """What is in maintenance can be taken out of it, even if the config no longer has it."""
    known = set(status.routes(reader.state(release, RELEASES)))
    known |= set() if request.on else reader.state(proxy, KEY).maintenance.keys() - {ALL}
    names = set()
    for name in request.names:
        if name in known:
            names.add(name)
        elif (host := canonical(name)) in known or (host and reader.state(instance, host).setup):
            names.add(host)
        else:
            advice = f". Did you mean {near!r}?" if (near := nearest(name, known)) else ""
            why = f"{name!r} is neither a proxied process nor the host of an instance{advice}"
            raise Refused("unknown_process", why)
    return tuple(sorted(names))


def _store_page(request: MaintenanceRequest) -> str | None:
    if not request.on or request.page is None:
        return None
    data = request.page.encode(errors="replace")
    if len(data) > MOST_PAGE_BYTES:
        raise Refused("bad_request", f"a page may have at most {MOST_PAGE_BYTES >> 10} KiB")
    name = f"{hashlib.blake2b(data, digest_size=12).hexdigest()}.{request.page_type}"
    files.write_file(f"{PAGES}/{name}", data, durable=True)
    return name


def _drop_unused_pages(engine: Engine) -> None:
    used = {it.page for it in engine.state(proxy, KEY).maintenance.values()}
    with contextlib.suppress(OSError):
        for name in set(os.listdir(PAGES)) - used:
            os.unlink(f"{PAGES}/{name}")
