"""`nox -s surface`"""

import argparse
import sys

import workspace

from surface import declared, snapshots

parser = argparse.ArgumentParser("nox -s surface --", description="Record the public surface.")
parser.add_argument("names", nargs="*", metavar="NAME", help="core or a plugin's folder; else all")
parser.add_argument(
    "--unreleased", action="store_true", help="record breaks too: what they break was not released"
)
arguments = parser.parse_args()
chosen = workspace.select(arguments.names, workspace.packages().values())
surfaces = {snapshots.path_of(package): declared.describe(package) for package in chosen}
sys.exit(snapshots.record(surfaces, unreleased=arguments.unreleased))
