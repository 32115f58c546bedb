"""Removes the copies of the runtime that nothing runs from, and nothing would be restarted from."""

from typing import NoReturn

import trio

from durafold import Engine
from durafold.supervisor import presence
from durafold.supervisor.guardian.link import GuardianLink
from durafold.supervisor.owner import launching
from durafold.supervisor.owner.model import KEY, Authority, is_fenced, owner
from durafold.supervisor.owner.runtimes import copies
from durafold.supervisor.process import specs
from durafold.supervisor.process.model import process
from durafold.supervisor.proxy import model as proxies

_PERIOD = 2.0


async def prune_runtimes(engine: Engine, link: GuardianLink, authority: Authority) -> NoReturn:
    # Until then, the guardian may have orders to bring back an owner of another runtime.
    await link.connection()
    if not presence.holder(".", "candidate"):
        launching.forget_earlier(authority)
    while True:
        for path in copies.others():
            if not is_fenced(engine.state(owner, KEY)) and not may_restart_a_proxy(engine, path):
                await trio.to_thread.run_sync(copies.prune, path)
        await trio.sleep(_PERIOD)


def may_restart_a_proxy(engine: Engine, copy: str) -> bool:
    """One that has just been killed holds no lock on its copy of the runtime."""
    keys = engine.state(proxies.proxy, proxies.KEY).keys
    digests = (engine.state(process, key).spec for key in keys)
    argvs = (spec.argv for it in digests if it and (spec := specs.load(it)))
    return any(word.startswith(f"{copy}/") for argv in argvs for word in argv)
