"""Numbers about a position table. `cells` is always the table without its prefix rows, as `[*grid, D]`."""
