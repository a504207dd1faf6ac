"""Where the numerics run, in what portions, and whether compiled."""
