"""The public surface of each package, which is recorded and may only grow.

A surface maps the name of each public thing to facts about it. `python` and `declared` find them,
`rules` says which changes are breaks, and `snapshots` reads and writes the records.
"""
