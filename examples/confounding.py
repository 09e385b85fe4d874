"""Seeing is not doing: a drug that helps everyone looks harmful, because the sickest patients get it."""

import raybp

net = raybp.BayesianNetwork()
net.add_variable("Severity", ["mild", "severe"])
net.add_variable("Drug", ["no", "yes"])
net.add_variable("Recovered", ["no", "yes"])
net.add_table("Severity", [0.5, 0.5])
net.add_table("Drug", [[0.9, 0.1], [0.1, 0.9]], parents=["Severity"])
net.add_table("Recovered", [[[0.2, 0.8], [0.1, 0.9]], [[0.7, 0.3], [0.5, 0.5]]], parents=["Severity", "Drug"])

engine = raybp.Engine(net)
for drug in net.states("Drug"):
    seen = engine.marginals(evidence={"Drug": drug})["Recovered"]["yes"]
    done = engine.marginals(do={"Drug": drug})["Recovered"]["yes"]
    print(f"P(recovered | Drug={drug}) = {seen:.2f}    P(recovered | do(Drug={drug})) = {done:.2f}")
