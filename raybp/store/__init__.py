"""Models and results in parts, on a folder or an object store. No process needs to hold more than its share.

Stored variables are numbered so that each part holds a range of them. Each factor lies in the part of one of
its variables, its anchor. Any range of variables, with the factors anchored there, can thus be a shard.
"""
