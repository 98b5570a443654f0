"""The commands: each parses, calls and prints. Heavy libraries are imported only by those that need them."""
