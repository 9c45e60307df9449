"""Text to token ids: exactly one start token, exactly one stop token, and a clean seam between."""

from collections.abc import Iterable
from os.path import commonprefix
from typing import Any

from graftwork.errors import DataError, ModelError

Ids = tuple[int, ...]


class Tokens:
    def __init__(self, tokenizer: Any, model_eos_ids: Iterable[int], turn_ending: str) -> None:
        self._tokenizer = tokenizer
        if tokenizer.eos_token_id is None:
            raise ModelError("The tokenizer has no end-of-sequence token. Name one with eos_token.")
        self.eos_id: int = tokenizer.eos_token_id
        # The token that closes a turn in the template is not always among the declared ones.
        added = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        ending = [i for i in self.encode(turn_ending) if self.decode([i]).strip()]
        self.turn_end_id = ending[0] if ending and ending[0] in added else self.eos_id
        self.stop_ids = frozenset({self.eos_id, self.turn_end_id, *model_eos_ids})
        bare, dressed = self.encode("a"), tuple(tokenizer.encode("a"))
        self._start: Ids = dressed[: dressed.index(bare[0])] if bare else ()

    def encode(self, text: str) -> Ids:
        try:
            return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
        except (TypeError, UnicodeError) as error:
            raise DataError(
                "the text holds half of a character (a lone surrogate, such as \\ud83d).\n"
                "Remove it, or restore the other half."
            ) from error

    def decode(self, ids: Iterable[int]) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def opening(self, text: str) -> Ids:
        """Plain text at the start of a sequence, with the start token if the tokenizer adds one."""
        ids = self.encode(text)
        return ids if ids[: len(self._start)] == self._start else self._start + ids

    def nonempty(self, ids: Ids) -> Ids:
        """An empty context becomes a document boundary, so that the first token can be predicted."""
        bos = self._tokenizer.bos_token_id
        return ids or (self.eos_id if bos is None else bos,)

    def continuation(self, prompt: str, prompt_ids: Ids, text: str) -> Ids:
        """The ids that the model should produce for `text` after it has read `prompt_ids`.

        `prompt_ids` is `encode(prompt)`: what it reads at inference, whatever the answer may be.
        """
        whole = self.encode(prompt + text)
        if whole[: len(prompt_ids)] == prompt_ids:
            return whole[len(prompt_ids) :]
        # A token spans the seam. Encode the text apart: by itself or, for tokenizers that put a
        # space before any text, after an anchor that it does not merge with.
        wanted = self.decode(whole)
        for anchor in ("", "\n", "\x01", "1", self.decode([self.eos_id])):
            before = self.encode(anchor)
            ids = self.encode(anchor + text)
            if (
                ids[: len(before)] == before
                and self.decode(prompt_ids + ids[len(before) :]) == wanted
            ):
                return ids[len(before) :]
        seam = self.decode(whole[len(commonprefix([whole, prompt_ids])) :][:1])
        raise DataError(
            f"the prompt and the answer cannot be told apart: the token {seam!r} spans both.\n"
            "Move the boundary between them to a space or a line break."
        )

    def stopped(self, ids: Ids, stop_id: int) -> Ids:
        """End at the first stop token after the last word, or else add `stop_id`."""
        end = None
        for index in reversed(range(len(ids))):
            if ids[index] in self.stop_ids:
                end = index
            elif self.decode([ids[index]]).strip():
                break
        return (*ids, stop_id) if end is None else ids[: end + 1]
