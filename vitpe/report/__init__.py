"""Terminal tables, plots, files and the HTML page, from plain result objects."""
