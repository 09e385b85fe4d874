"""Inference methods, a folder each. `base` says what a method is, and `auto` lists them and chooses."""
