"""The explorer: ipywidgets panels that show a session, and the edits that they make to it."""
