"""Whether an engine has to do with OpenTelemetry at all."""

import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from durafold.runtime.telemetry.otel import Telemetry


def find_telemetry() -> "Telemetry | None":
    """An application that has not imported OpenTelemetry has no provider, and pays nothing."""
    disabled = os.environ.get("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "").split(",")
    is_imported = any(map(sys.modules.get, ("opentelemetry.trace", "opentelemetry.metrics")))
    if not is_imported or "durafold" in map(str.strip, disabled):
        return None
    from durafold.runtime.telemetry.otel import Telemetry

    return Telemetry()
