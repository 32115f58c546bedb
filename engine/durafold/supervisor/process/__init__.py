"""One supervised process, across all its generations."""
