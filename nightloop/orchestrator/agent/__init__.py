"""The built-in agent: a process beside the engine, which asks a model for ideas and submits them."""
