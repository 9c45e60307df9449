"""Rows that say what is trained: with flags on messages and their parts, or masks on token ids."""

from collections.abc import Callable

from graftwork.api.errors import DataError
from graftwork.api.records import Sequence, shared_length
from graftwork.data import findings
from graftwork.data.columns import Columns, has
from graftwork.data.messages import MASKED, OTHER_WEIGHTS, PARTS, Message, decoded, says_to_train
from graftwork.data.tokens import Ids

_IGNORED = -100
_MASKS = ("attention_mask", "labels", "completion_mask", "assistant_masks", "loss_mask")


def is_trained(answer: Message) -> bool:
    if answer.get("train_detail"):
        raise DataError(
            'an answer has "train_detail", which is not supported.\n'
            'Give its content as parts, with "train": false on those to leave out.'
        )
    return says_to_train(answer, "an answer", (*OTHER_WEIGHTS, *MASKED))


def token_flags(answer: Message, text: str, ids: Ids, encode: Callable[[str], Ids]) -> list[bool]:
    """Whether each of `ids`, which are the answer's rendered `text`, is trained.

    A token that spans two parts goes with the later. The stop token goes with the last part, unless
    a tool call stands between them.
    """
    flags, position = [True] * len(ids), _content_start(answer, text)
    parts = [(part.strip(), trained) for part, trained in answer[PARTS] if part.strip()]
    for number, (part, trained) in enumerate(parts, 1):
        start = text.find(part, position)
        if start < 0:
            raise DataError(
                "the chat template changes a part of an answer, so its mask cannot be kept.\n"
                "Mask the whole message, or none of it."
            )
        position = start + len(part)
        if not trained:
            first, end = (shared_length(ids, encode(text[:n])) for n in (start, position))
            end = len(ids) if number == len(parts) and "tool_calls" not in answer else end
            flags[first:end] = [False] * (end - first)
    return flags


def _content_start(answer: Message, text: str) -> int:
    """In the rendered `text`, whose reasoning may have the same words, or may have been dropped."""
    reasoning, content = answer.get("reasoning_content", "").strip(), answer["content"].strip()
    after = text.find(reasoning) + len(reasoning) if reasoning in text else 0
    return next((at for at in (text.find(content, after), text.find(content)) if at >= 0), after)


def apply_flags(sequences: list[Sequence], flags: list[bool]) -> list[Sequence]:
    """Mask the tokens whose flag is false. `flags` has one for each trained token, in order."""
    if all(flags):
        return sequences
    remaining = iter(flags)
    return [Sequence(s.ids, [flag and next(remaining) for flag in s.trained]) for s in sequences]


def integers(columns: Columns, name: str) -> Ids:
    value = decoded(columns[name], f'"{name}"')
    if not isinstance(value, list | tuple) or not all(isinstance(item, int) for item in value):
        raise DataError(f'"{name}" is not a list of whole numbers.\nGive one, such as [1, 5, 9].')
    return tuple(value)


def read_sequence(columns: Columns, *, train_prompt: bool) -> Sequence:
    """`input_ids`, trained wherever none of its masks says otherwise."""
    findings.set_shape(findings.Form.PRETOKENISED, "input_ids")
    ids = integers(columns, "input_ids")
    if has(columns, "seq_lengths") and len(integers(columns, "seq_lengths")) > 1:
        raise DataError(
            '"seq_lengths" says that several rows are packed into this one, where they would '
            "attend to each other.\nGive them unpacked: batches are already padding-free."
        )
    masks = {name: _mask(columns, name, ids) for name in _MASKS if has(columns, name)}
    unpadded = [i for i, flag in enumerate(masks.get("attention_mask", [True] * len(ids))) if flag]
    if not unpadded:
        raise DataError('"input_ids" is empty.\nFill it in, or remove the row.')
    if train_prompt:
        masks = {name: mask for name, mask in masks.items() if name == "labels"}
    trained = [i != unpadded[0] and all(mask[i] for mask in masks.values()) for i in unpadded]
    return Sequence([ids[i] for i in unpadded], trained)


def _mask(columns: Columns, name: str, ids: Ids) -> list[bool]:
    values = integers(columns, name)
    if len(values) != len(ids):
        raise DataError(
            f'"{name}" has {len(values)} values for {len(ids)} "input_ids".\nGive one for each.'
        )
    if name != "labels":
        if not set(values) <= {0, 1}:
            raise DataError(f'"{name}" holds values other than 0 and 1.\nUse only those.')
        return [bool(value) for value in values]
    if any(label not in (token, _IGNORED) for token, label in zip(ids, values, strict=True)):
        raise DataError(
            '"labels" differs from "input_ids".\n'
            "Give each token's own id, not shifted, or -100 to leave it untrained."
        )
    return [label != _IGNORED for label in values]
