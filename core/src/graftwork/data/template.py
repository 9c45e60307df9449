"""Renders conversations with a model's chat template, and notices what it leaves out."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from functools import cached_property
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateSyntaxError

from graftwork.api.errors import DataError, ModelError
from graftwork.data import findings
from graftwork.data.media import Placeholders, in_parts
from graftwork.data.messages import Message

_MARK = "Zq7Mark"  # text that no template writes by itself
USER = {"role": "user", "content": "Hello"}
RESULT = {"role": "tool", "content": _MARK, "name": "act", "tool_call_id": "call00001"}
_REMEDY = "Use a model whose template supports it, or give one with chat_template_path."
_TODAY = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")


def _say(role: str, content: str = _MARK) -> Message:
    return {"role": role, "content": content}


def sample_calls(names: list[str], arguments: dict[str, Any], content: str = "") -> Message:
    """An answer that calls tools, to find out what a template makes of one."""
    functions = [{"name": name, "arguments": arguments} for name in names]
    calls = [{"id": "call00001", "type": "function", "function": f} for f in functions]
    return {**_say("assistant", content), "tool_calls": calls}


def sample_tools(name: str, properties: dict[str, Any], **more: Any) -> list[dict[str, Any]]:
    parameters = {"type": "object", "properties": properties, **more}
    function = {"name": name, "description": "Does it.", "parameters": parameters}
    return [{"type": "function", "function": function}]


class Template:
    def __init__(
        self,
        tokenizer: Any,
        kwargs: Mapping[str, Any],
        placeholders: Placeholders | None = None,
        today: date | None = None,
        *,
        closes_think: bool = True,
        prelude: str | None = None,
    ) -> None:
        """A template that prints the date gets `today`, so that it always gives the same text."""
        self._closes_think, self._placeholders = closes_think, placeholders or Placeholders()
        self._tokenizer, self._kwargs, self._today = tokenizer, dict(kwargs), today
        saved = tokenizer.init_kwargs.get("graftwork_chat", {})
        self.prelude: str = saved.get("template_prelude", "") if prelude is None else prelude

    def _source(self, tools: Any) -> dict[str, str]:
        """The template with its prelude and a fixed date, if it has either."""
        is_dated = "strftime_now" in self.prelude + str(self._tokenizer.chat_template)
        today = self._today if is_dated else None
        if today is None and not self.prelude:
            return {}
        source = self._tokenizer.get_chat_template(None, None if self.prelude else tools)
        if self.prelude not in source:  # an export has it built in
            source = self.prelude + "{{- '' }}" + source
        if today is not None:
            source = _TODAY.sub(lambda m: repr(today.strftime(m[2])), source)
        return {"chat_template": source}

    def render(self, messages: list[Message], kwargs: Mapping[str, Any], **switches: bool) -> str:
        if not self._tokenizer.chat_template:
            raise ModelError(
                "The rows are conversations, but the tokenizer has no chat template.\n"
                "Give one with chat_template_path, or train on plain text."
            )
        kwargs = {**self._kwargs, **kwargs, **switches}
        messages = list(map(in_parts, messages))
        if self._reads_only_parts:
            messages = [_text_as_part(message) for message in messages]
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tokenize=False, **self._source(kwargs.get("tools")), **kwargs
            )
        except TemplateSyntaxError as error:
            raise ModelError(
                f"The chat template is not valid Jinja, at line {error.lineno}: {error.message}\n"
                "Correct it, or give another with chat_template_path."
            ) from error
        except Exception as error:  # a template is a program, and may raise anything
            raise DataError(
                f"the chat template refused the conversation: {error}\n"
                "Change the messages to suit it, or give another with chat_template_path."
            ) from error
        return self._placeholders.keyed(text, messages)

    @cached_property
    def _reads_only_parts(self) -> bool:
        """Some multimodal templates skip a message whose content is a string."""

        def prints(message: Message) -> bool:
            with suppress(Exception):  # a template may raise anything
                return _MARK in self._tokenizer.apply_chat_template([message], tokenize=False)
            return False

        return not prints(_say("user")) and prints(_text_as_part(_say("user")))

    def prompt(self, messages: list[Message], kwargs: Mapping[str, Any]) -> str:
        """What the model reads before it answers. A last assistant message is continued."""
        if messages[-1]["role"] == "assistant":
            return self.render(messages, kwargs, continue_final_message=True)
        return self.render(messages, kwargs, add_generation_prompt=True)

    def turn(
        self, history: list[Message], answer: Message, kwargs: Mapping[str, Any]
    ) -> tuple[str, str]:
        """The text that comes before an answer at inference, and the text of the answer.

        Each turn is rendered as the last, because templates may rewrite the turns before that.
        """
        prompt = self.render(history, kwargs, add_generation_prompt=True)
        whole = self.render([*history, answer], kwargs)
        written = whole[len(prompt) :]
        if not whole.startswith(prompt):
            prompt, written = self._diverging_turn(history, kwargs, prompt, whole)
        self._check_answer(answer, written)
        return prompt, written

    def _diverging_turn(
        self, history: list[Message], kwargs: Mapping[str, Any], prompt: str, whole: str
    ) -> tuple[str, str]:
        """The generation prompt opens something, such as a think block, that this turn lacks."""
        other = self.render([*history, _say("assistant")], kwargs)
        shared = re.sub(r"<[^<>]*\Z", "", commonprefix([prompt, whole, other]))  # no half tag
        opened, rest = prompt[len(shared) :], whole[len(shared) :]
        if self._closes_think and opened.strip() == "<think>" and "</think>" not in rest:
            # At inference the block is open, so an answer has to close it first.
            findings.note(
                "the prompt opens a <think> block and the answer has no reasoning, so </think> is "
                "added before it"
            )
            return prompt, f"</think>\n\n{rest}"
        history_end = len(commonprefix([prompt, self.render(history, kwargs)]))
        opening = prompt[history_end:]
        if len(shared) >= history_end:  # it starts where the prompt and any other answer diverge
            prompt, written = shared, rest
        # Otherwise the template changes earlier turns once the answer is there.
        elif opening.strip() and opening in whole:
            written = whole.rpartition(opening)[2]
        elif _MARK in other and whole.startswith(other[: other.rindex(_MARK)]):
            written = whole[other.rindex(_MARK) :]
        else:
            raise DataError(
                "the chat template rewrites the conversation so that its answer cannot be found.\n"
                "Give another with chat_template_path."
            )
        findings.note(
            "the chat template renders this answer's prompt differently in training and at "
            "inference"
        )
        return prompt, written

    def _check_answer(self, answer: Message, written: str) -> None:
        thought, _, text = answer["content"].rpartition("</think>")
        thought = answer.get("reasoning_content") or thought.replace("<think>", "")
        if thought.strip() not in written:
            findings.note("the chat template drops the reasoning of an answer")
        for name in (call["function"]["name"] for call in answer.get("tool_calls", [])):
            if name not in written:
                raise DataError(f'the chat template drops the call to "{name}".\n{_REMEDY}')
        # A template may have only escaped or trimmed the text, so ask it again with a marker.
        if text.strip() not in written and not self._keeps([USER, {**answer, "content": _MARK}]):
            raise DataError(f"the chat template drops the text of an answer.\n{_REMEDY}")

    def check_context(self, messages: list[Message], kwargs: Mapping[str, Any]) -> None:
        """Refuse a conversation of which the template would drop a part."""
        roles = [message["role"] for message in messages]
        calling = [message for message in messages if "tool_calls" in message]
        needs = {
            "the tool schemas": bool(kwargs.get("tools")),
            "tool calls": bool(calling),
            "text beside a tool call": any(m["content"].strip() for m in calling),
            "tool results": "tool" in roles,
            "all but one of parallel calls": any(len(m["tool_calls"]) > 1 for m in calling),
            "the system message": roles[0] == "system",
            "all but one system message": roles.count("system") > 1,
            "a later system message": "system" in roles[1:],
            "the user's messages": "user" in roles,
        }
        for what, needed in needs.items():
            if needed and what in self._dropped_parts:
                raise DataError(f"the chat template drops {what}.\n{_REMEDY}")

    def _keeps(self, messages: list[Message], **kwargs: Any) -> bool:
        """Whether every marker in the messages and arguments is rendered."""
        try:
            text = self.render(messages, kwargs)
        except DataError:  # if it refuses the real row too, that error says more
            return True
        return all(mark in text for mark in re.findall(rf"{_MARK}\d?", repr((messages, kwargs))))

    @cached_property
    def _dropped_parts(self) -> set[str]:
        one, two, arguments = f"{_MARK}1", f"{_MARK}2", {"x": "y"}
        probes = {
            "tool calls": [USER, sample_calls([_MARK], arguments)],
            "text beside a tool call": [USER, sample_calls(["act"], arguments, _MARK)],
            "tool results": [USER, sample_calls(["act"], arguments), RESULT],
            "all but one of parallel calls": [USER, sample_calls([one, two], arguments)],
            "the system message": [_say("system"), USER],
            "all but one system message": [_say("system", one), _say("system", two), USER],
            "a later system message": [USER, _say("assistant", "Hi"), _say("system"), USER],
            "the user's messages": [_say("user")],
        }
        dropped = {what for what, messages in probes.items() if not self._keeps(messages)}
        tools = sample_tools(_MARK, {"x": {"type": "string", "description": "X"}})
        return dropped if self._keeps([USER], tools=tools) else dropped | {"the tool schemas"}

    def ending(self) -> str:
        """What the template writes after the text of an answer."""
        _, found, ending = self.try_render(USER, _say("assistant")).rpartition(_MARK)
        return ending if found else ""

    def try_render(self, *messages: Message, **kwargs: Any) -> str:
        with suppress(DataError, ModelError):  # there is no template, or it refuses such messages
            return self.render(list(messages), kwargs)
        return ""


def _text_as_part(message: Message) -> Message:
    if not isinstance(text := message.get("content"), str):
        return message
    return {**message, "content": [{"type": "text", "text": text}]}
