"""A run from start to end.

Read `entry`, `roles`, `preparation`, `setup`, `loop`, `step_source` and `gradient`, in that order.
An online step's groups come from `online/collector.py`.
"""
