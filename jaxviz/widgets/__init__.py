"""The explorer: ipywidgets panels that show a session, and the edits that they make to it.

`explorer.py` puts the panels together. `session.py` holds the state, and `controls.py` redraws the
panels after each action. Only `forecast.py` and `step_tabs.py` need `jaxviz.steps` to be imported.
"""
