"""Proposers: functions of a history, a saved state and a seed, with no I/O."""
