"""The explorer: ipywidgets wiring over an immutable plan."""
