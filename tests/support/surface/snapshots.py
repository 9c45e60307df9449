"""Keeps each surface as JSON, with one thing on a line."""

import json

import workspace

from surface import rules

CORE = workspace.ROOT / "tests/surface.json"
_UNRELEASED = (
    "Undo that. If what it breaks has never been released, run `nox -s surface -- --unreleased`."
)


def path_of(package):
    return CORE if package.name == "graftwork" else package.folder / "tests/surface.json"


def read(path):
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def _listed(lines):
    return "".join(f"  {line}\n" for line in lines)


def _broken(path, surface):
    found = rules.breaks(read(path), surface, read(CORE))
    return f"This breaks what {path} promises:\n{_listed(found)}" if found else ""


def complaint(path, surface):
    """Why the surface is not as it is recorded, if it is not."""
    if broken := _broken(path, surface):
        return broken + _UNRELEASED
    recorded = read(path)
    if new := [name for name, facts in surface.items() if recorded.get(name) != facts]:
        return (
            f"This is public, and new or wider than in {path}:\n{_listed(new)}"
            "Make it private, or promise it for good with `nox -s surface`."
        )
    return None


def record(surfaces, *, unreleased=False):
    """Write all of them or, if there is a break, none. Returns the refusal."""
    broken = "".join(_broken(path, surface) for path, surface in surfaces.items())
    if broken and not unreleased:
        return f"{broken}Nothing was recorded. {_UNRELEASED}"
    print(broken, end="")
    for path, surface in surfaces.items():
        if surface != read(path):
            lines = (f"{json.dumps(name)}: {json.dumps(surface[name])}" for name in sorted(surface))
            path.parent.mkdir(exist_ok=True)
            path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
            print(f"Recorded {path}")
    return None
