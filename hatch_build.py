"""Makes graftwork-suite depend on the packages in this repository, without asking an index.

From a checkout, its wheel depends on each package by its folder. From the sdist, as under
`python -m build`, it depends on them by version, and their wheels are built beside its own.
"""

import re
import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.builders.wheel import WheelBuilder
from hatchling.metadata.plugin.interface import MetadataHookInterface


def members(root: str) -> dict[Path, dict[str, Any]]:
    """Each package's folder and its [project] table, unless it depends on a deleted package."""
    found = {
        file.parent: tomllib.loads(file.read_text(encoding="utf-8"))["project"]
        for pattern in ("core", "plugins/*", "contrib/*")
        for file in sorted(Path(root).glob(f"{pattern}/pyproject.toml"))
    }

    def is_stranded(project: dict[str, Any]) -> bool:
        needs = (re.match(r"graftwork-[\w-]+", line) for line in project.get("dependencies", []))
        return bool({need[0] for need in needs if need} - {p["name"] for p in found.values()})

    while stranded := [folder for folder, project in found.items() if is_stranded(project)]:
        del found[stranded[0]]
    return found


class Dependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        def by_folder(*patterns: str) -> list[str]:
            return [
                f"{project['name']} @ {folder.as_uri()}"
                for folder, project in members(self.root).items()
                if any(map(folder.relative_to(self.root).match, patterns))
            ]

        metadata["dependencies"] = by_folder("core", "plugins/*")
        metadata["optional-dependencies"] = {"contrib": by_folder("contrib/*")}


class Distributions(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        found = members(self.root)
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
