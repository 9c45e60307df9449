"""What the agent is told of a sampled turn: its text up to a stop string, and its tool calls."""

import secrets
from bisect import bisect_left
from contextlib import suppress

import attrs

import graftwork as gw
from graftwork_serve._requests import Message
from graftwork_serve._tools import READERS, Function, Reader, Tools, function

Ids = tuple[int, ...]


@attrs.frozen
class Reply:
    turn: gw.Turn
    """As it is trained: through the token that completed a stop string."""
    message: Message
    shown: int
    """How many of the sampled ids the message stands for."""

    @property
    def finish_reason(self) -> str:
        return "tool_calls" if "tool_calls" in self.message else self.turn.finish_reason


def call_entry(called: Function) -> Message:
    # Nine letters and digits, since some templates take no other id.
    return {"id": "c" + secrets.token_hex(4), "type": "function", "function": called}


@attrs.frozen
class Replies:
    encoder: gw.Encoder
    reader: Reader | None
    """`None` leaves the calls to the tokenizer's `response_template`."""

    @classmethod
    def candidates(cls, encoder: gw.Encoder) -> list["Replies"]:
        own = [None] if getattr(encoder.tokenizer, "response_template", None) else []
        return [cls(encoder, reader) for reader in (*READERS, *own)]

    def read(self, turn: gw.Turn, stops: list[str], tools: Tools) -> Reply:
        turn, text, shown = self._stopped(turn, stops)
        message: Message = {"role": "assistant", "content": text}
        if tools and turn.finish_reason == "stop":
            with suppress(ValueError):  # the agent gets a malformed call as text, and judges it
                beside, functions = self._calls(turn, text, tools)
                if functions:
                    message |= {"content": beside, "tool_calls": list(map(call_entry, functions))}
        return Reply(turn, message, shown)

    def _stopped(self, turn: gw.Turn, stops: list[str]) -> tuple[gw.Turn, str, int]:
        """Cutting ids off gives the very turn that a sampler would have stopped at."""
        ids = turn.sampled_ids

        def text(count: int) -> str:
            return self.encoder.decode(ids[:count], context=turn.context_ids)

        def starts(count: int) -> list[int]:
            own, given = text(count), len(text(0))  # a think tag that the context opened
            return [own.index(stop, given) for stop in stops if stop in own[given:]]

        if not starts(len(ids)):
            return turn, text(len(ids)), len(ids)
        end = bisect_left(range(len(ids)), True, lo=1, key=lambda count: bool(starts(count)))
        said = text(end)[: min(starts(end))]
        shown = bisect_left(range(end), True, key=lambda count: text(count).startswith(said))
        cut = attrs.evolve(
            turn,
            sampled_ids=ids[:end],
            logprobs=turn.logprobs[:end],
            full_logprobs=turn.full_logprobs and turn.full_logprobs[:end],
            finish_reason="stop",
        )
        return cut, said, shown

    def _calls(self, turn: gw.Turn, text: str, tools: Tools) -> tuple[str, list[Function]]:
        thought, end, said = text.rpartition("</think>")
        if "<think>" in said:  # a call that is only thought of is not made
            return text, []
        said, functions = self.reader(said, tools) if self.reader else self._parsed(turn, tools)
        return (thought + end + said).rstrip(), functions

    def _parsed(self, turn: gw.Turn, tools: Tools) -> tuple[str, list[Function]]:
        tokenizer, ids = self.encoder.tokenizer, turn.sampled_ids
        try:
            found = tokenizer.parse_response(list(ids), prefix=list(turn.context_ids), tools=tools)
            functions = [function(entry["function"]) for entry in found.get("tool_calls") or ()]
        except Exception as error:  # a response template is a program, and may raise anything
            raise ValueError("not a call") from error
        said = (found.get("content") or "").rpartition("</think>")[2]
        for stop in self.encoder.stop_ids.intersection(ids[-1:]):
            said = said.removesuffix(tokenizer.decode([stop]))
        return said, functions
