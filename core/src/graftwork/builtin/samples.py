"""samples.json: a few groups from every part of an online run, as text for a person to read."""

import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from io import BytesIO
from itertools import islice
from math import isfinite
from pathlib import Path
from typing import Any, SupportsFloat

import graftwork as gw

SAMPLES = "samples.json"
GROUP_BYTES = 64_000
THUMBNAILS, THUMBNAIL_SIDE = 4, 160
_Entry = dict[str, Any]


@gw.hookimpl
def graftwork_event(
    event: gw.Event,
    settings: gw.Settings,
    state: gw.State,
    resources: gw.Resources,
    notify: gw.Notify,
) -> None:
    """`state["entries"]` also has the groups that are collated for later steps."""
    entries, limit = state.get("entries", []), settings.save_samples
    if event.name == "collate" and limit and event.groups:
        heads = [_head(event.step, group) for group in event.groups]
        new = [
            heads[index] | _body(event.groups[index], list(event.examples), event.tokenizer.decode)
            for index in _extreme_groups(heads)
        ]
        # A step that failed is collated again when the run is resumed.
        state["entries"] = [entry for entry in entries if entry["step"] != event.step] + new
    elif event.name == "start" or (event.name == "step" and limit and entries):
        shown = [entry for entry in entries if entry["step"] <= event.step]
        if event.name == "step":
            shown = _thinned(shown, event.step, limit)
            state["entries"] = shown + [entry for entry in entries if entry["step"] > event.step]
        if shown != resources.get("written") and (limit or not event.step):
            try:
                _write(event.output_dir / SAMPLES, shown)
                resources["written"] = shown
            except OSError as error:  # nothing that is trained depends on it
                notify(f"{SAMPLES} is out of date, since writing it failed: {error.strerror}.")


def _thinned(entries: list[_Entry], step: int, limit: int) -> list[_Entry]:
    """Three groups of each stretch of steps. The stretches double as the run goes on."""
    width = 2 ** ((step - 1) // max(limit // 3, 1)).bit_length()
    stretches = defaultdict(list)
    for entry in entries:
        stretches[(entry["step"] - 1) // width].append(entry)
    return [
        stretch[index]
        for stretch in stretches.values()
        for index in _extreme_groups(stretch, limit)
    ]


def _write(path: Path, groups: list[_Entry]) -> None:
    if not groups:
        path.unlink(missing_ok=True)
        return
    draft = path.with_name(f".{path.name}")
    content = json.dumps({"format_version": 1, "groups": groups}, indent=2)
    draft.write_text(content + "\n", encoding="utf-8")
    draft.replace(path)


def _body(
    group: gw.Group, examples: list[gw.Example], decode: Callable[[list[int]], str]
) -> _Entry:
    """Texts and lists are cut ever shorter, until the whole fits."""
    found = (media for r in group.rollouts for turn in r.turns for media in turn.media.values())
    images = _thumbnails(islice(dict.fromkeys(found), THUMBNAILS))
    hidden = ("prompt", "image", "images") if images else ("prompt",)
    columns = {name: value for name, value in group.task.row.columns.items() if name not in hidden}
    ranked = sorted(group.rollouts, key=lambda rollout: -(_finite(rollout.reward) or 0))
    contexts = [rollout.turns[0].context_ids for rollout in group.rollouts]
    prompts = {ids: _prompt(ids, decode) for ids in set(contexts)}
    room = 8192
    while True:
        shown = {id(rollout) for rollout in _ends(ranked, room // 64)}
        body = {
            "place": _cut(group.task.row.place, room),
            "columns": _named({n: _cut(str(v), room // 8) for n, v in columns.items()}, room),
            "prompt": _cut(prompts[contexts[0]], room),
            "rollouts": [
                _rollout(rollout, examples, room)
                | ({} if ids == contexts[0] else {"prompt": _cut(prompts[ids], room)})
                for rollout, ids in zip(group.rollouts, contexts, strict=True)
                if id(rollout) in shown
            ],
        } | ({"images": dict(images[: room // 2048 + 1])} if images else {})
        if len(json.dumps([[body]], indent=2)) < GROUP_BYTES - 500:  # the head needs less
            return body
        room = room * 2 // 3


def _prompt(ids: tuple[int, ...], decode: Callable[[list[int]], str]) -> str:
    """An image's label stands for all from its first placeholder to its last."""
    text, start = "", 0
    for at, token in enumerate(ids):
        if isinstance(token, gw.MediaToken):
            text += "" if token.index else f"{decode(list(ids[start:at]))}{token.media}"
            start = at + 1
    return text + decode(list(ids[start:]))


def _thumbnails(images: Iterable[gw.Media]) -> list[tuple[str, str]]:
    """Each label with a data URL of a JPEG. Even for noise that is under half of GROUP_BYTES."""
    found = []
    for media in images:
        with suppress(gw.DataError):  # nothing that is trained depends on it
            image = media.open()
            image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
            image = image.convert("RGBA")
            flat = image.convert("RGB").point(lambda _: 255)
            flat.paste(image, mask=image)
            flat.info.clear()  # a file's comment may be of any size
            flat.save(file := BytesIO(), "JPEG", quality=70)
            found.append((str(media), gw.Media("", 0, file.getvalue()).data_url()))
    return found


def _head(step: int, group: gw.Group) -> _Entry:
    own = (rollout for rollout in group.rollouts if not rollout.sampled_by)
    rewards = [value for rollout in own if (value := _finite(rollout.reward)) is not None]
    return {
        "step": step,
        "task": group.task.number,
        "size": len(group.rollouts),
        "reward": statistics.mean(rewards) if rewards else None,
        "reward_std": statistics.pstdev(rewards) if rewards else None,
    }


def _extreme_groups(heads: list[_Entry], most: int = 3) -> list[int]:
    """The indices of the widest reward spread, the lowest reward and the highest. Ties: first."""
    places = [i for i, head in enumerate(heads) if head["reward"] is not None] or [0]
    roles = (("reward_std", 1), ("reward", -1), ("reward", 1))[:most]
    return sorted({max(places, key=lambda i: sign * (heads[i][key] or 0)) for key, sign in roles})


def _rollout(rollout: gw.Rollout, examples: list[gw.Example], room: int) -> _Entry:
    """Its `extras` are what collate told the loss, each as a mean over the trained tokens."""
    made = [(e, s) for e in examples for s in e.sequences if s.source == rollout.id != ""]
    is_known = made or all(s.source for example in examples for s in example.sequences)
    extras: dict[str, list[float]] = defaultdict(list)
    for example, sequence in made:
        for name, value in {**sequence.extras, **example.extras}.items():
            if not name.startswith("_"):
                extras[name] += (
                    value if isinstance(value, tuple) else [value] * sequence.num_trained
                )
    means = {name: _finite(sum(values) / len(values)) for name, values in extras.items() if values}
    return {
        "id": rollout.id,
        "completion": _completion(rollout.completion, room),
        "turns": len(rollout.turns),
        "tokens": len(rollout.sampled_ids),
        "trained_tokens": sum(sequence.num_trained for _, sequence in made) if is_known else None,
        "finish_reason": rollout.turns[-1].finish_reason,
        "reward": _finite(rollout.reward),
        "rewards": _named({name: _finite(own) for name, own in rollout.rewards.items()}, room),
        "extras": _named(means, room),
    } | ({"sampled_by": name[:64]} if (name := rollout.sampled_by) else {})


def _completion(completion: Any, room: int) -> list[dict[str, str]]:
    """As messages. Plain text has no role; tool calls and the like follow a message's content."""
    parts, messages = [], completion if isinstance(completion, list) else [completion]
    for message in messages:
        fields = dict(message) if isinstance(message, Mapping) else {"content": message}
        role, given = fields.pop("role", ""), {k: v for k, v in fields.items() if v is not None}
        lines = [_text(given.pop("content", "")), *(f"{k}: {v}" for k, v in given.items())]
        parts.append((str(role), "\n".join(filter(None, lines))))
    shown = _ends(parts, room // 128)
    if left := len(parts) - len(shown):
        shown.insert(len(shown) // 2, ("", f"[{left:,} messages left out]"))
    share = 2 * room // (len(shown) + 1)
    return [{"role": role[:32], "text": _cut(text, share)} for role, text in shown]


def _text(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        return "".join(str(part.get("image") or part.get("text", part)) for part in content)
    return str(content)


def _finite(value: Any) -> float | None:
    """An operator may have put anything in a rollout's rewards."""
    return float(value) if isinstance(value, SupportsFloat) and isfinite(value) else None


def _ends(items: list[Any], most: int) -> list[Any]:
    half = most // 2 + 1
    return list(items) if len(items) <= 2 * half else items[:half] + items[-half:]


def _named(values: Mapping[str, Any], room: int) -> dict[str, Any]:
    return {str(name)[:64]: value for name, value in islice(values.items(), room // 32 + 4)}


def _cut(text: str, room: int) -> str:
    """Both ends stay: the last words of an answer are usually the ones that are scored."""
    if len(text) <= room + 40:
        return text
    half = room // 2 + 1
    return f"{text[:half]} [{len(text) - 2 * half:,} characters left out] {text[-half:]}"
