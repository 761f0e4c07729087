"""A sweep's report: what is printed, report.html, results.json and the CSV files.

Start with `results.Results`, which users are given. `summary` has the scores by size and method, in the terminal and as
plots, and `mistakes` has the parts on each class and each image. The page's template is vitpe/report/sweep.html.jinja.
"""
