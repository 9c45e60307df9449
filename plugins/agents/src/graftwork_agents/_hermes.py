"""Hermes' format of tools, which hermes.jinja defines for training and for an export alike."""

import json
from functools import cache, partial
from importlib.resources import files
from typing import Any

import attrs
import jinja2

_SOURCE = (files(__package__) / "hermes.jinja").read_text(encoding="utf-8")
TITLE = _SOURCE.splitlines()[0]
"""By which a saved prelude is recognised."""


@attrs.frozen
class Hermes:
    """The format, fitted to a chat template."""

    has_system_role: bool
    reads_only_parts: bool

    @property
    def jinja(self) -> str:
        source = _SOURCE.replace("HAS_SYSTEM_ROLE", json.dumps(self.has_system_role))
        return source.replace("READS_ONLY_PARTS", json.dumps(self.reads_only_parts))

    def rewritten(self, messages: list[Any], tools: list[Any] | None = None) -> list[Any]:
        """The tools, calls and results as ordinary messages: what the Jinja hands on."""
        module = _compiled(self.jinja).make_module({"messages": messages, "tools": tools})
        return list(vars(module)["messages"])


@cache
def _compiled(source: str) -> jinja2.Template:
    environment = jinja2.Environment()
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # as in transformers
    return environment.from_string(source)
