"""A run's config: its keys (`schema`), YAML files (`parsing`), defaults (`resolve`) and old formats (`migrations`).

Nothing here imports torch until it has to, so that `--help` and a mistyped key are answered at once.
"""
