"""`vitpe inspect`: statistics, plots and a verdict on what a position embedding has learned.

Start with `inspect` in `inspect.py`, which reads a source's tables. `profile.py` measures each with the functions of
`statistics.py`, and `summary.py` and `plots.py` present the result.

Throughout, `cells` is a table without its prefix rows, shaped `[*grid, D]`. A sequence's grid has one axis.
"""
