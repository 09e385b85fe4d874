"""A factor graph cut into shards, from memory or from a store, for methods that run on the graph itself."""
