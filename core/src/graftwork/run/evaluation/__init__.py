"""Held-out loss, and the rewards of what a model generates, in a run and outside one."""
