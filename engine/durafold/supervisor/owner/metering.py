"""The answer to `meter`: what this owner has committed, and how long the disk took."""

from durafold import Engine
from durafold.runtime.commit.meter import BOUNDS
from durafold.supervisor.control.protocol import Status


def read(engine: Engine) -> Status:
    meter = engine._ledger.meter
    with engine._view.lock:
        return {
            "commits": meter.commits,
            "seconds": meter.seconds,
            "bounds": list(BOUNDS),
            "buckets": list(meter.buckets),
        }
