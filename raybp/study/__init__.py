"""The scheduling lab: a simulated network, comparisons of schedules, and their report."""

from raybp.runtime.simulated import SimulatedCluster
from raybp.study.calibration import calibrate, measure_network
from raybp.study.comparison import Study
from raybp.study.records import StudyRun, StudySetting
from raybp.study.results import StudyResults
from raybp.study.saved import load
from raybp.study.standings import Standing

__all__ = [
    "SimulatedCluster",
    "Standing",
    "Study",
    "StudyResults",
    "StudyRun",
    "StudySetting",
    "calibrate",
    "load",
    "measure_network",
]
