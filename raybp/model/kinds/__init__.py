"""The built-in factor kinds. Users import them from raybp.kinds."""
