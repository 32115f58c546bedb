"""The commit path: gather requests, decide, append and apply."""
