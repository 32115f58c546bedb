"""An instance's database: Litestream, the local copy, and the stores of its replica."""
