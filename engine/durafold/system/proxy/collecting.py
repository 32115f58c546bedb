"""What is done with each piece of a request's body that is collected before it is sent."""

from durafold.system.proxy import heads
from durafold.system.proxy.heads import CHUNKED, Malformed
from durafold.system.proxy.site import Site
from durafold.system.proxy.spool import DiskFailed, OverBudget, Spool


class Collector:
    __slots__ = ("_request", "_site", "forwarded", "spool")

    def __init__(self, site: Site, request: heads.Request, forwarded: bytes) -> None:
        self.forwarded = forwarded
        self.spool: Spool | None = None
        """None if the whole body has come in one piece, as most do."""
        self._site = site
        self._request = request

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
