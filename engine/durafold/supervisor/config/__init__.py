"""Finds, reads and checks a durafold.toml or a Procfile. Each subject reads its own table."""
