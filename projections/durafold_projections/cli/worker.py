"""`durafold worker`."""

import asyncio
import functools
import os
import signal
import sys
from typing import Any

import click

from durafold import UsageError, aio, blocking
from durafold_projections.cli.apps import load_declared, load_listed, set_up_django
from durafold_projections.cli.options import location_options, resolve_data_dir
from durafold_projections.terminal import plain

_STOPS = (signal.SIGTERM, signal.SIGINT)


@click.command()
@click.option(
    "--app",
    "apps",
    metavar="MODULE:ATTR",
    multiple=True,
    required=True,
    help="Your declared engine, or a list of machines and handlers.",
)
@location_options
def worker(apps: tuple[str, ...], config_file: str | None, data_dir: str | None) -> None:
    """Run your handlers, timers and reactions until SIGTERM or Ctrl-C.

    It then lets the running handlers finish. A second signal ends it at once.

    A list's async handlers run under asyncio. For a declared engine, --data-dir replaces its
    location. If DJANGO_SETTINGS_MODULE is set, Django is set up first. It exits with an error if
    the engine can't open or go on.
    """
    sys.path.insert(0, os.getcwd())
    set_up_django()
    locate = functools.partial(resolve_data_dir, config_file, data_dir)
    if (engine := load_declared(apps)) is None:
        machines, handlers = load_listed(apps)
        engine = aio.declare_engine(locate(), machines, handlers=handlers)
    options = engine._as_a_worker(None if (config_file, data_dir) == (None, None) else locate())
    if not options.served:
        raise UsageError(
            f"--app {' '.join(apps)}: there is nothing to run. Give the machines' handlers too, "
            "in the declared engine or in the list"
        )
    where = getattr(options.place, "root", None) or repr(options.place)
    asyncio.run(_work(engine, f"running {', '.join(sorted(options.served))} on {where}"))


async def _work(engine: Any, greeting: str) -> None:
    async def call(method: Any) -> None:
        await (asyncio.to_thread(method) if isinstance(engine, blocking.Engine) else method())

    async def serve() -> None:
        await call(engine.open)
        click.echo(f"durafold: {plain(greeting)}", err=True)
        await call(engine.failed)

    def stop() -> None:
        for number in _STOPS:
            signal.signal(number, signal.SIG_DFL)
        serving.cancel()
        click.echo("durafold: stopping, once the running handlers have finished", err=True)

    loop, serving = asyncio.get_running_loop(), asyncio.create_task(serve())
    for number in _STOPS:
        loop.add_signal_handler(number, stop)
    try:
        await asyncio.wait([serving])
    finally:
        await call(engine.close)
    if not serving.cancelled():
        serving.result()
