"""IREE's compiler: its bindings, its names and syntax, and its known faults."""
