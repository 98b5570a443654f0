"""Writes a trained model as a folder that transformers loads, and that needs no nightloop."""
