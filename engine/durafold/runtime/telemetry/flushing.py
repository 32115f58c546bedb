"""Has OpenTelemetry export what it holds, for a process that is about to skip `atexit`."""

import contextlib
import sys
import threading
import time

_FLUSH_SECONDS = 3.0
_GETTERS = {
    "opentelemetry.trace": "get_tracer_provider",
    "opentelemetry.metrics": "get_meter_provider",
    "opentelemetry._logs": "get_logger_provider",
}


def flush_providers() -> None:
    """In threads, since an exporter may ignore the timeout that it is given."""
    deadline, threads = time.monotonic() + _FLUSH_SECONDS, []
    for module, getter in _GETTERS.items():
        # It is not imported, or has no SDK, or no thread can start. None may hold up the end.
        with contextlib.suppress(Exception):
            flush = getattr(sys.modules[module], getter)().force_flush
            thread = threading.Thread(target=flush, name="durafold flush", daemon=True)
            thread.start()
            threads.append(thread)
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
