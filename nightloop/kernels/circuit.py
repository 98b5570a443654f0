"""A connectome's response to its drives."""
