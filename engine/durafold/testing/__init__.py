"""Check any machine under every crash."""
