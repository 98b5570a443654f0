"""Training text from a larger model, through any OpenAI-compatible API."""
