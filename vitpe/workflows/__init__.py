"""One file per job: load, run, write the output folder."""
