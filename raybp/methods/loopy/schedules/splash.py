"""Grow a small tree around the largest residual, and pass to its root and back (Gonzalez et al., 2009)."""

from raybp.methods.loopy.schedules.residual import Residual


class Splash(Residual):
    factors_per_splash = 16
