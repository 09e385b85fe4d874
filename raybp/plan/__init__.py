"""From a model and a query to a message graph, its cost and its partition. Nothing here passes messages."""
