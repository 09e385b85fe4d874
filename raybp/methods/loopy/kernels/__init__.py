"""The compiled arithmetic of loopy propagation."""
