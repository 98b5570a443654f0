"""A trained model behind a web chat and an OpenAI-compatible API, for this machine alone."""
