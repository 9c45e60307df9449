"""Reads datasets that were made for other tools, such as OpenAI's, Gemini's, ms-swift and verl."""

import graftwork as gw
from graftwork.builtin.formats.rows import FORMATS


@gw.hookimpl
def graftwork_formats() -> tuple[gw.RowFormat, ...]:
    return FORMATS
