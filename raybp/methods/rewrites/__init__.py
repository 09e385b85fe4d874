"""Changes to a model that keep its answers. Each can put a solution back in the original's terms."""
