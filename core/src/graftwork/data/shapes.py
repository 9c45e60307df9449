"""Recognises a row's shape, and reduces it to a prompt and its answers."""

from collections.abc import Mapping
from typing import Any

import attrs

from graftwork.data import findings
from graftwork.data.messages import (
    Message,
    as_json,
    decoded,
    is_conversation,
    kind,
    read_messages,
    read_tools,
)
from graftwork.errors import DataError

CONVERSATIONS = ("messages", "conversations", "conversation")
STRUCTURED = (*CONVERSATIONS, "prompt", "completion", "chosen", "rejected", "tools", "functions")
"""The columns that may hold messages or tool schemas."""
KNOWN = (
    *STRUCTURED,
    *("text", "instruction", "input", "output", "history", "system", "chat_template_kwargs"),
    *("label", "labels", "completions", "input_ids", "completion_mask", "assistant_masks"),
    *("prompt_ids", "completion_ids", "chosen_ids", "rejected_ids"),
)

Part = str | list[Message]
Columns = Mapping[str, Any]


@attrs.frozen
class Exchange:
    """A prompt and its answers: all of them text, or all of them messages."""

    prompt: Any
    answers: list[Any]
    template_kwargs: Mapping[str, Any] = attrs.field(factory=dict)

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.prompt, str)


def first_of(columns: Columns, *names: str) -> str | None:
    """The first of the named columns that the row has a value in."""
    return next((name for name in names if columns.get(name) is not None), None)


def missing(columns: Columns, wanted: str, example: str) -> DataError:
    names = ", ".join(f'"{k}"' + (" (null)" if v is None else "") for k, v in columns.items())
    return DataError(
        f"the row needs {wanted}, but has {names or 'no columns'}.\n"
        f"Fill in what is missing, or map columns that have other names: --columns {example}"
    )


def _part(columns: Columns, name: str) -> Part:
    value = columns[name]
    if name in CONVERSATIONS or is_conversation(value):
        return read_messages(value, name)
    if isinstance(value, str):
        return value
    if name in ("prompt", "instruction") and kind(value) != "a number":
        raise DataError(f'"{name}" is {kind(value)}.\nGive text, or a list of messages.')
    return as_json(value, f'"{name}"')


def _alpaca_prompt(columns: Columns, has_template: bool) -> Part:
    parts = [_part(columns, name) for name in ("instruction", "input") if first_of(columns, name)]
    if not all(isinstance(part, str) for part in parts):
        raise DataError('"instruction" and "input" must be text.\nPut messages in "prompt".')
    text = "\n\n".join(str(part) for part in parts if str(part).strip())
    history = decoded(columns.get("history") or [], '"history"')
    if not (has_template or history or columns.get("system")):
        return text + "\n\n"
    if not isinstance(history, list) or any(
        not isinstance(turn, list | tuple) or len(turn) != 2 for turn in history
    ):
        raise DataError('"history" is not a list of pairs.\nGive [["question", "answer"], ...].')
    turns = [
        {"role": role, "content": content}
        for pair in (*history, [text])
        for role, content in zip(("user", "assistant"), pair, strict=False)
    ]
    return read_messages(turns, "history")


def _split_shared(answers: list[list[Message]]) -> tuple[list[Message], list[list[Message]]]:
    """The messages that whole conversations begin with, leaving each at least its last."""
    shared = 0
    while shared + 1 < min(map(len, answers)) and all(
        answer[shared] == answers[0][shared] for answer in answers
    ):
        shared += 1
    return answers[0][:shared], [answer[shared:] for answer in answers]


@attrs.frozen(kw_only=True)
class Shapes:
    chat: bool
    system_prompt: str | None
    has_template: bool

    def prompt(self, columns: Columns) -> Exchange:
        """What to sample from. Of a whole conversation, that is all but its last answer."""
        prompt, origin = self._explicit_prompt(columns)
        answers: list[Part] = []
        if prompt is None:
            sides = [columns.get("chosen"), columns.get("rejected")]
            if not all(map(is_conversation, sides)):
                raise missing(columns, '"prompt" or "messages"', "prompt=question")
            prompt, _ = _split_shared([read_messages(side, "chosen") for side in sides])
        elif origin in CONVERSATIONS and isinstance(prompt, list):
            end = len(prompt) - (prompt[-1]["role"] == "assistant")
            prompt, answers = prompt[:end], [prompt[end:]] if prompt[end:] else []
        if not (prompt.strip() if isinstance(prompt, str) else prompt):
            raise DataError("the prompt is empty.\nFill it in, or remove the row.")
        return self._finish(columns, prompt, answers, origin or "prompt shared by a pair")

    def completion(self, columns: Columns) -> Exchange | None:
        """A prompt and one answer, or a conversation all of whose answers count; else `None`."""
        has_prompt = first_of(columns, "prompt", "instruction", *CONVERSATIONS)
        answer = first_of(columns, "completion")
        if first_of(columns, "prompt", "instruction") == "instruction":
            answer = first_of(columns, "completion", "output")
        if answer and has_prompt:
            return self._answered(columns, [answer])
        if first_of(columns, "chosen") and first_of(columns, "rejected"):
            findings.note('only "chosen" is trained')
            pair = self.pair(columns)
            return attrs.evolve(pair, answers=pair.answers[:1])
        if name := first_of(columns, *CONVERSATIONS):
            return self._finish(columns, [], [_part(columns, name)], name)
        return None

    def pair(self, columns: Columns) -> Exchange:
        if not (first_of(columns, "chosen") and first_of(columns, "rejected")):
            raise missing(columns, '"chosen" and "rejected"', "prompt=a chosen=b rejected=c")
        return self._answered(columns, ["chosen", "rejected"])

    def _explicit_prompt(self, columns: Columns) -> tuple[Part | None, str | None]:
        name = first_of(columns, "prompt", *CONVERSATIONS, "instruction")
        if name == "instruction":
            return _alpaca_prompt(columns, self.has_template), name
        return (_part(columns, name) if name else None), name

    def _answered(self, columns: Columns, names: list[str]) -> Exchange:
        prompt, origin = self._explicit_prompt(columns)
        answers = [_part(columns, name) for name in names]
        conversations = [answer for answer in answers if isinstance(answer, list)]
        if len(conversations) == len(answers):
            # Many sets repeat the prompt at the start of each answer.
            shared, rest = _split_shared(conversations)
            if isinstance(prompt, list):
                if shared[: len(prompt)] == prompt:
                    answers = [answer[len(prompt) :] for answer in conversations]
            elif prompt is None or any(
                m["role"] == "user" and m["content"].strip() == prompt.strip()
                for m in conversations[0]
            ):
                prompt, answers = shared, [*rest]
        elif prompt is None and (conversations or self.chat or self.system_prompt is not None):
            raise missing(columns, 'a "prompt" to make a conversation of', "prompt=question")
        shape = " + ".join([origin, *names] if origin else names)
        return self._finish(columns, "" if prompt is None else prompt, answers, shape)

    def _finish(self, columns: Columns, prompt: Part, answers: list[Part], shape: str) -> Exchange:
        """Bring the parts to one form, and add the system message and the template's arguments."""
        field = first_of(columns, "tools", "functions") or "tools"
        parts = [prompt, *answers]
        as_chat = self.chat or self.system_prompt is not None or list in map(type, parts)
        findings.current().shape = f"{shape}, {'conversational' if as_chat else 'plain text'}"
        if any(isinstance(answer, str) and not answer.strip() for answer in answers):
            findings.note("an answer is empty")
        if not as_chat:
            if read_tools(columns.get(field), field):
                raise DataError(f'"{field}" has no place in plain text.\nSet chat to true.')
            return Exchange(prompt, answers)

        if isinstance(prompt, str):
            if not prompt.strip():
                findings.note("the prompt is empty")
            prompt = [{"role": "user", "content": prompt}]
        turns = [
            [{"role": "assistant", "content": a}] if isinstance(a, str) else a for a in answers
        ]
        own = _part(columns, "system") if first_of(columns, "system") else ""
        if not isinstance(own, str):
            raise DataError('"system" holds messages.\nGive only the text of the system message.')
        system = own if own.strip() else self.system_prompt
        opening = (prompt or turns[0])[0]
        if system is not None and opening["role"] != "system":
            prompt = [{"role": "system", "content": system}, *prompt]
            opening = prompt[0]
        if any(
            text and text != opening["content"]
            for text in (own.strip() and own, self.system_prompt)
        ):
            findings.note("the row has its own system message, which is the one used")

        kwargs = decoded(columns.get("chat_template_kwargs") or {}, '"chat_template_kwargs"')
        if not isinstance(kwargs, Mapping):
            raise DataError(f'"chat_template_kwargs" is {kind(kwargs)}.\nGive an object.')
        kwargs = {key: value for key, value in kwargs.items() if value is not None}
        if tools := read_tools(columns.get(field), field):
            kwargs["tools"] = tools
        return Exchange(prompt, turns, kwargs)
