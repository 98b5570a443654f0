"""The stop hook, its clients, and the brief."""
