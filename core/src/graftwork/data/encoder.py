"""Turns a row into the token sequences that are trained."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from graftwork.data import findings, pretokenised
from graftwork.data.messages import Message
from graftwork.data.shapes import Exchange, Shapes, first_of, missing
from graftwork.data.template import Template
from graftwork.data.tokens import Ids, Tokens
from graftwork.errors import DataError, DropRow
from graftwork.records import Row, Sequence, join_turns, shared_length


class Encoder:
    """A run's tokenizer, chat template and length limit. Hooks are offered it.

    Its methods that take a row recognise every supported shape. They raise `DataError` for a bad
    row, and `DropRow` for one of which nothing could be trained.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        max_length: int | None = None,
        chat: bool = False,
        system_prompt: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        model_eos_ids: Iterable[int] = (),
        split_long_text: bool = True,
        train_template_ending: bool = False,
    ) -> None:
        self._splits_text, self._trains_ending = split_long_text, train_template_ending
        self.tokenizer = tokenizer
        self.max_length = max_length
        has_template = bool(tokenizer.chat_template)
        self._shapes = Shapes(chat=chat, system_prompt=system_prompt, has_template=has_template)
        self._template = Template(tokenizer, chat_template_kwargs or {})
        self._tokens = Tokens(tokenizer, model_eos_ids, self._template.ending())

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

        If their `context` ends by opening a think block, the text begins with that tag.
        """
        hidden = {*self.stop_ids, self.tokenizer.pad_token_id}
        opened = re.search(r"<think>\s*\Z", self._tokens.decode(tuple(context)[-12:]))
        text = self._tokens.decode(token for token in ids if token not in hidden)
        return opened[0] + text if opened else text

    def note(self, remark: str) -> None:
        """From a row parser: tell the user about this row. Equal remarks are counted."""
        findings.note(remark)

    def prompt(self, row: Row) -> Row:
        """The row with one untrained sequence to sample from, and that prompt in "prompt"."""
        columns = dict(row.columns)
        if first_of(row.columns, "prompt_ids"):
            findings.current().shape = "prompt_ids, pre-tokenised"
            ids = self._tokens.nonempty(pretokenised.integers(columns, "prompt_ids"))
            columns.setdefault("prompt", self._tokens.decode(ids))
        else:
            exchange = self._shapes.prompt(row.columns)
            columns["prompt"] = exchange.prompt
            if exchange.answers:
                columns.setdefault("completion", exchange.answers[0])
            if exchange.is_chat:
                self._template.check_context(exchange.prompt, exchange.template_kwargs)
                ids = self.encode(self._template.prompt(exchange.prompt, exchange.template_kwargs))
            else:
                ids = self._tokens.opening(exchange.prompt)
        if self.max_length is not None and len(ids) >= self.max_length:
            raise DropRow("the prompt leaves no room for an answer", needs=len(ids) + 1)
        return Row(columns, row.place, [Sequence(ids, [False] * len(ids))])

    def completion(self, row: Row, *, train_prompt: bool = False) -> list[Sequence]:
        """The row's answers and their stop tokens, trained, each after its prompt.

        There are several sequences only if the template rewrites earlier turns. Raw text is all
        trained, in as many sequences as it takes; other rows are cut at `max_length`.
        """
        columns = row.columns
        if first_of(columns, "input_ids"):
            sequences = [pretokenised.read_sequence(columns, train_prompt=train_prompt)]
        elif first_of(columns, "completion_ids"):
            sequences = self._from_ids(row, ["completion_ids"])
        elif exchange := self._shapes.completion(columns):
            if exchange.prompt == "" and first_of(columns, "chosen"):
                sequences = self._split_texts([columns["chosen"], columns["rejected"]])[:1]
            else:
                sequences = self._answer(exchange, exchange.answers[0])
        elif first_of(columns, "text"):
            return self._text(columns["text"])
        else:
            wanted = '"prompt" and "completion", "messages", or "text"'
            raise missing(columns, wanted, "prompt=question completion=answer")
        if train_prompt and not first_of(columns, "input_ids"):
            sequences = _train_everything(sequences)
        return self._cut(sequences)

    def pair(self, row: Row, *, whole: bool = False) -> list[Sequence]:
        """The chosen and the rejected sequence, with the same prompt, each cut at `max_length`.

        With `whole`, each is the finished text that a sequence classifier reads, and only the token
        at which it is scored is trained. A pair that is too long is then dropped, not cut.
        """
        if whole:
            return self._whole_pair(row)
        if first_of(row.columns, "chosen_ids") and first_of(row.columns, "rejected_ids"):
            sides = self._from_ids(row, ["chosen_ids", "rejected_ids"])
        else:
            exchange = self._shapes.pair(row.columns)
            if exchange.prompt == "":
                sides = self._split_texts(exchange.answers)
            else:
                sides = [self._side(exchange, answer) for answer in exchange.answers]
        if sides[0].ids == sides[1].ids:
            raise DropRow("chosen and rejected are identical")
        first_difference = shared_length(sides[0].ids, sides[1].ids) + 1
        needs = max(first_difference, *map(_needs, sides))
        if self.max_length is not None and needs > self.max_length:
            raise DropRow("chosen and rejected do not differ within max_length", needs=needs)
        return [sequence for side in sides for sequence in self._cut([side])]

    def _whole_pair(self, row: Row) -> list[Sequence]:
        if first_of(row.columns, "chosen_ids") and first_of(row.columns, "rejected_ids"):
            texts = [side.ids for side in self._from_ids(row, ["chosen_ids", "rejected_ids"])]
        else:
            exchange = self._shapes.pair(row.columns)
            texts = [self._whole(exchange, answer) for answer in exchange.answers]
        pad = self.tokenizer.pad_token_id
        sides = [read_at_end(ids, self._tokens.eos_id if pad is None else pad) for ids in texts]
        if sides[0] == sides[1]:
            raise DropRow("chosen and rejected are identical")
        needs = max(len(side.ids) for side in sides)
        if needs > (self.max_length or needs):
            raise DropRow("chosen or rejected is longer than max_length", needs=needs)
        return sides

    def _whole(self, exchange: Exchange, answer: Any) -> Ids:
        if not exchange.is_chat:
            return self._whole_text(exchange.prompt + str(answer))
        messages, kwargs = exchange.prompt + answer, exchange.template_kwargs
        self._template.check_context(messages, kwargs)
        if len(messages) > 1 and messages[-1]["role"] == "assistant":
            self._template.turn(messages[:-1], messages[-1], kwargs)  # for what it would drop
        return self.encode(self._template.render(messages, kwargs))

    def _whole_text(self, text: str) -> Ids:
        return self._tokens.stopped(self._tokens.opening(text), self._tokens.eos_id)

    def _side(self, exchange: Exchange, answer: Any) -> Sequence:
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
            return self._conversation(exchange, answer)
        tokens, prompt = self._tokens, exchange.prompt
        ids = tokens.stopped(
            tokens.continuation(prompt, self.encode(prompt), answer), tokens.eos_id
        )
        return join_turns([(tokens.nonempty(tokens.opening(prompt)), ids)])

    def _conversation(self, exchange: Exchange, answer: list[Message]) -> list[Sequence]:
        messages, kwargs = exchange.prompt + answer, exchange.template_kwargs
        self._template.check_context(messages, kwargs)
        answers = [
            index
            for index, message in enumerate(messages)
            if index >= len(exchange.prompt) and message["role"] == "assistant"
        ]
        if not answers:
            raise DataError("the conversation has no assistant message.\nAdd the answer to train.")
        if answers[0] == 0:
            findings.note("an assistant message that opens the conversation is not trained")
        trained = [index for index in answers if index and messages[index].get("weight") != 0]
        if not trained:
            raise DropRow("no assistant message has a prompt and a weight above 0")
        if trained[-1] + 1 < len(messages):
            findings.note("messages after the last trained answer are left out")

        if self._tokens.lacks_stop and not self._trains_ending:
            findings.note(
                "the template ends a turn with no stop token, so EOS follows: see eos_token"
            )

        turns: list[tuple[Ids, Ids]] = []
        for index in trained:
            past_limit = turns and self.max_length and len(turns[-1][0]) >= self.max_length
            if past_limit and index != trained[-1]:  # the last one tells how much was cut
                continue
            prompt, text = self._template.turn(messages[:index], messages[index], kwargs)
            context = self.encode(prompt)
            if self._trains_ending:
                ids = self._tokens.continuation(prompt, context, text)
            else:
                text = text.removesuffix(self._tokens.trailer)
                ids = self._tokens.continuation(prompt, context, text)
                ids = self._tokens.stopped(ids, self._tokens.turn_end_id)
            turns.append((self._tokens.nonempty(context), ids))
        return join_turns(turns)

    def _text(self, text: Any) -> list[Sequence]:
        findings.current().shape = "text"
        if not isinstance(text, str) or not text.strip():
            raise DataError('"text" is empty or not text.\nFill it in, or remove the row.')
        ids = self._whole_text(text)
        if not self._splits_text:
            return self._cut(_train_everything([Sequence(ids, [False] * len(ids))]))
        # Each piece starts with the last token of the one before, so every token is trained once.
        stride = (self.max_length or len(ids) + 1) - 1
        pieces = [ids[start : start + stride + 1] for start in range(0, len(ids) - 1, stride)]
        if not pieces:
            raise DropRow("there is no token to train")
        if len(pieces) > 1:
            findings.note("long text is split into several rows, and none of it is lost")
        return [Sequence(piece, [index > 0 for index in range(len(piece))]) for piece in pieces]

    def _split_texts(self, texts: list[Any]) -> list[Sequence]:
        """Whole texts, whose prompt is what they share. Comparing tokens never cuts inside one."""
        return self._split([self._whole_text(str(text)) for text in texts])

    def _split(self, sides: list[Ids]) -> list[Sequence]:
        shared = min(shared_length(sides[0], sides[-1]), *(len(side) - 1 for side in sides))
        if shared <= len(self._tokens.opening("")):
            findings.note('chosen and rejected share no prompt: is a "prompt" column missing?')
        context = self._tokens.nonempty(sides[0][:shared])
        return [join_turns([(context, side[shared:])])[0] for side in sides]

    def _from_ids(self, row: Row, names: list[str]) -> list[Sequence]:
        findings.current().shape = f"{' + '.join(names)}, pre-tokenised"
        answers = [pretokenised.integers(row.columns, name) for name in names]
        if not all(answers):
            raise DataError(f'"{names[answers.index(())]}" is empty.\nFill it in.')
        if first_of(row.columns, "prompt_ids"):
            context = self._tokens.nonempty(pretokenised.integers(row.columns, "prompt_ids"))
            return [join_turns([(context, answer)])[0] for answer in answers]
        if len(answers) == 1:
            raise missing(row.columns, '"prompt_ids"', "prompt_ids=question_ids")
        return self._split(answers)

    def _cut(self, sequences: list[Sequence]) -> list[Sequence]:
        """Keep the start. An answer that is cut gets no stop token: it did not end there."""
        sequences = [sequence for sequence in sequences if sequence.num_trained]
        if not sequences:
            raise DropRow("there is no token to train")
        limit, longest = self.max_length, max(len(sequence.ids) for sequence in sequences)
        if limit is None or longest <= limit:
            return sequences
        kept = [Sequence(s.ids[:limit], s.trained[:limit]) for s in sequences if _needs(s) <= limit]
        if not kept:
            raise DropRow("the answer starts after max_length", needs=longest)
        findings.current().cut_tokens += longest - limit
        return kept


def read_at_end(ids: Ids, pad: int | None) -> Sequence:
    """Marks the last token that is not `pad`, as transformers' classifiers do for a row alone."""
    end = next((index for index in reversed(range(1, len(ids))) if ids[index] != pad), 1)
    ids = (*ids, pad or 0, pad or 0)[: end + 1]  # a first token cannot be marked
    return Sequence(ids, [index == end for index in range(end + 1)])


def _needs(sequence: Sequence) -> int:
    """The shortest cut that keeps a trained token."""
    return sequence.trained.index(True) + 1


def _train_everything(sequences: list[Sequence]) -> list[Sequence]:
    """Train all tokens; where a template rewrites history, those of the whole conversation."""
    ids = sequences[-1].ids
    if len(sequences) > 1:
        findings.note("the template rewrites earlier turns, and only their last form is trained")
    return [Sequence(ids, [index > 0 for index in range(len(ids))])]
