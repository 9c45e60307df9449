"""The teacher's prompt: the row's own, with a successful attempt, feedback or both."""

from contextlib import suppress
from string import Formatter

import graftwork as gw
from graftwork_sdpo._options import Options


def rows(row: gw.Row, encoder: gw.Encoder, options: Options) -> list[gw.Row]:
    task = encoder.prompt(row)
    reprompt(task, encoder, options, {})  # refuses now a prompt to which nothing can be added
    if row.columns.get("privileged_context") and not options.include_environment_feedback:
        encoder.note('"privileged_context" is not read without include_environment_feedback')
    return [task]


def hints(group: gw.Group, index: int, encoder: gw.Encoder, options: Options) -> dict[str, str]:
    """The "solution" and the "feedback" for one of a group's rollouts, where it has them."""
    found = {}
    successful = [
        rollout
        for other, rollout in enumerate(group.rollouts)
        if rollout.reward is not None
        and rollout.reward >= options.success_reward_threshold
        and not (other == index and options.dont_reprompt_on_self_success)
    ]
    if successful and options.use_successful_as_teacher:
        texts = [encoder.decode(t.sampled_ids, context=t.context_ids) for t in successful[0].turns]
        if options.remove_thinking_from_demonstration:
            texts = [gw.split_reasoning(t, encoder.reasoning_markers)[1].strip() for t in texts]
        solution = encoder.quote("\n".join(texts))
        found["solution"] = options.solution_template.format(successful_previous_attempt=solution)
    given = group.task.row.columns.get("privileged_context")
    feedback = group.rollouts[index].info.get("privileged_context", given)
    is_spare = found and options.environment_feedback_only_without_solution
    has_feedback = feedback is not None and str(feedback).strip()
    if options.include_environment_feedback and has_feedback and not is_spare:
        feedback = encoder.quote(str(feedback))
        found["feedback"] = options.feedback_template.format(feedback_raw=feedback)
    return found


def reprompt(
    row: gw.Row, encoder: gw.Encoder, options: Options, hints: dict[str, str]
) -> tuple[int, ...] | None:
    """`None` if it is too long."""
    sides = [""]  # the text before the prompt, and that after it
    for literal, field, _, _ in Formatter().parse(options.reprompt_template):
        sides[-1] += literal + hints.get(field or "", "")
        if field == "prompt":
            sides.append("")
    with suppress(gw.DropRow):
        ids = encoder.prompt_between(row, *sides)
        if len(ids) <= options.max_reprompt_len:
            return ids
    return None
