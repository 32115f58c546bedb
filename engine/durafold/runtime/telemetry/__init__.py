"""Traces, metrics and the fields of log records. Only otel.py and gauges.py need OpenTelemetry."""
