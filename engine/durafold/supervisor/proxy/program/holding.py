"""The owner's descriptor of the listening socket."""

import contextlib
import errno
import os
import socket
from typing import NoReturn

import trio

from durafold.supervisor.proxy import listeners
from durafold.supervisor.proxy.program.fleet import pauses


class CannotListen(Exception):
    """Its text is safe for the event log."""


class Holding:
    def __init__(self, epoch: int) -> None:
        self._epoch = epoch
        self._address: str | None = None
        self._listener: socket.socket | None = None
        self._turn = trio.Lock()

    async def obtain(
        self, address: str, mode: int, former: str | None, port: int | None
    ) -> int | None:
        """The port. `former` is the address that was listened on last, at `port`."""
        async with self._turn:
            if self._listener is None or self._address != address:
                try:
                    listener = await trio.to_thread.run_sync(_obtain, address, mode, former, port)
                except OSError as error:
                    raise CannotListen(_explain(address, error)) from None
                self._close()
                self._address, self._listener = address, listener
            if address.startswith(listeners.UNIX):
                with contextlib.suppress(OSError):
                    os.chmod(address.removeprefix(listeners.UNIX), mode)
            return listeners.port_of(self._listener)

    async def share(self, keeper: str) -> NoReturn:
        """Sees to it that the keeper has the listener, however often it is restarted."""
        waits = pauses()
        while True:
            with contextlib.suppress(OSError), await self._deposit(keeper) as connection:
                await trio.lowlevel.wait_readable(connection)
                waits = pauses()
            await trio.sleep(next(waits))

    async def give_up(self, address: str) -> None:
        async with self._turn:
            self._close()
        with contextlib.suppress(OSError):
            (await self._deposit(listeners.GUARDIAN)).close()
        listeners.tidy(address)

    async def _deposit(self, keeper: str) -> socket.socket:
        listener = self._listener and self._listener.dup()
        with listener or contextlib.nullcontext():
            return await trio.to_thread.run_sync(
                listeners.deposit, keeper, self._address, listener, self._epoch
            )

    def _close(self) -> None:
        if self._listener:
            self._listener.close()
        self._address = self._listener = None


def _obtain(address: str, mode: int, former: str | None, port: int | None) -> socket.socket:
    if listener := listeners.borrow(address):
        return listener
    ours = listeners.borrow(former) if former and port and address.endswith(f":{port}") else None
    if ours is None:
        return listeners.bind(address, mode, port if former == address else None)
    if ours.getsockname()[:2] == listeners.split(address):  # What port 0 gave is now spelled out.
        return ours
    # As from 127.0.0.1:80 to 0.0.0.0:80: the two can't listen at once.
    with ours:
        ours.shutdown(socket.SHUT_RD)
        try:
            return listeners.bind(address, mode, None)
        except OSError:
            ours.listen(listeners.BACKLOG)
            raise


def _explain(address: str, error: OSError) -> str:
    advice = {
        errno.EADDRINUSE: ": stop the program that has it, or change `[proxy] listen`",
        errno.EADDRNOTAVAIL: ": give `[proxy] listen` an address of this machine",
    }
    return (
        f"the proxy can't listen on {address}: {error.strerror}{advice.get(error.errno or 0, '')}"
    )
