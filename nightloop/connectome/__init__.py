"""Wiring diagrams: from published files to one checked graph file."""
