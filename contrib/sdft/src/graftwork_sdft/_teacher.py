"""The teacher's prompt: the row's own, with its privileged context."""

from string import Formatter
from typing import Any

import graftwork as gw
from graftwork_sdft._options import Options


def rows(row: gw.Row, encoder: gw.Encoder, options: Options) -> list[gw.Row]:
    task = encoder.prompt(row)
    try:
        needs = len(teacher_prompt(task, encoder, options)) + 1
    except gw.DropRow as too_long:  # the encoder's own reason would blame the row's prompt
        needs = too_long.needs or 0
    if encoder.max_length is not None and needs > encoder.max_length:
        raise gw.DropRow("the teacher's prompt leaves no room for an answer", needs=needs)
    return [task]


def teacher_prompt(row: gw.Row, encoder: gw.Encoder, options: Options) -> tuple[int, ...]:
    context = encoder.quote(_text(row.columns.get("privileged_context")))
    sides = [""]  # the text before the prompt, and that after it
    for literal, field, _, _ in Formatter().parse(options.teacher_prompt_template):
        sides[-1] += literal + (context if field == "privileged_context" else "")
        if field == "prompt":
            sides.append("")
    return encoder.prompt_between(row, *sides)


def _text(value: Any) -> str:
    match value:
        case str() | int() | float() if str(value).strip() and value == value:  # not NaN
            return str(value)
        case [{"content": str()}, *_] if all(isinstance(message, dict) for message in value):
            return "\n".join(_text(message.get("content")) for message in value)
    raise gw.DataError(
        '"privileged_context" is missing, empty, or neither text nor messages of text.\n'
        "Give what only the teacher reads, or name its column: --columns privileged_context=answer."
    )
