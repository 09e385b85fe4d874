"""The tree f1(a,b) f2(b,c,d) f3(c) f4(d,e) f5(d), with a Ray actor per variable and factor.

Each actor sends to a neighbour once it has heard from all the others. Messages print as they go.
"""

import raybp

graph = raybp.FactorGraph()
for name in "abcde":
    graph.add_variable(name, 2)
graph.add_factor(["a", "b"], [[3, 1], [1, 2]], name="f1")
graph.add_factor(["b", "c", "d"], [[[4, 1], [2, 2]], [[1, 3], [1, 5]]], name="f2")
graph.add_factor(["c"], [1, 3], name="f3")
graph.add_factor(["d", "e"], [[2, 1], [1, 4]], name="f4")
graph.add_factor(["d"], [2, 1], name="f5")


def show(progress: raybp.Progress) -> None:
    for message in progress.messages:
        print(f"actor {message.shard}: {message}", flush=True)


with raybp.Cluster() as cluster:
    engine = raybp.Engine(
        graph, schedule="dataflow", cluster=cluster, actor_per_node=True, trace="messages", callback=show
    )
    post = engine.marginals()

print(post)
print(f"{post.stats.actors} actors")
