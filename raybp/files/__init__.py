"""Reads and writes files, locally or at a URI. It knows nothing of models."""
