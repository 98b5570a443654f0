"""The engine, and the Ray workers that run its trials."""
