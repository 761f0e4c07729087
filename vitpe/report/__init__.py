"""What the reports of evaluation, training, adaptation and `inspect` share.

`page` has the HTML pages and the plots in them, and `text` has CSV files and terminal tables. The Jinja templates of
every report and model card are in this folder. Each report's own content lives in the package of its feature.
"""
