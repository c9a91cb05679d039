"""The steps of `tune`. `run.py` takes them in order, and `pipeline/` comes first with `--pipeline`."""
