"""The steps of `tune`, one to a file."""
