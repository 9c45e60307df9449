"""Makes graftwork-suite depend on the packages in this repository, without asking an index.

From a checkout, its wheel depends on each package by its folder. From the sdist, as under
`python -m build`, it depends on them by version, and their wheels are built beside its own.
"""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.builders.wheel import WheelBuilder
from hatchling.metadata.plugin.interface import MetadataHookInterface


def members(root: str, *patterns: str) -> dict[Path, dict[str, Any]]:
    """Each package's folder and its [project] table."""
    files = [
        f for pattern in patterns for f in sorted(Path(root).glob(f"{pattern}/pyproject.toml"))
    ]
    return {f.parent: tomllib.loads(f.read_text(encoding="utf-8"))["project"] for f in files}


class Dependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        def by_folder(*patterns: str) -> list[str]:
            found = members(self.root, *patterns)
            return [f"{project['name']} @ {folder.as_uri()}" for folder, project in found.items()]

        metadata["dependencies"] = by_folder("core", "plugins/*")
        metadata["optional-dependencies"] = {"contrib": by_folder("contrib/*")}


class Distributions(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        found = members(self.root, "core", "plugins/*", "contrib/*")
        if self.target_name == "sdist":  # whose metadata the wheel built from it inherits
            pins = {
                project["name"]: f"{project['name']}=={project['version']}"
                for project in found.values()
            }
            core = self.metadata.core
            for requirements in (core.dependencies, *core.optional_dependencies.values()):
                requirements[:] = [pins[line.partition("@")[0].strip()] for line in requirements]
        elif Path(self.root, "PKG-INFO").exists():
            for folder in found:
                list(
                    WheelBuilder(str(folder)).build(directory=self.directory, versions=["standard"])
                )
