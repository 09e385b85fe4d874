"""The scheduling lab: a simulated network, comparisons of schedules, and their report."""

from raybp.study.comparison import Study
from raybp.study.records import Setting, StudyRun
from raybp.study.simulation import SimulatedCluster
from raybp.study.standings import Standing

__all__ = ["Setting", "SimulatedCluster", "Standing", "Study", "StudyRun"]
