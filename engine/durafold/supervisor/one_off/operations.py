"""The owner's side of a one-off: it says how to run it, and keeps its lease."""

import contextlib

import trio

from durafold import DiskFull, Engine, Refused
from durafold.cleanup import AcquireFailed, Hold, Release, Resource, process_tree
from durafold.kits.cleanup.model import cleanup
from durafold.os.processes import holders
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.plan import canonical
from durafold.supervisor.one_off.choosing import choose
from durafold.supervisor.one_off.leases import PREFIX, RELEASE_FOLDER
from durafold.supervisor.one_off.requests import EndRequest, Request, RunRequest
from durafold.supervisor.process.launch import Launcher
from durafold.supervisor.process.model import process
from durafold.supervisor.release.model import KEY, release

_PATIENCE = 1.0


async def perform(engine: Engine, launcher: Launcher, request: Request, cause: str) -> Status:
    if isinstance(request, EndRequest):
        return await _end(engine, request, cause)
    try:
        return await _begin(engine, launcher, request, cause)
    except Refused as refusal:
        host = canonical(request.name.removeprefix("instance@"))
        if refusal.code == "unknown_process" and host in engine.states(instance):
            why = "whose database may be parked or moved at any time: name a [process]"
            raise Refused(refusal.code, f"{host} is an instance, {why}") from None
        raise


async def _begin(engine: Engine, launcher: Launcher, request: RunRequest, cause: str) -> Status:
    if request.realm != holders.here():
        advice = "run it in the supervisor's container, as with `docker exec`"
        raise Refused("bad_request", f"this is another pid namespace than durafold's: {advice}")
    if (holder := holders.name_of(request.keeper)) is None:
        raise AcquireFailed(f"there is no process {request.keeper}")
    resources = [process_tree(request.pid)]
    used, orders = choose(
        request.name, engine.states(process), engine.state(release, KEY), launcher
    )
    if used:
        resources.append(Resource(RELEASE_FOLDER, used.path, used.id))
    scope = f"{PREFIX}{request.name}+{request.pid}"
    lease = str(holders.parse(resources[0].identity).start_ticks)
    with contextlib.suppress(DiskFull):  # The command may be the one that makes room.
        await engine.send(cleanup, scope, Hold(lease, tuple(resources), holder), cause=cause)
    return {"orders": orders, "scope": scope, "lease": lease}


async def _end(engine: Engine, request: EndRequest, cause: str) -> Status:
    scope, lease = request.scope, request.lease
    if not scope.startswith(PREFIX):
        raise Refused("bad_request", "run.end: give the scope that `run` has answered")
    await engine.send(cleanup, scope, Release(lease), cause=f"{cause}: status {request.status}")
    with trio.move_on_after(_PATIENCE):
        await engine.wait(cleanup, scope, lambda state: state.lease(lease) is None)
    return {}
