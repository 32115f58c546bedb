"""A log's events and states, at any point, and as text."""
