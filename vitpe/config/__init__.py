"""From a source's recipe, files and flags to one checked config. Importing it needs no torch."""
