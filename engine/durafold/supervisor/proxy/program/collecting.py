"""A request's body from its first byte to its last, while no backend has heard of the request.

Its backend is chosen when it is whole, so a deploy or a restart need not wait for it. But a backend
that is being stopped with none to follow it does wait, and then gets the request though its route
has gone.
"""

from durafold.supervisor.proxy.program import heads
from durafold.supervisor.proxy.program.backends import Backend
from durafold.supervisor.proxy.program.heads import CHUNKED, Malformed
from durafold.supervisor.proxy.program.router import Lane
from durafold.supervisor.proxy.program.routes import DEFAULT, Route
from durafold.supervisor.proxy.program.site import Site
from durafold.supervisor.proxy.program.spool import DiskFailed, OverBudget, Spool

_KEPT_FOR = 5.0
"""Once the owner has not asked for this long, the backend's address may be another program's."""


class Collector:
    def __init__(self, site: Site, request: heads.Request, forwarded: bytes) -> None:
        self.forwarded = forwarded
        self.is_over = False
        self.spool: Spool | None = None
        """None if the whole body has come in one piece, as most do."""
        self._site = site
        self._request = request
        self._lane: Lane | None = None
        self._route: Route | None = None
        """The last one of its lane that had a backend."""
        self._kept_until = 0.0

    def follow(self, lane: Lane) -> None:
        self._lane = lane
        if lane.route.backends and self._site.loop.now > self._kept_until:
            self._route = lane.route

    def keep_for_backend(self, address: str) -> bool:
        """Asked of the default route's last backends. The first to ask gets the request."""
        lane, now = self._lane, self._site.loop.now
        if lane is None or lane.name != DEFAULT or self._route is None:
            return False
        if now > self._kept_until:
            self._route = Route((address,), lane.route.group)
        return self._keep(self._route.backends == (address,))

    def keep_for_group(self, group: str) -> bool:
        """A release that drains has been followed by another. An instance that drains has not."""
        is_instance = self._lane is not None and self._lane.name != DEFAULT
        return self._keep(is_instance and self._route is not None and self._route.group == group)

    def _keep(self, is_meant: bool) -> bool:
        if is_meant:
            self._kept_until = self._site.loop.now + _KEPT_FOR
        return is_meant

    def kept_for(self) -> Lane | None:
        """A lane to the backend that is waiting for this request, if one is."""
        loop = self._site.loop
        if loop.now > self._kept_until or not (self._lane and self._route):
            return None
        lane = Lane(self._lane.name, loop.now)
        lane.route, lane.backends = self._route, [Backend(loop, self._route.backends[0])]
        lane.backends[0].retire()
        return lane

    def take(self, piece: bytes, is_last: bool) -> bool:
        """Whether to go on collecting. Raises `Malformed` if the request is to be refused."""
        request, spool, most = self._request, self.spool, self._site.settings.max_collected_body
        size = len(piece) + (spool.size if spool else 0)
        if size > most:
            raise Malformed(f"a body of over {most} bytes must come with a Content-Length", 413)
        if is_last:
            if spool:
                spool.add_last(piece)
            if request.length == CHUNKED:
                heads.give_length(request, size)
            return False
        if self._lane:
            self.follow(self._lane)
        if not piece:
            return True
        spool = self.spool = spool or Spool(self._site.budget, request.length)
        try:
            spool.add(piece)
        except OverBudget:
            # To stream it instead would let enough slow clients tie up the backend after all.
            raise Malformed("too many uploads are under way: try again later", 503) from None
        except DiskFailed:
            if request.length == CHUNKED:
                reason = "there is no room on the disk for a body without a Content-Length"
                raise Malformed(reason, 507) from None
            spool.add_last(piece)
            return False
        return True
