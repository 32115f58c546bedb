"""An established WebSocket: bytes are copied both ways until either side has had enough."""

import math
from collections.abc import Collection

from durafold.supervisor.proxy.program.loop import Stream
from durafold.supervisor.proxy.program.router import Lane
from durafold.supervisor.proxy.program.site import LINGER, Activity, Site


class Tunnel:
    def __init__(
        self, site: Site, client: Stream, backend: Stream, lane: Lane | None, group: str | None
    ) -> None:
        self.deadline = math.inf
        self.lane = lane
        self.group = group
        self._site = site
        self._streams = (client, backend)
        site.connections.add(self)
        self._join(client, backend)
        self._join(backend, client)

    def _join(self, source: Stream, sink: Stream) -> None:
        def on_data(data: bytes) -> None:
            if data:
                sink.send(data)
            flow()

        def flow() -> None:
            if source.ended or sink.ended:
                self.deadline = self._site.loop.now + LINGER
            if sink.broken and sink.ended and not source.unsent:
                self.close()
            elif sink.unsent:
                source.pause()
            elif source.ended:
                sink.end()
                if sink.ended and not source.unsent:
                    self.close()
            elif source.paused:
                source.resume()

        source.on_data, sink.on_drained, source.on_fault = on_data, flow, self.close
        flow()

    def activity(self) -> Activity:
        return "websockets"

    def awaits(self, backend: str, last_of: Collection[str]) -> bool:
        return False

    def holds_up(self, group: str) -> bool:
        return self.group == group

    def between_requests(self) -> None:
        return None

    def close(self) -> None:
        self._site.connections.discard(self)
        if self.lane:
            self.lane.used_at = self._site.loop.now
        for stream in self._streams:
            stream.close()

    cut = time_out = close
