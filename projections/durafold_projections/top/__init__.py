"""`top` and `metrics`: how a log and its supervisor are doing now."""
