"""Read IR through the MLIR bindings."""
