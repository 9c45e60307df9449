"""Turns a row into the token sequences that are trained."""

from collections.abc import Collection, Iterable, Mapping
from copy import copy
from datetime import date
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from graftwork.api.errors import DataError, DropRow
from graftwork.api.media import Media, MediaToken, Processor, media_in
from graftwork.api.records import Row, Sequence, Turn, join_turns, shared_length
from graftwork.data import findings, masks
from graftwork.data.columns import Renamed, has, missing
from graftwork.data.conversation import Conversations, ParsedTurn
from graftwork.data.markers import Markers
from graftwork.data.media import Placeholders, has_images, in_parts
from graftwork.data.messages import PARTS, Message
from graftwork.data.shapes import Exchange, Shapes
from graftwork.data.template import Template
from graftwork.data.tokens import Ids, Tokens

Chat = tuple[list[Message], Mapping[str, Any]]
"""Messages, and the arguments of the template."""


class Encoder:
    """A run's tokenizer, chat template and length limit. Any hook can ask for it.

    Its methods that take a row recognise every supported shape. They raise `DataError` for a bad
    row, and `DropRow` for one of which nothing could be trained.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        max_length: int | None = None,
        chat: bool | None = False,
        system_prompt: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        template_prelude: str | None = None,
        model_eos_ids: Iterable[int] = (),
        split_long_text: bool = True,
        train_template_ending: bool = False,
        text_block: int | None = None,
        quote_control_tokens: bool = True,
        never_quoted: Collection[str] = (),
        today: date | None = None,
        processor: Processor | None = None,
        why_no_processor: str | None = None,
        defaults_version: int = 2,
    ) -> None:
        self._splits_text, self._trains_ending = split_long_text, train_template_ending
        self._text_block, self._quotes = text_block, quote_control_tokens
        self._reads_masks = defaults_version > 1
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.chat = True if system_prompt is not None and chat is False else chat
        """`None` means that text prompts go through the chat template, if there is one."""
        self.system_prompt = system_prompt
        self.chat_template_kwargs = dict(chat_template_kwargs or {})
        as_written = train_template_ending or defaults_version == 1
        self._media = Placeholders(processor, why_no_processor)
        template = partial(Template, tokenizer, self.chat_template_kwargs, self._media, today)
        self._template = template(closes_think=not as_written, prelude=template_prelude)
        self.template_prelude: str = self._template.prelude
        """Jinja that runs before the chat template; by default, what a run saved with it."""
        bare = template(prelude="")  # a prelude changes no quoting, nor the rows of a 1.0 run
        self._prompts = bare if defaults_version == 1 else self._template
        self._tokens = Tokens(tokenizer, model_eos_ids, self._template.ending(), self._media)
        self._markers = Markers(tokenizer, bare, never_quoted)
        self._conversations = Conversations(tokenizer, self._tokens, self._markers, self.render)
        self._shapes = Shapes(
            chat=self.chat,
            system_prompt=system_prompt,
            template=str(tokenizer.chat_template or ""),
            is_rendered=self._markers.is_rendered,
            stop_tokens=tuple(self._tokens.decode([stop]) for stop in self._tokens.stop_ids),
            defaults_version=defaults_version,
        )

    @property
    def processor(self) -> Processor | None:
        """What reads images; `None` in a run that takes only text."""
        return self._media.processor

    @property
    def reasoning_markers(self) -> tuple[str, str] | None:
        """What the chat template writes before reasoning, and between it and the reply."""
        return self._markers.reasoning

    @property
    def stop_ids(self) -> frozenset[int]:
        """Every token that ends an answer."""
        return self._tokens.stop_ids

    @property
    def _taught_stop_ids(self) -> set[int]:
        return {self._tokens.eos_id, self._tokens.turn_end_id}

    def encode(self, text: str) -> tuple[int, ...]:
        """The ids of some text, with no special token added."""
        return self._tokens.encode(text)

    def decode(self, ids: Iterable[int], *, context: Iterable[int] = ()) -> str:
        """The text of sampled ids, without stop tokens or padding. Other tags stay.

        If their `context` ends by opening the reasoning, the text begins with that marker.
        """
        return self._conversations.decode(tuple(ids), tuple(context))

    def parse_turn(
        self, turn: Turn, tools: Iterable[dict[str, Any]] = (), *, call_format: str | None = None
    ) -> ParsedTurn:
        """A sampled turn's reasoning, reply and tool calls.

        Calls are parsed only if there are `tools`, which are JSON schemas, and never in reasoning
        or in a turn that was cut off. `call_format` is by default `tool_call_format()`.
        """
        return self._conversations.parse(turn, list(tools), call_format)

    def tool_call_format(self) -> str:
        """How the chat template writes calls: "response_template", "hermes", "llama" or "xml".

        It raises `ModelError` if none of them reads a call back.
        """
        return self._conversations.call_format

    def ids_after_turn(
        self,
        sampled_ids: Iterable[int],
        history: list[Message],
        new: list[Message],
        **arguments: Any,
    ) -> tuple[int, ...] | None:
        """What follows a sampled turn: the `new` messages, up to where the model speaks again.

        `history` ends with the turn's message, and `arguments` are the template's. The result is
        `None` if the template leaves that message out once others follow it.
        """
        return self._conversations.ids_after(tuple(sampled_ids), history, new, arguments)

    def read_image(self, value: Any, folder: Path | None = None) -> Media:
        """An image for a message's part `{"type": "image", "image": ...}`, which `render` takes.

        `value` is anything that a row may hold. A path is refused unless there is a `folder` for
        it to start from. It raises `DataError` for a bad image, or if the run cannot read any.
        """
        return self._media.required().read(value, folder)

    def quote(self, value: Any) -> Any:
        """Text, or lists and dicts of it, marked so that `encode` makes no control token of it."""
        return self._markers.quote(value)

    def render(self, messages: list[Message], **arguments: Any) -> str:
        """The chat template's text, for `encode`, with the control tokens in messages quoted.

        `arguments` are the template's, such as `tools` and `add_generation_prompt`.
        """
        return self._template.render(*self._quoted(messages, arguments))

    def conversation(self, row: Row) -> list[Message] | None:
        """The messages that a task's prompt was made from; `None` if it is plain text."""
        if has(row.columns, "prompt_ids"):
            return None
        exchange = self._shapes.prompt(row.columns)
        return _without_masks(exchange.prompt) if exchange.is_chat else None

    def template_arguments(self, row: Row) -> dict[str, Any]:
        """What a task's own columns pass to the chat template, for `render`."""
        if has(row.columns, "prompt_ids"):
            return {}
        return dict(self._shapes.prompt(row.columns).template_kwargs)

    def _quoted(self, messages: list[Message], kwargs: Mapping[str, Any]) -> Chat:
        if not self._quotes:
            return messages, kwargs
        return self._markers.quote_messages(messages), self._markers.quote(kwargs, tags_too=False)

    def _whole_chat(self, exchange: Exchange, answer: list[Message]) -> Chat:
        """The prompt and the answer, quoted, and refused if the template would drop a part."""
        messages, kwargs = self._quoted(exchange.prompt + answer, exchange.template_kwargs)
        self._template.check_context(messages, kwargs)
        return messages, kwargs

    def _clipped(self, text: str) -> str:
        return self._tokens.clip(text, self.max_length)

    def note(self, remark: str) -> None:
        """From a row parser: tell the user about this row. Equal remarks are counted."""
        findings.note(remark)

    def prompt(self, row: Row) -> Row:
        """The row with one untrained sequence to sample from, and that prompt in "prompt"."""
        columns = copy(row.columns) if isinstance(row.columns, Renamed) else dict(row.columns)
        if has(row.columns, "prompt_ids"):
            findings.set_shape(findings.Form.PRETOKENISED, "prompt_ids")
            ids = self._tokens.nonempty(masks.integers(columns, "prompt_ids"))
            if not media_in(ids):
                _refuse_images(columns, "prompt_ids")
            columns.setdefault("prompt", self._tokens.decode(ids))
        else:
            exchange = self._shapes.prompt(row.columns)
            columns["prompt"] = exchange.text or _without_masks(exchange.prompt)
            if exchange.answers:
                columns.setdefault("completion", _without_masks(exchange.answers[0]))
            if exchange.is_chat:
                whole = list(chain(exchange.prompt, *exchange.answers))
                messages, kwargs = self._quoted(whole, exchange.template_kwargs)
                messages = messages[: len(exchange.prompt)]  # the answer is quoted for the report
                self._prompts.check_context(messages, kwargs)
                text = self._prompts.prompt(messages, kwargs)
                ids = self.encode(self._clipped(text))
            else:
                ids = self._tokens.with_start(self._clipped(exchange.prompt))
        if self.max_length is not None and len(ids) >= self.max_length:
            raise DropRow("the prompt leaves no room for an answer", needs=len(ids) + 1)
        return Row(columns, row.place, [Sequence(ids, [False] * len(ids))])

    def prompt_between(self, row: Row, before: str, after: str) -> tuple[int, ...]:
        """The ids of a task's prompt, with text on both sides of the user's last message."""
        messages, prompt = self.conversation(row), row.columns["prompt"]
        is_text = messages is None and row.columns.get("prompt_ids") is None
        if is_text and self.quote(prompt) == prompt:  # else it has been through a chat template
            return self.prompt(Row({"prompt": before + prompt + after})).sequences[0].ids
        users = [index for index, message in enumerate(messages or []) if message["role"] == "user"]
        if not messages or not users:
            raise DataError(
                "the prompt has no user message to which context could be added.\n"
                "Give messages or plain text, not token ids or the output of a chat template."
            )
        content = messages[users[-1]]["content"]
        if isinstance(content, str):
            content = before + content + after
        else:  # it has images
            content = [{"type": "text", "text": before}, *content, {"type": "text", "text": after}]
        messages[users[-1]] = {**messages[users[-1]], "content": content}
        is_begun = messages[-1]["role"] == "assistant"
        ending = {"continue_final_message" if is_begun else "add_generation_prompt": True}
        return self.encode(self.render(messages, **self.template_arguments(row) | ending))

    def completion(self, row: Row, *, train_prompt: bool = False) -> list[Sequence]:
        """The row's answers and their stop tokens, trained, each after its prompt.

        There are several sequences only if the template rewrites earlier turns. Raw text is all
        trained, in as many sequences as it takes; other rows are cut at `max_length`.
        """
        columns = row.columns
        if has(columns, "input_ids"):
            _refuse_images(columns, "input_ids")
            return self._truncate([masks.read_sequence(columns, train_prompt=train_prompt)])
        if has(columns, "completion_ids"):
            sequences = self._from_ids(row, ["completion_ids"])
        elif exchange := self._shapes.completion(columns):
            if exchange.prompt == "" and has(columns, "chosen"):
                sequences = self._split_texts([columns["chosen"], columns["rejected"]])[:1]
            else:
                sequences = self._answer(exchange, exchange.answers[0])
        elif has(columns, "text"):
            _refuse_images(columns, "text")
            return self._raw_text(columns["text"])
        else:
            wanted = '"prompt" and "completion", "messages", or "text"'
            raise missing(columns, wanted, "prompt=question completion=answer")
        if train_prompt:
            if len(sequences) > 1:
                findings.note(
                    "the template rewrites earlier turns, so they are trained as it renders them "
                    "in the full conversation"
                )
            sequences = [_all_trained(sequences[-1].ids)]
        return self._truncate(sequences)

    def pair(self, row: Row, *, whole: bool = False) -> list[Sequence]:
        """The chosen and the rejected sequence, with the same prompt, each cut at `max_length`.

        With `whole`, each is the finished text that a sequence classifier reads, and only the token
        at which it is scored is trained. A pair that is too long is then dropped, not cut.
        """
        if has(row.columns, "chosen_ids", "rejected_ids"):
            sides = self._from_ids(row, ["chosen_ids", "rejected_ids"])
            if whole:
                return self._classifier_pair([side.ids for side in sides])
        else:
            exchange = self._shapes.pair(row.columns)
            answers = exchange.answers
            if whole:
                return self._classifier_pair([self._classifier_ids(exchange, a) for a in answers])
            if exchange.prompt == "":
                sides = self._split_texts(answers)
            else:
                sides = [self._pair_side(exchange, answer) for answer in answers]
        if sides[0].ids == sides[1].ids:
            raise DropRow("chosen and rejected are identical")
        first_difference = shared_length(sides[0].ids, sides[1].ids) + 1
        needs = max(first_difference, *map(_min_length, sides))
        if self.max_length is not None and needs > self.max_length:
            raise DropRow("chosen and rejected do not differ within max_length", needs=needs)
        return [sequence for side in sides for sequence in self._truncate([side])]

    def _classifier_pair(self, texts: list[Ids]) -> list[Sequence]:
        pad = self.tokenizer.pad_token_id
        sides = [read_at_end(ids, self._tokens.eos_id if pad is None else pad) for ids in texts]
        if sides[0] == sides[1]:
            raise DropRow("chosen and rejected are identical")
        needs = max(len(side.ids) for side in sides)
        if needs > (self.max_length or needs):
            raise DropRow("chosen or rejected is longer than max_length", needs=needs)
        return sides

    def _classifier_ids(self, exchange: Exchange, answer: Any) -> Ids:
        if not exchange.is_chat:
            return self._whole_text(self._clipped(exchange.prompt + str(answer)))
        messages, kwargs = self._whole_chat(exchange, answer)
        if len(messages) > 1 and messages[-1]["role"] == "assistant":
            self._template.turn(messages[:-1], messages[-1], kwargs)  # raises if it drops a part
        return self.encode(self._clipped(self._template.render(messages, kwargs)))

    def _whole_text(self, text: str) -> Ids:
        return self._tokens.with_stop(self._tokens.with_start(text), self._tokens.eos_id)

    def _pair_side(self, exchange: Exchange, answer: Any) -> Sequence:
        sequences = self._answer(exchange, answer)
        if len(sequences) > 1:
            raise DataError(
                "an answer of this pair has several turns, and the chat template rewrites earlier "
                "turns, so it is not one sequence.\n"
                "Make the pair differ only in its last turn, or give another chat_template_path."
            )
        return sequences[0]

    def _answer(self, exchange: Exchange, answer: Any) -> list[Sequence]:
        if exchange.is_chat:
            return self._chat_sequences(exchange, answer)
        tokens, prompt = self._tokens, self._clipped(exchange.prompt)
        ids = tokens.continuation(prompt, self.encode(prompt), self._clipped(answer))
        ids = tokens.with_stop(ids, tokens.turn_end_id if exchange.is_rendered else tokens.eos_id)
        return join_turns([(tokens.nonempty(tokens.with_start(prompt)), ids)])

    def _chat_sequences(self, exchange: Exchange, answer: Any) -> list[Sequence]:
        messages, kwargs = self._whole_chat(exchange, answer)
        after_prompt = range(len(exchange.prompt), len(messages))
        answers = [index for index in after_prompt if messages[index]["role"] == "assistant"]
        if not answers:
            raise DataError("the conversation has no assistant message.\nAdd the answer to train.")
        if answers[0] == 0:
            findings.note("an assistant message that opens the conversation is not trained")
        trained = [index for index in answers if index and messages[index].get("weight") != 0]
        if self._reads_masks:
            trained = [index for index in trained if masks.is_trained(messages[index])]
        if not trained:
            raise DropRow(
                "no assistant message can be trained on: each is masked or has no prompt before it"
            )
        if trained[-1] + 1 < len(messages):
            findings.note("messages after the last trained answer are left out")

        if self._tokens.lacks_stop and not self._trains_ending:
            findings.note(
                "the template ends a turn with no stop token, so EOS is appended: see eos_token"
            )

        turns: list[tuple[Ids, Ids]] = []
        flags: list[bool] = []
        for index in trained:
            past_limit = turns and self.max_length and len(turns[-1][0]) >= self.max_length
            if past_limit and index != trained[-1]:  # the last one counts the cut tokens
                continue
            texts = self._template.turn(messages[:index], messages[index], kwargs)
            prompt, text = map(self._clipped, texts)
            context = self.encode(prompt)
            text = text if self._trains_ending else text.removesuffix(self._tokens.trailer)
            encode = partial(self._tokens.continuation, prompt, context)
            ids = encode(text)
            if not self._trains_ending:
                ids = self._tokens.with_stop(ids, self._tokens.turn_end_id)
            turns.append((self._tokens.nonempty(context), ids))
            if self._reads_masks and PARTS in messages[index]:
                flags += masks.token_flags(messages[index], texts[1], ids, encode)
            else:
                flags += [True] * len(ids)
        return masks.apply_flags(join_turns(turns), flags)

    def _raw_text(self, text: Any) -> list[Sequence]:
        findings.set_shape(findings.Form.RAW_TEXT)
        if not isinstance(text, str) or not text.strip():
            raise DataError('"text" is empty or not text.\nFill it in, or remove the row.')
        if not self._splits_text:
            return self._truncate([_all_trained(self._whole_text(self._clipped(text)))])
        ids = self._whole_text(text)
        block = self.max_length or len(ids) + 1
        if self._text_block and not self._markers.is_rendered(text):  # a chat stays with its prompt
            block = min(block, self._text_block)
        # Each piece starts with the last token of the one before, so every token is trained once.
        pieces = [ids[start : start + block] for start in range(0, len(ids) - 1, block - 1)]
        if not pieces:
            raise DropRow("there is no token to train")
        if len(pieces) > 1:
            findings.note("long text is split into several rows, and none of it is lost")
        return list(map(_all_trained, pieces))

    def _split_texts(self, texts: list[Any]) -> list[Sequence]:
        """The prompt is the texts' common prefix. It is found in tokens, so none is split."""
        sides = [self._whole_text(self._clipped(str(text))) for text in texts]
        return self._split_at_common_prefix(sides)

    def _split_at_common_prefix(self, sides: list[Ids]) -> list[Sequence]:
        shared = min(shared_length(sides[0], sides[-1]), *(len(side) - 1 for side in sides))
        if shared <= len(self._tokens.with_start("")):
            findings.note('chosen and rejected share no prompt: is a "prompt" column missing?')
        context = self._tokens.nonempty(sides[0][:shared])
        return [join_turns([(context, side[shared:])])[0] for side in sides]

    def _from_ids(self, row: Row, names: list[str]) -> list[Sequence]:
        _refuse_images(row.columns, names[0])
        findings.set_shape(findings.Form.PRETOKENISED, *names)
        answers = [masks.integers(row.columns, name) for name in names]
        if not all(answers):
            raise DataError(f'"{names[answers.index(())]}" is empty.\nFill it in.')
        if has(row.columns, "prompt_ids"):
            context = self._tokens.nonempty(masks.integers(row.columns, "prompt_ids"))
            return [join_turns([(context, answer)])[0] for answer in answers]
        if len(answers) == 1:
            raise missing(row.columns, '"prompt_ids"', "prompt_ids=question_ids")
        return self._split_at_common_prefix(answers)

    def _truncate(self, sequences: list[Sequence]) -> list[Sequence]:
        """Truncate at `max_length`. A truncated answer gets no stop token: it did not end there."""
        sequences = [sequence for sequence in sequences if sequence.num_trained]
        if not sequences:
            raise DropRow("there is no token to train")
        limit, longest = self.max_length, max(len(sequence.ids) for sequence in sequences)
        if limit is None or longest <= limit:
            return sequences
        kept = [_cut(sequence, limit) for sequence in sequences if _min_length(sequence) <= limit]
        if not kept:
            raise DropRow("the answer starts after max_length", needs=longest)
        findings.current().cut_tokens += longest - limit
        return kept


def read_at_end(ids: Ids, pad: int | None) -> Sequence:
    """Marks the last token that is not `pad`, where transformers' classifiers read the score."""
    end = next((index for index in reversed(range(1, len(ids))) if ids[index] != pad), 1)
    ids = (*ids, pad or 0, pad or 0)[: end + 1]  # a first token cannot be marked
    return Sequence(ids, [index == end for index in range(end + 1)])


def _refuse_images(columns: Mapping[str, Any], name: str) -> None:
    if has_images(columns):
        raise DataError(
            f'images are not supported in "{name}".\nGive "messages", or "prompt" and "completion".'
        )


def _cut(sequence: Sequence, limit: int) -> Sequence:
    """Never inside an image, of which nothing is trained anyway."""
    rest = (token for token in sequence.ids[limit:] if isinstance(token, MediaToken))
    if (following := next(rest, None)) is not None and following.index:
        limit = max(media_in(sequence.ids[:limit]))
    return Sequence(sequence.ids[:limit], sequence.trained[:limit])


def _without_masks(part: Any) -> Any:
    if isinstance(part, str):
        return part
    return [{k: v for k, v in in_parts(message).items() if k != PARTS} for message in part]


def _min_length(sequence: Sequence) -> int:
    """The shortest cut that keeps a trained token."""
    return sequence.trained.index(True) + 1


def _all_trained(ids: Ids) -> Sequence:
    """But for the first token, which nothing predicts, and for images."""
    return Sequence(ids, [at > 0 and type(token) is not MediaToken for at, token in enumerate(ids)])
