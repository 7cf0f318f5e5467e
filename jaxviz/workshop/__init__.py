"""The exercises, and the names that the notebooks import."""
