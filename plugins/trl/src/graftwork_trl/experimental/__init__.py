"""The paths from which scripts import the trainers of `trl.experimental`."""
