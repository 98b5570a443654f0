"""Corpora, the trainer and the score."""
