"""`logs`: captured output."""
