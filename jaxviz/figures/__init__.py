"""Records in; plotly figures, HTML and text out. Start at `renderers.py`, which lists them all.

`step.py`, `listing.py` and `candidates.py` show the results of steps, and are imported only when
one is shown. The other files belong to the core, and import nothing from `jaxviz.steps`.
"""
