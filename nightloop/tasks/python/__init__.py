"""The task of a search over a Python function. It is a command whose program stays warm from trial to trial."""
