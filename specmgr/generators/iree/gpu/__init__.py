"""The spaces of IREE's GPU pipelines, in a module for each kind of op."""
