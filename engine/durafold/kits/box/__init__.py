"""One cloud sandbox for each owner: never created twice, never lost track of."""
