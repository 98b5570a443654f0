"""The client of an OpenAI-compatible chat endpoint, which the teacher and the built-in agent share."""
