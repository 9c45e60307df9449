"""Shows an episode's tools and their results to the model, in the template's format or Hermes'."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import attrs

import graftwork as gw
from graftwork_agents._hermes import TITLE, Hermes
from graftwork_agents._options import Options
from graftwork_agents._outputs import Content, as_parts, joined
from graftwork_agents._schemas import Schema

Ids = tuple[int, ...]
Message = dict[str, Any]

_USER = {"role": "user", "content": "Hello"}
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "What."}}}
_PROBE = {
    "name": "Zq7Tool",
    "description": "Does it.",
    "parameters": _PARAMETERS | {"required": ["text"]},
}
_PROBE_TOOLS: list[Schema] = [{"type": "function", "function": _PROBE}]


@attrs.frozen
class Chat:
    encoder: gw.Encoder
    kwargs: Mapping[str, Any]
    """A row's own arguments for the template. The encoder adds the run's."""
    notify: gw.Notify
    schemas: list[Schema] = attrs.field(factory=list)
    hermes: Hermes | None = None
    """`None` if the template writes the tools itself, or there are none."""

    def first_context(self, prompt: list[Message], observation: Content = "") -> Ids:
        """The observation is appended to the last message."""
        content = joined(prompt[-1]["content"], self.encoder.quote(observation))
        messages = [*prompt[:-1], {**prompt[-1], "content": content}]
        if self.hermes:
            return self._render(self.hermes.rewritten(messages, self.schemas))
        return self._render(messages, self.schemas)

    def transcript(
        self, prompt: list[Message], observation: Content, turns: list[gw.Turn], said: list[Message]
    ) -> dict[str, Any]:
        """An episode as a row to train on, with all that the model read."""
        content = joined(prompt[-1]["content"], observation)
        prompt = [*prompt[:-1], {**prompt[-1], "content": content}]
        if not (self.hermes and self.schemas):
            return {"prompt": prompt, "completion": said, "tools": self.schemas or None}
        texts = (self.encoder.decode(t.sampled_ids, context=t.context_ids) for t in turns)
        said = [
            {"role": "assistant", "content": next(texts)} if m["role"] == "assistant" else m
            for m in said
        ]
        prompt = self.hermes.rewritten(prompt, self.schemas)
        return {"prompt": prompt, "completion": self.hermes.rewritten(said)}

    def parse(self, turn: gw.Turn) -> gw.ParsedTurn:
        call_format = "hermes" if self.hermes else None
        return self.encoder.parse_turn(turn, self.schemas, call_format=call_format)

    def between(self, sampled_ids: Ids, replies: list[Message]) -> Ids:
        """The ids between a turn and the next, in which tools or the environment reply."""
        is_native = not self.hermes and replies[0]["role"] == "tool"
        if not is_native or all(isinstance(reply["content"], str) for reply in replies):
            return self._between(sampled_ids, replies)
        with suppress(gw.ModelError):  # the template does not write these images
            return self._between(sampled_ids, replies)
        self.notify(
            "The chat template writes no images in a tool's result. So the result has [image 1] "
            "and so on in their places, and the images follow in a user message."
        )
        try:
            return self._between(sampled_ids, _images_apart(replies))
        except gw.ModelError as error:
            remedy = "Or set agents.tool_format to hermes, which puts results in a user message."
            raise gw.ModelError(f"{error} {remedy}") from error

    def _between(self, sampled_ids: Ids, replies: list[Message]) -> Ids:
        answer: Message = {"role": "assistant", "content": ""}
        arguments = {**self.kwargs, "tools": None}
        # In a user message, `render` would leave the tags of reasoning and calls as tokens.
        new = self.encoder.quote(replies)
        if self.hermes:
            new = self.hermes.rewritten(new)
        elif new[0]["role"] == "tool":
            results = [reply for reply in new if reply["role"] == "tool"]
            answer = _calling([gw.ToolCall(result["name"]) for result in results])
            new[: len(results)] = [{**r, "tool_call_id": _id(n)} for n, r in enumerate(results)]
            arguments["tools"] = self.schemas
        # A short stand-in history, since earlier turns stay as they were sampled.
        with _as_model_error():
            ids = self.encoder.ids_after_turn(sampled_ids, [_USER, answer], new, **arguments)
        if ids is None:
            raise _no_reply(replies[0]["role"])
        return ids

    def checked(self, options: Options, *, steps: bool) -> "Chat":
        """Check the template. The result has the format of tools that the run is to use."""
        chat = attrs.evolve(self, hermes=self.hermes_if_needed(options))
        native = options.has_tools and not chat.hermes
        if native:
            try:
                self.encoder.tool_call_format()
            except (gw.ModelError, gw.DataError) as error:
                remedy = "Or set agents.tool_format to hermes to teach the model that format."
                raise gw.ModelError(f"{error} {remedy}") from error
        probe = attrs.evolve(chat, schemas=_PROBE_TOOLS)
        replies = [{"role": "tool", "name": "Zq7Tool"}] if native else []
        replies += [{"role": "user"}] if steps or not native else []
        for reply in replies:
            ids = probe.between((), [{**reply, "content": "Zq7Reply"}])
            if "Zq7Reply" not in self.encoder.tokenizer.decode(list(ids)):
                raise _no_reply(reply["role"])
        return chat

    def hermes_if_needed(self, options: Options) -> Hermes | None:
        """A model that was trained in that format keeps it."""
        if not options.has_tools:
            return None
        if options.tool_format == "auto" and TITLE not in self.encoder.template_prelude:
            if self._supports_tools():
                return None
            self.notify(
                "The chat template has no tool support, so the tools are described in the system "
                "message and called in Hermes <tool_call> tags."
            )
        system = {"role": "system", "content": "Zq7System"}
        return Hermes(
            has_system_role=self._writes([system, _USER], [], "Zq7System"),
            reads_only_parts=not self._prints("Zq7Text") and self._prints(as_parts("Zq7Text")),
        )

    def _supports_tools(self) -> bool:
        result = {"role": "tool", "name": "act", "tool_call_id": _id(0), "content": "Zq7Reply"}
        messages = [_USER, _calling([gw.ToolCall("act", {"text": "Zq7Call"})]), result]
        return self._writes(messages, _PROBE_TOOLS, "Zq7Tool", "Zq7Call", "Zq7Reply")

    def _prints(self, content: Content) -> bool:
        """Asks the tokenizer, since the encoder gives a template the kind of content it reads."""
        with suppress(Exception):  # a template may raise anything
            messages = [{"role": "user", "content": content}]
            return "Zq7Text" in self.encoder.tokenizer.apply_chat_template(messages, tokenize=False)
        return False

    def _writes(self, messages: list[Message], schemas: list[Schema], *texts: str) -> bool:
        try:
            written = self.encoder.tokenizer.decode(list(self._render(messages, schemas)))
        except gw.ModelError:
            return False
        return all(text in written for text in texts)

    def _render(self, messages: list[Message], schemas: list[Schema] | None = None) -> Ids:
        kwargs = {**self.kwargs, "add_generation_prompt": True, "tools": schemas or None}
        with _as_model_error():
            return self.encoder.encode(self.encoder.render(messages, **kwargs))


@contextmanager
def _as_model_error() -> Iterator[None]:
    try:
        yield
    except gw.DataError as error:
        raise gw.ModelError(f"An episode's messages cannot be written: {error}") from error


def _no_reply(role: str) -> gw.ModelError:
    return gw.ModelError(
        f"The chat template does not write a {role} message after the turn that it answers.\n"
        "Give another with chat_template_path."
    )


def _id(number: int) -> str:
    return f"call{number:05}"  # Mistral's templates insist on nine letters and digits


def _calling(calls: list[gw.ToolCall]) -> Message:
    entries = [{"id": _id(n), **call.as_dict()} for n, call in enumerate(calls)]
    return {"role": "assistant", "content": "", "tool_calls": entries}


def _images_apart(results: list[Message]) -> list[Message]:
    """The results with a label in place of each image, and then a user message with the images."""
    shown: list[Content] = []

    def text_of(part: dict[str, Any]) -> str:
        if part["type"] == "text":
            return str(part["text"])
        shown.append(joined(label := f"[image {len(shown) + 1}]", [part]))
        return label

    texts = [{**r, "content": "".join(map(text_of, as_parts(r["content"])))} for r in results]
    return [*texts, {"role": "user", "content": joined(*shown)}]
