"""The one way in: where a model lives, and how names, arrays, DataFrames and files become a request."""
