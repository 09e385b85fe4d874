"""When `auto` runs loopy propagation, and for how long."""
