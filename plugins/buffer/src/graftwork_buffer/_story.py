"""A group's facts in plain words."""

import textwrap
from collections.abc import Iterator
from typing import Any

from graftwork_buffer._facts import Facts, lost
from graftwork_buffer._text import counted, json_line, listed, short, text_of

_ENDS = {"stop": "ended by itself (stop)", "length": "was cut off at a limit (length)"}


def _number(value: Any) -> str:
    if isinstance(value, dict):
        least, mean, most = (_number(value[key]) for key in ("min", "mean", "max"))
        return f"by token, {least} to {most} with mean {mean}"
    if isinstance(value, float):
        return f"{value:.6g}"
    return "none" if value is None else json_line(value)


def _steps(steps: list[int]) -> str:
    return f"step{'s' * (len(steps) != 1)} {listed(steps)}"


def _fate(own: Facts) -> str:
    return {
        "open": "not explored yet",
        "failed": "failed",
        "stored": "stored, in no batch",
        "dropped": f"dropped by {own['dropped_by']}",
        "left out": "left out by collate",
        "masked": "masked out of the loss (kept is false)",
        "untraced": "its group was collated, but no sequence names this rollout",
        "collated": f"in the batch of {_steps(own['steps'])}",
    }[own["fate"]]


def _quoted(title: str, value: Any) -> Iterator[str]:
    """The bar keeps a model's words apart from the trace's."""
    yield f"{title}:"
    yield from (f"  | {line}" for line in text_of(value).split("\n"))


def _values(title: str, values: Facts) -> Iterator[str]:
    if values:
        yield f"{title}:"
        yield from (f"  {short(f'{n}: {json_line(v)}', 200)}" for n, v in values.items())


def _spread(spread: Facts) -> str:
    values = spread.get("values")
    words = counted(spread["count"], "reward") if values is None else listed(map(_number, values))
    if spread["mean"] is not None:
        words += f"; mean {_number(spread['mean'])}"
    if spread["deviation"] is not None:
        words += f", sample standard deviation {_number(spread['deviation'])}"
    return words


def _deeds(operator: Facts, key: str | None) -> str:
    """To the group or, with `key`, first to that rollout."""
    if stale := operator.get("staleness"):
        longer = f" at the last step of a round of {stale['round']}" * (stale["round"] > 1)
        return (
            f"dropped the whole group at step {operator['step']}: its oldest turn, of version "
            f"{stale['version']}, was {counted(stale['age'], 'step')} old, and the bound is "
            f"{stale['bound']}{longer}"
        )
    if operator.get("dropped"):
        return "dropped the whole group"

    def name(own: str) -> str:
        return "this rollout" if own == key else own

    deeds = [f"removed {name(own)}" for own in operator.get("removed", ())]
    deeds += [f"rewrote the tokens of {name(own)}" for own in operator.get("rewritten", ())]
    changes = operator.get("rewards", {})
    shown = {own: pair for own, pair in changes.items() if key in (None, own)}
    for own, (old, new) in shown.items():
        deeds.append(f"changed the reward of {name(own)} from {_number(old)} to {_number(new)}")
    if others := len(changes) - len(shown):
        deeds.append(f"changed the reward of {counted(others, 'other rollout')}")
    if operator.get("added"):
        deeds.append(f"added {counted(operator['added'], 'rollout')}")
    return "; ".join(deeds) or "kept every rollout, with its reward and tokens"


def _course(group: Facts, key: str | None) -> Iterator[str]:
    yield f"The group's rewards: {_spread(group['rewards'])}"
    if group["operators"]:
        yield "Operators, in order:"
    for number, operator in enumerate(group["operators"], 1):
        yield f"  {number}. {operator['name']} {_deeds(operator, key)}"
    if group["batches"] and group["batches"][0]["rewards"] != group["rewards"]:
        yield f"The rewards that collate saw: {_spread(group['batches'][0]['rewards'])}"
    for batch in group["batches"]:
        yield f"The whole batch of {_steps(batch['steps'])}: {_spread(batch['batch_rewards'])}"
    if group["batches"] and group["options"]:
        title = "Options given" if group["options_are_given"] else "Options (no run.json was found)"
        pairs = (short(f"{name}={json_line(own)}", 90) for name, own in group["options"].items())
        yield from textwrap.wrap(f"{title}: {listed(pairs)}", 100, subsequent_indent="  ")


def _consumed(steps: list[int], checkpoint: int) -> Iterator[str]:
    if saved := [step for step in steps if step <= checkpoint]:
        yield f"Consumed: what was saved at step {checkpoint} has trained on it in {_steps(saved)}."
    if rest := [step for step in steps if step > checkpoint]:
        yield f"No checkpoint has {_steps(rest)}, which may not have been taken yet."


def _extras(sequence: Facts) -> Iterator[str]:
    return (f"{name} {_number(value)}" for name, value in sequence["extras"].items())


def _task(group: Facts) -> Iterator[str]:
    yield f"Row: {short(group['place'], 200)}"
    yield from _values("Columns", group["columns"])
    yield from _quoted("Prompt", group["prompt"])


def _rewards(rollout: Facts) -> Iterator[str]:
    yield "Rewards:"
    for name, own in rollout["rewards"].items():
        value, weight = own["value"], own["weight"]
        if value is None:
            yield f"  {name}: no opinion (weight {_number(weight)})"
        else:
            yield f"  {name}: {_number(value)} x weight {_number(weight)} = {value * weight:.6g}"
    if rollout["rest"]:
        yield f"  not from a named reward: {_number(rollout['rest'])}"
    yield f"  reward: {_number(rollout['reward'])}"
    if any(part is not None for part in rollout["turn_rewards"]):
        yield f"  of which, turn by turn: {listed(map(_number, rollout['turn_rewards']))}"


def _sampling(rollout: Facts) -> Iterator[str]:
    if rollout["corrected"]:
        yield f"Corrected in a file: {listed(rollout['corrected'])}."
    if rollout["tokens"] is None:
        yield "It has no tokens: a run that trains on it encodes the text."
        return
    size = f"{counted(rollout['tokens'], 'token')} in "
    size += counted(len(rollout["turn_rewards"]), "turn")
    yield f"It has {size}, and {_ENDS[rollout['finish_reason']]}."
    if rollout["policy_version"] is None:
        yield "This run's policy did not sample it, so it has no version and no staleness."
        return
    ages = zip(rollout["staleness"], rollout["steps"], strict=True)
    staleness = listed(f"{age} at step {step}" for age, step in ages)
    yield f"Policy version {rollout['policy_version']}{staleness and f'; staleness {staleness}'}."


def tell_rollout(group: Facts, rollout: Facts) -> Iterator[str]:
    yield f"Rollout {rollout['id']}: {_fate(rollout)}."
    yield from _task(group | {"prompt": rollout["prompt"]})
    yield from _quoted("Completion", rollout["completion"])
    yield from _sampling(rollout)
    yield from _values("Info", rollout["info"])
    yield from _rewards(rollout)
    yield from _course(group, rollout["id"])
    for batch in rollout["collated"]:
        made = counted(len(batch["sequences"]), "sequence")
        if batch["sequences"] or rollout["fate"] != "untraced":
            yield f"For {_steps(batch['steps'])}, collate made {made} of it."
        for sequence in batch["sequences"]:
            yield f"  With {counted(sequence['tokens'], 'trained token')}:"
            yield from (f"    {extra}" for extra in _extras(sequence))
    yield from _consumed(rollout["steps"], group["checkpoint"])


def tell_group(group: Facts) -> Iterator[str]:
    yield f"Task {group['task']}: {_fate(group)}."
    yield from _task(group)
    if group["failure"] is not None:
        yield from _quoted("Cause", group["failure"])
    if not group["rollouts"]:
        return
    yield "Rollouts:"
    for rollout in group["rollouts"]:
        corrected = ", corrected" * bool(rollout["corrected"])
        yield f"  {rollout['id']}: reward {_number(rollout['reward'])}{corrected}, {_fate(rollout)}"
        yield f"    | {short(text_of(rollout['completion']), 90)}"
        for batch in rollout["collated"][:1]:
            for sequence in batch["sequences"][:1]:
                if brief := [own for own in _extras(sequence) if "logprobs " not in own]:
                    yield f"    {'; '.join(brief)}"
    yield from _course(group, None)
    yield from _consumed(group["steps"], group["checkpoint"])


def tell_list(groups: list[Facts]) -> Iterator[str]:
    rows = [("task", "mean reward", "fate", "prompt")]
    for group in groups:
        fate, gone = _fate(group), len(lost(group))
        if gone and group["fate"] not in ("dropped", "masked"):
            fate += f", without {gone} of {len(group['rollouts'])}"
        if group["failure"]:
            fate += f": {short(group['failure'], 40)}"
        if any(rollout["corrected"] for rollout in group["rollouts"]):
            fate += ", corrected"
        prompt = group["prompt"]
        prompt = prompt[-1:] if isinstance(prompt, list) else prompt  # the first are mostly alike
        mean = _number(group["rewards"]["mean"])
        rows.append((str(group["task"]), mean, fate, short(text_of(prompt), 50)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
