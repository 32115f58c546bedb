"""Text and JSON for terminals and pipes."""
