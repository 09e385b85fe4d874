"""The scheduling lab: a simulated network, comparisons of schedules, and their report."""
