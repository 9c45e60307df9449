"""Links are written to work in the repository. This makes them work on the site too."""

import logging
import posixpath
import re
from dataclasses import dataclass, field
from pathlib import Path

import removed
import workspace

DOCS = workspace.ROOT / "docs"
_CODE_OR_LINK = re.compile(
    r"^(?P<fence>`{3,})(?s:.*?)^(?P=fence)$|^ {4}[^\n]*|`[^`\n]*`"
    r"|\[(?P<text>(?:`[^`\n]*`|[^\[\]`])*)\]\((?P<path>[\w./-]+)(?P<anchor>#[\w-]+)?\)",
    re.MULTILINE,
)
_log = logging.getLogger("mkdocs.hooks.links")


@dataclass
class Site:
    pages: dict[Path, str]
    """Where each file of the repository is on the site."""
    listings: dict[Path, str] = field(default_factory=dict)
    """The other files that something links to, each of which gets a page with its text."""

    def relinked(self, text: str, source: Path) -> str:
        def relink(found: re.Match[str]) -> str:
            if not found["path"]:
                return found[0]
            target = (source.parent / found["path"]).resolve()
            if _is_of_a_deleted_plugin(target):
                return found["text"]
            if (uri := self._place(target)) is None:
                _log.warning("%s links to %s, which is no file.", source, found["path"])
                return found["text"]
            path = posixpath.relpath(uri, posixpath.dirname(self.pages[source]) or ".")
            return f"[{found['text']}]({path}{found['anchor'] or ''})"

        return _CODE_OR_LINK.sub(relink, text)

    def _place(self, target: Path) -> str | None:
        if target in self.pages:
            return self.pages[target]
        if not (target.is_file() and target.is_relative_to(workspace.ROOT)):
            return None
        # MkDocs leaves out what is hidden, and .ci/run would be.
        parts = [part.lstrip(".") for part in target.relative_to(workspace.ROOT).parts]
        return self.listings.setdefault(target, f"source/{'/'.join(parts)}.md")


def _is_of_a_deleted_plugin(target: Path) -> bool:
    """As for a test, a name that no plugin has ever had is a mistake."""
    for home in (workspace.ROOT / "plugins", workspace.ROOT / "contrib"):
        if home in target.parents:
            return bool(removed.lacking([target.relative_to(home).parts[0]]))
    return False
