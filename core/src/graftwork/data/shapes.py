"""Recognises a row's shape, and reduces it to a prompt and its answers."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from graftwork.api.errors import DataError
from graftwork.data import findings
from graftwork.data.columns import (
    CONTEXTS,
    CONVERSATIONS,
    TEMPLATE_COLUMNS,
    Columns,
    first_of,
    has,
    missing,
)
from graftwork.data.findings import SHARED_PROMPT, Form
from graftwork.data.media import has_images, placed
from graftwork.data.messages import (
    MASKED,
    MEDIA,
    OTHER_WEIGHTS,
    PARTS,
    Message,
    as_json,
    decoded,
    is_conversation,
    kind,
    read_messages,
    read_tools,
    unpacked,
)

_MESSAGE_KEYS = {
    *("role", "content", "tool_calls", "tool_call_id", "reasoning_content", "thinking"),
    *("weight", *OTHER_WEIGHTS, *MASKED, PARTS, MEDIA),
}

Content = str | list[Message]


@attrs.frozen
class Exchange:
    """A prompt and its answers: all of them text, or all of them messages."""

    prompt: Any
    answers: list[Any]
    template_kwargs: Mapping[str, Any] = attrs.field(factory=dict)
    text: str | None = None
    """The prompt as rewards get it, if it is text that only the model reads as a message."""
    is_rendered: bool = False
    """Whether the prompt is text that has been through the chat template already."""

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.prompt, str)


def _content(columns: Columns, name: str) -> Content:
    value = columns[name] if name in CONVERSATIONS else unpacked(columns[name], name)
    if name in CONVERSATIONS or is_conversation(value):
        return read_messages(value, name)
    if isinstance(value, str):
        return value
    if name in ("prompt", "instruction") and kind(value) != "a number":
        raise DataError(f'"{name}" is {kind(value)}.\nGive text, or a list of messages.')
    return as_json(value, f'"{name}"')


def _with_context(prompt: str, columns: Columns, names: tuple[str, ...] = CONTEXTS) -> str:
    for name in (name for name in names if has(columns, name)):
        if not isinstance(text := columns[name], str) or not (inner := text.strip()):
            continue
        # A short text may be there by chance, as "5" is in "above 15?", unless it fills its lines.
        if inner in prompt and (len(inner) >= 40 or _as_lines(inner) in _as_lines(prompt)):
            findings.note(f'"{name}" is in the prompt already, so it is not added')
        else:
            findings.note(f'"{name}" is added to the prompt; --columns {name}= leaves it out')
            prompt += f"\n\n{text}"
    return prompt


def _as_lines(text: str) -> str:
    return "\n".join(["", *map(str.strip, text.splitlines()), ""])


def _split_shared(answers: list[list[Message]]) -> tuple[list[Message], list[list[Message]]]:
    """The messages that whole conversations begin with, leaving each at least its last."""
    shared = 0
    while shared + 1 < min(map(len, answers)) and all(
        answer[shared] == answers[0][shared] for answer in answers
    ):
        shared += 1
    return answers[0][:shared], [answer[shared:] for answer in answers]


def _include_prompt(prompt: Content, answers: list[list[Message]]) -> bool:
    """Whether the answers are whole conversations, as in many sets that give the prompt twice."""
    if any(answer[0]["role"] in ("assistant", "tool") for answer in answers):
        return False
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if given in answers or all(answer[: len(given)] == given for answer in answers):
        return True
    if given[-1]["role"] != "user":  # the answers continue it with the user's next turn
        return False
    texts = {message["content"].strip() for message in answers[0]}
    if any(message["content"].strip() not in texts for message in given):
        findings.note('the answers are whole conversations, so a "prompt" that differs is not used')
    return True


@attrs.frozen(kw_only=True)
class Shapes:
    chat: bool | None
    system_prompt: str | None
    template: str
    is_rendered: Callable[[str], bool]
    stop_tokens: tuple[str, ...]
    defaults_version: int

    def prompt(self, columns: Columns) -> Exchange:
        """What to sample from. Of a whole conversation, that is all but its last answer."""
        prompt, origin = self._explicit_prompt(columns)
        answers: list[Content] = []
        if prompt is None:
            sides = [_content(columns, n) for n in ("chosen", "rejected") if has(columns, n)]
            conversations = [side for side in sides if isinstance(side, list)]
            if len(conversations) < 2:
                raise missing(columns, '"prompt" or "messages"', "prompt=question")
            prompt, _ = _split_shared(conversations)
        elif origin in CONVERSATIONS and isinstance(prompt, list):
            end = len(prompt) - (prompt[-1]["role"] == "assistant")
            prompt, answers = prompt[:end], [prompt[end:]] if prompt[end:] else []
        if not (prompt.strip() if isinstance(prompt, str) else prompt):
            raise DataError("the prompt is empty.\nFill it in, or remove the row.")
        return self._exchange(columns, prompt, answers, [origin or SHARED_PROMPT])

    def completion(self, columns: Columns) -> Exchange | None:
        """A prompt and one answer, or a conversation all of whose answers count; else `None`."""
        has_prompt = first_of(columns, "prompt", "instruction", *CONVERSATIONS)
        answer = first_of(columns, "completion")
        if first_of(columns, "prompt", "instruction") == "instruction":
            answer = first_of(columns, "completion", "output")
        if answer and has_prompt:
            return self._with_answers(columns, [answer])
        if has(columns, "chosen", "rejected"):
            findings.note('only "chosen" is trained')
            pair = self.pair(columns)
            return attrs.evolve(pair, answers=pair.answers[:1])
        if name := first_of(columns, *CONVERSATIONS):
            return self._exchange(columns, [], [_content(columns, name)], [name])
        if has_prompt and columns.keys() & {"completion", "output"}:  # do not fall back on "text"
            raise missing(columns, "an answer", "completion=answer")
        return None

    def pair(self, columns: Columns) -> Exchange:
        if not has(columns, "chosen", "rejected"):
            raise missing(columns, '"chosen" and "rejected"', "prompt=a chosen=b rejected=c")
        return self._with_answers(columns, ["chosen", "rejected"])

    def _explicit_prompt(self, columns: Columns) -> tuple[Content | None, str | None]:
        name = first_of(columns, "prompt", *CONVERSATIONS, "instruction")
        if name == "instruction":
            return self._alpaca_prompt(columns), name
        prompt = _content(columns, name) if name else None
        if isinstance(prompt, str) and self.defaults_version > 1 and not self.is_rendered(prompt):
            prompt = _with_context(prompt, columns)
        return prompt, name

    def _alpaca_prompt(self, columns: Columns) -> Content:
        parts = [_content(columns, n) for n in ("instruction", "input") if has(columns, n)]
        if not all(isinstance(part, str) for part in parts):
            raise DataError('"instruction" and "input" must be text.\nPut messages in "prompt".')
        text = "\n\n".join(str(part) for part in parts if str(part).strip())
        as_chat = bool(self.template)
        if self.defaults_version > 1:
            text = _with_context(text, columns, ("context",))
            as_chat = as_chat and self.chat is not False
        history = columns["history"] if has(columns, "history") else None
        history = decoded(history or [], '"history"')
        if not (as_chat or history):
            return text + "\n\n"
        if not isinstance(history, list) or any(
            not isinstance(turn, list | tuple) or len(turn) != 2 for turn in history
        ):
            raise DataError(
                '"history" is not a list of pairs.\nGive [["question", "answer"], ...].'
            )
        turns = [
            {"role": role, "content": content}
            for pair in (*history, [text])
            for role, content in zip(("user", "assistant"), pair, strict=False)
        ]
        return read_messages(turns, "history")

    def _with_answers(self, columns: Columns, names: list[str]) -> Exchange:
        prompt, origin = self._explicit_prompt(columns)
        answers = [_content(columns, name) for name in names]
        conversations = [answer for answer in answers if isinstance(answer, list)]
        if len(conversations) == len(answers) and (
            prompt is None or _include_prompt(prompt, conversations)
        ):
            shared, rest = _split_shared(conversations)
            if not isinstance(prompt, list) or shared[: len(prompt)] != prompt:
                prompt = shared
            answers = [answer[len(prompt) :] for answer in conversations]
            if len(rest) > 1 and any(answer[0]["role"] != "assistant" for answer in rest):
                findings.note("chosen and rejected differ before their answers")
        elif prompt is None and (conversations or self.chat):
            raise missing(columns, 'a "prompt" to make a conversation of', "prompt=question")
        elif isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            if answers[0] in (prompt[-1]["content"], prompt[-1:]):  # a whole conversation
                prompt = prompt[:-1]
            elif not conversations or conversations[0][0]["role"] == "assistant":
                findings.note(
                    "the prompt ends with an assistant message, so the answer is a second "
                    "assistant turn"
                )
        names = [origin, *names] if origin else names
        return self._exchange(columns, "" if prompt is None else prompt, answers, names)

    def _exchange(
        self, columns: Columns, prompt: Content, answers: list[Content], names: list[str]
    ) -> Exchange:
        """Bring the parts to one form, and add the system message and the template's arguments."""
        field = first_of(columns, "tools", "functions")
        parts = [prompt, *answers]
        has_no_prompt = prompt == "" and not has(columns, "prompt")
        form = self._form(parts, has_no_prompt)
        findings.set_shape(form, *names)
        as_chat = form in (Form.CONVERSATIONAL, Form.MADE_CONVERSATIONAL)
        texts = [m for p in parts for m in ([{"content": p}] if isinstance(p, str) else p)]
        written = texts[1:] if has_no_prompt else texts
        if any(not m["content"].strip() and "tool_calls" not in m for m in written):
            findings.note("a prompt, message or answer is empty")
        if has(columns, "history") and columns["history"] and "instruction" not in names:
            findings.note('"history" is read only beside "instruction"')
        row_system = _content(columns, "system") if has(columns, "system") else ""
        if not isinstance(row_system, str):
            raise DataError('"system" holds messages.\nGive only the text of the system message.')
        tools = read_tools(columns[field], field) if field else []
        if not as_chat:
            if tools or row_system.strip() or has_images(columns):
                name = field if tools else "system" if row_system.strip() else "images"
                remedy = "Give messages" if form is Form.PRE_RENDERED else "Set chat to true"
                raise DataError(
                    f'"{name}" cannot be used with a plain-text prompt.\n'
                    f"{remedy}, or drop the column with --columns {name}="
                )
            is_rendered = form is Form.PRE_RENDERED
            if is_rendered and self.system_prompt and self.system_prompt not in prompt:
                findings.note("the prompt is already chat-templated, so system_prompt is not added")
            return Exchange(prompt, answers, is_rendered=is_rendered)

        text = str(prompt) if form is Form.MADE_CONVERSATIONAL else None
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        turns = list(map(self._answer_messages, answers))
        if self.defaults_version > 1:
            whole = [placed(prompt + answer, columns) for answer in turns or [[]]]
            prompt, turns = whole[0][: len(prompt)], [w[len(prompt) :] for w in whole if turns]
            for key in {key: None for m in texts for key in m if key not in _MESSAGE_KEYS}:
                if key not in self.template:
                    findings.note(f'the chat template does not read the "{key}" of a message')
        system = row_system if row_system.strip() else self.system_prompt
        opening = (prompt or turns[0])[0]
        if system is not None and opening["role"] != "system":
            prompt = [{"role": "system", "content": system}, *prompt]
            opening = prompt[0]
        offered = (row_system if row_system.strip() else None, self.system_prompt)
        if any(other and other != opening["content"] for other in offered):
            findings.note("the row has its own system message, which is the one used")
        kwargs = self._template_arguments(columns)
        if tools:
            kwargs["tools"] = tools
        return Exchange(prompt, turns, kwargs, text)

    def _form(self, parts: list[Content], has_no_prompt: bool) -> Form:
        if list in map(type, parts):
            return Form.CONVERSATIONAL
        if self.defaults_version > 1 and self.chat is not False and self.is_rendered(str(parts[0])):
            return Form.PRE_RENDERED
        if self.chat:
            return Form.CONVERSATIONAL
        if self.chat is None and self.template and not has_no_prompt:
            return Form.MADE_CONVERSATIONAL
        return Form.PLAIN_TEXT

    def _answer_messages(self, answer: Content) -> list[Message]:
        messages = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
        if self.defaults_version == 1:
            return messages
        return [self._without_stop(message, isinstance(answer, str)) for message in messages]

    def _without_stop(self, message: Message, was_text: bool) -> Message:
        """Strip stop tokens added by hand. In a message, one after a space is meant as text."""
        content = message["content"].rstrip()
        for stop in self.stop_tokens if message["role"] == "assistant" else ():
            rest = content.removesuffix(stop)
            if rest != content and rest and (was_text or not rest.endswith(" ")):
                return self._without_stop({**message, "content": rest}, was_text)
        return message

    def _template_arguments(self, columns: Columns) -> dict[str, Any]:
        given = decoded(columns.get("chat_template_kwargs") or {}, '"chat_template_kwargs"')
        if not isinstance(given, Mapping):
            raise DataError(f'"chat_template_kwargs" is {kind(given)}.\nGive an object.')
        found = {}
        for name in TEMPLATE_COLUMNS if self.defaults_version > 1 else ():
            if not has(columns, name) or (value := columns[name]) == "":
                continue
            if name not in self.template:
                findings.note(f'the chat template does not read "{name}"')
            elif isinstance(value, str) and name != "reasoning_effort":  # as in a spreadsheet
                text = value.strip() if name == "documents" else value.strip().lower()
                found[name] = decoded(text, f'"{name}"')
            else:
                found[name] = value
        return found | {key: value for key, value in given.items() if value is not None}
