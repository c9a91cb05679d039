"""Generators offer the candidates for a dispatch."""
