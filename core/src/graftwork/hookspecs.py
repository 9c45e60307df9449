"""The hooks through which a plugin takes part in a run.

    offline   rows ----------------------------> collate -> the core scores -> loss -> step
    online    task -> rollout -> reward -> operate -^

An implementation is marked with `@graftwork.hookimpl` and names only the arguments it needs.
Besides those listed below, every hook may ask for:

- `options`: the plugin's own options;
- `settings`: the run's core options by name, read-only, and three facts. "on_policy": every step
  trains on what the policy has just sampled. "stale_samples": a batch may be collated by a later
  policy than sampled it. "explores": this process rolls out the tasks that are trained on;
- `state`: a dict of the plugin's own, which checkpoints keep. Only the hooks that see all of a
  step may write to it: setup, select, operate and before_step;
- `encoder`: the `Encoder` that turns text and messages into tokens;
- `notify`: a function that tells the user something, once, and records it in run.json.
"""

from __future__ import annotations

from collections import abc
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

import pluggy

if TYPE_CHECKING:
    from graftwork.batch import Batch
    from graftwork.records import Example, Group, Rollout, Row, Sequence, Step, Task, Turn
    from graftwork.scores import ModelScores, Scores
    from graftwork.terms import Loss

hookspec = pluggy.HookspecMarker("graftwork")
_mark = pluggy.HookimplMarker("graftwork")
F = TypeVar("F", bound=Callable[..., object])


@overload
def hookimpl(function: F, /) -> F: ...
@overload
def hookimpl(*, when: Callable[[Any], object]) -> Callable[[F], F]: ...
def hookimpl(function: Any = None, /, *, when: Any = None) -> Any:
    """Marks a hook. With `when`, a run has it only if `when(options)` is true."""
    if function is None:
        return partial(hookimpl, when=when)
    function.graftwork_when = when
    return _mark(function)


class Policy(Protocol):
    """The model being trained, as a rollout sees it."""

    async def sample(self, context_ids: Iterable[int], *, max_tokens: int | None = None) -> Turn:
        """Continue the context up to a stop token or `max_tokens` (`max_completion_length`).

        Calls that are awaited at the same time share one batch.
        """

    def branch(self, key: int) -> Policy:
        """The same policy with random numbers of its own, which follow from `key`.

        Give each episode one, and its samples do not depend on which episode is answered first.
        """


class Score(Protocol):
    """Scores sequences with one of the run's models, as it is now and without gradients."""

    def __call__(self, sequences: Iterable[Sequence], model: str = "policy") -> ModelScores:
        """Flat scores for the trained tokens of all the sequences, in order."""


@hookspec
async def graftwork_rollout(
    task: Task,
    policy: Policy,
    step: Step,
    options: Any,
    settings: Any,
    state: Any,
    encoder: Any,
    notify: Any,
) -> list[Rollout]:
    """Sample one group of rollouts for a task.

    One provider. The default samples `num_generations` single turns. If the task fails for a reason
    that may pass, raise `DropRow`: another takes its place, and a run stops only if all fail.
    A plugin whose turns may be older than this call sets its attribute `brings_old_turns`. One
    whose own rewards have weights gives them by name from a function `reward_weights(options)`.
    """
    raise NotImplementedError


@hookspec
def graftwork_reward(
    groups: list[Group],
    step: Step,
    options: Any,
    settings: Any,
    state: Any,
    encoder: Any,
    notify: Any,
) -> Mapping[str, list[float | list[float | None] | None]]:
    """Score whole groups: for each reward's name, one entry per rollout, group after group.

    An entry is a number, `None` for "no opinion", or a list with one of those per turn. Any number
    of providers, sync or async; the run's `reward_funcs` are among them.
    """
    raise NotImplementedError


@hookspec
def graftwork_collate(
    rows: list[Row],
    groups: list[Group],
    score: Score,
    draw: Callable[[str, int], list[Row]],
    reward_weights: Mapping[str, float],
    step: Step,
    options: Any,
    settings: Any,
    state: Any,
    encoder: Any,
    notify: Any,
) -> list[Example]:
    """Turn one step's `rows` (online: its scored `groups`) into examples.

    `draw(name, count)` gives the next rows of one of the algorithm's further `datasets`.
    `reward_weights` has the weight of each reward whose weight is not 1. The examples are frozen:
    the core may use them for several steps. One provider.
    """
    raise NotImplementedError


@hookspec
def graftwork_loss(
    batch: Batch,
    scores: Scores,
    step: Step,
    options: Any,
    settings: Any,
    state: Any,
    encoder: Any,
    notify: Any,
) -> Loss:
    """Return named, unreduced terms for a micro-batch. Any number of providers; the terms add up.

    A loss is a pure function. The core first calls it with made-up scores, to learn which scores it
    reads and what each term is averaged over, and then on each micro-batch.
    """
    raise NotImplementedError


@hookspec
def graftwork_setup(
    rows: Iterable[Row],
    score: Score,
    options: Any,
    settings: Any,
    state: Any,
    encoder: Any,
    notify: Any,
) -> None:
    """Check the settings or prepare `state`, before the first step. Optional.

    A resumed run calls it too, and then puts the saved state in place of what it prepared.
    """


@hookspec
def graftwork_teardown(options: Any, settings: Any, state: Any, encoder: Any, notify: Any) -> None:
    """Give back what `graftwork_setup` took, however the run ends. Optional."""


@hookspec
def graftwork_dataset(options: Any, settings: Any, state: Any, encoder: Any, notify: Any) -> Any:
    """Return the run's `dataset`, which the user then leaves out. Optional; one provider."""


@hookspec
def graftwork_before_step(
    batch: Batch,
    score: Score,
    step: Step,
    options: Any,
    settings: Any,
    state: Any,
    encoder: Any,
    notify: Any,
) -> None:
    """See the whole step before it is split, and put what the loss needs in `state`. Optional."""


@hookspec
def graftwork_select(
    rows: abc.Sequence[Row],
    count: int,
    step: Step,
    options: Any,
    settings: Any,
    state: Any,
    encoder: Any,
    notify: Any,
) -> Iterable[int]:
    """Choose the rows of the next `count` tasks, by index. Optional; at most one provider."""
    raise NotImplementedError


@hookspec
def graftwork_operate(
    groups: list[Group],
    step: Step,
    options: Any,
    settings: Any,
    state: Any,
    encoder: Any,
    notify: Any,
) -> list[Group]:
    """Return the rewarded groups that are to be trained on, changed or not. Optional.

    Providers run in the order that the run names them. More tasks are sampled in place of the
    groups that they leave out, so a step may call them several times. Evaluation does not.
    """
    raise NotImplementedError
