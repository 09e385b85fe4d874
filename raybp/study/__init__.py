"""The scheduling lab: a simulated network, comparisons of schedules, and their report."""

from raybp.runtime.simulated import SimulatedCluster
from raybp.study.comparison import Study
from raybp.study.records import Setting, StudyRun
from raybp.study.standings import Standing

__all__ = ["Setting", "SimulatedCluster", "Standing", "Study", "StudyRun"]
