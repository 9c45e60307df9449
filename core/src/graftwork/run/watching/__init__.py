"""What shows a run as it goes: progress, trackers and callbacks."""
