"""Helpers that know nothing about models or datasets, and that every other package may import.

- `settings` merges config overrides and validates them against a dataclass. Start here.
- `hardware` chooses the device and precision, and launches a job's processes. `distributed` has their collective
  operations, and `host` their share of the CPU cores and memory.
- `atomic` writes files that survive a crash, and `run_folder` locks and describes an output folder.
- `private_paths` keeps the user's paths out of files that they share.
- `console` sets up logging and progress bars, and `global_state` restores torch's settings after a job.
- `signals` handles Ctrl-C and SIGTERM, and `image_record` is a model's record of the images that it has met.
"""
