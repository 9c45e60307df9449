"""A selector that goes through the rows backwards, and an operator that drops and rescales."""

import attrs

import graftwork as gw


@attrs.frozen(kw_only=True)
class Options:
    scale: float = 1.0
    """Multiplies each reward."""


@gw.hookimpl
def graftwork_select(rows, count, state):
    start = state.get("chosen", 0)
    state["chosen"] = start + count
    return [len(rows) - 1 - number % len(rows) for number in range(start, start + count)]


@gw.hookimpl
def graftwork_operate(groups, options, step):
    kept = []
    for group in groups:
        if not group.task.row.columns["banned"]:
            step.log("row", group.task.index)
            rollouts = [attrs.evolve(r, reward=r.reward * options.scale) for r in group.rollouts]
            kept.append(gw.Group(group.task, rollouts))
    return kept
