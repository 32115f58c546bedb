"""Alerts, to a webhook or a command. An owner imports none of this unless it has an alert."""
