"""Leave a machine searching overnight for a better language model."""
