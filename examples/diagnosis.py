"""A diagnosis: each finding revises the chance of flu, and one cause explains another away."""

from pathlib import Path

import raybp

engine = raybp.Engine(raybp.load(Path(__file__).with_name("clinic.bif")))

findings: dict[str, str] = {}
for variable, state in [("Season", "winter"), ("Cough", "yes"), ("Fever", "mild"), ("Cold", "yes")]:
    findings[variable] = state
    flu = engine.marginals(["Flu"], evidence=findings)["Flu"]["yes"]
    print(f"after {variable}={state}: P(flu) = {flu:.3f}")

best = engine.most_probable(evidence={"Cough": "yes", "Fever": "high"})
print(f"The likeliest story behind a cough and a high fever, with probability {best.probability:.3f}:")
print(best.assignment)
