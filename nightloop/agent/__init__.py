"""What the built-in agent says to a model, and how it reads the reply. orchestrator/agent runs its rounds."""
