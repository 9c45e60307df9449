"""Reads tool calls out of a reply. A reader raises `ValueError` if one is malformed."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from graftwork_serve._requests import read_json

Function = dict[str, Any]
"""{"name": ..., "arguments": {...}}"""
Tools = list[dict[str, Any]]
Reader = Callable[[str, Tools], tuple[str, list[Function]]]
"""From what the model said, to the text beside its calls and the calls."""


def function(found: Any, key: str = "arguments") -> Function:
    match found:
        case {"name": str(name)} if name and isinstance(arguments := found.get(key, {}), dict):
            # The agent will send it back, so it must be within a request's limits.
            return {"name": name, "arguments": read_json(json.dumps(arguments))}
    raise ValueError("not a call")


def _tags(said: str) -> tuple[str, list[str]]:
    pieces = re.split(r"<tool_call>(.*?)</tool_call>", said, flags=re.DOTALL)
    if "<tool_call>" in (text := "".join(pieces[::2])):
        raise ValueError("a call is not closed")
    return text, pieces[1::2]


def json_in_tags(said: str, tools: Tools) -> tuple[str, list[Function]]:
    """Hermes, Qwen 2.5 and 3: <tool_call>{"name": ..., "arguments": {...}}</tool_call>"""
    text, bodies = _tags(said)
    return text, [function(read_json(body)) for body in bodies]


def bare_json(said: str, tools: Tools) -> tuple[str, list[Function]]:
    """Llama 3: the whole reply is {"name": ..., "parameters": {...}}"""
    found = read_json(said.strip().removeprefix("<|python_tag|>"))
    if not isinstance(found, dict) or "parameters" not in found:
        raise ValueError("not a call")
    return "", [function(found, "parameters")]


def xml_in_tags(said: str, tools: Tools) -> tuple[str, list[Function]]:
    """Qwen 3 Coder: <tool_call><function=NAME><parameter=KEY>VALUE</parameter></function>..."""
    text, bodies = _tags(said)
    functions = []
    for body in bodies:
        if not (whole := re.fullmatch(r"\s*<function=([^>]+)>(.*)</function>\s*", body, re.DOTALL)):
            raise ValueError("not a call")
        name = whole[1]
        pieces = re.split(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", whole[2], flags=re.DOTALL)
        if "".join(pieces[::3]).strip():
            raise ValueError("text between the parameters")
        arguments: dict[str, Any] = dict(zip(pieces[1::3], pieces[2::3], strict=True))
        for key in arguments.keys() - _text_parameters(name, tools):
            with suppress(ValueError):  # then it is text after all
                value = arguments[key]
                is_python = value in ("True", "False")
                arguments[key] = read_json(value.lower() if is_python else value)
        functions.append(function({"name": name, "arguments": arguments}))
    return text, functions


def _text_parameters(name: str, tools: Tools) -> set[str]:
    """XML writes 7 and "7" alike, so the schema decides."""
    for tool in tools:
        match tool["function"]:
            case {"name": own, "parameters": {"properties": dict(schemas)}} if own == name:
                kinds = {key: s.get("type") for key, s in schemas.items() if isinstance(s, dict)}
                return {
                    key for key, kind in kinds.items() if kind in ("string", ["string", "null"])
                }
    return set()


READERS: tuple[Reader, ...] = json_in_tags, bare_json, xml_in_tags
