"""The hooks through which a plugin takes part in a run.

    offline   rows ----------------------------> collate -> the core scores -> loss -> step
    online    task -> rollout -> reward -> operate -^

An implementation is marked with `@graftwork.hookimpl` and names only the arguments that it needs:
any of its hook's, and any of `every_hook`'s.
"""

from __future__ import annotations

from collections import abc
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar, overload

if TYPE_CHECKING:
    from torch import Generator, Tensor
    from torch.optim import Optimizer

    from graftwork.api.batch import Batch
    from graftwork.api.events import Event
    from graftwork.api.formats import RowFormat
    from graftwork.api.records import Example, Group, Rollout, Row, Sequence, Step, Task, Turn
    from graftwork.api.scores import ModelScores, Scores
    from graftwork.api.settings import Settings
    from graftwork.api.terms import Loss
    from graftwork.data.encoder import Encoder

State: TypeAlias = dict[str, Any]
"""A plugin's own values, which checkpoints keep."""
Resources: TypeAlias = dict[str, Any]
"""A plugin's own live objects, such as a server. They last for one run, and are never saved."""
Notify: TypeAlias = Callable[[str], None]
"""Tells the user something, once, and records it in run.json."""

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
    return function


class Policy(Protocol):
    """The model being trained, as a rollout sees it."""

    async def sample(
        self,
        context_ids: Iterable[int],
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        stop: str | Iterable[str] = (),
        logits_processor: Callable[[tuple[int, ...], Tensor], Tensor] | None = None,
        model: str | Mapping[str, float] = "policy",
    ) -> Turn:
        """Continue the context up to a stop token or `max_tokens` (`max_completion_length`).

        Calls that are awaited at the same time share one batch. A setting that is `None` is the
        run's, and the temperature 0 is greedy. The turn also ends with the token that completes a
        `stop` string. `logits_processor(ids, logits)` is called before each token, in order, with
        the ids sampled so far and the [vocabulary] logits before temperature, and returns logits.
        `model` names one of the algorithm's `models`, or has a weight for each one's logits.
        """

    def branch(self, key: int) -> Policy:
        """The same policy with random numbers of its own, which follow from `key`.

        Give each episode one, and its samples do not depend on which episode is answered first.
        """


class Score(Protocol):
    """Scores sequences with one of the run's models, as it is now and without gradients."""

    def __call__(self, sequences: Iterable[Sequence], model: str = "policy") -> ModelScores:
        """Flat scores for the trained tokens of all the sequences, in order."""


def every_hook(
    options: object,
    settings: Settings,
    state: State,
    resources: Resources,
    encoder: Encoder,
    notify: Notify,
) -> None:
    """What any hook may ask for. `options` are its plugin's own, and `settings` the core's.

    Only the hooks that see all of a step may write to `state`: setup, select, operate, before_step
    and event. `graftwork_launch` cannot ask for `encoder`.

    To put Jinja before the chat template of `encoder`, define `template_prelude(options, encoder,
    notify)` in the plugin, returning the text or `None`. It is saved with the model.
    """


def graftwork_setup(rows: Iterable[Row], score: Score) -> None:
    """Check the settings, or prepare `state` and `resources`, before the first step.

    A resumed run calls it too, and then puts the saved state in place of what it prepared.
    """


def graftwork_teardown() -> None:
    """Close what `graftwork_setup` opened, however the run ends."""


def graftwork_dataset() -> object:
    """Return the run's `dataset`, so that the user gives none. Only one plugin may have it."""
    raise NotImplementedError


def graftwork_formats() -> abc.Sequence[RowFormat]:
    """Return row formats to recognise in the run's datasets, before the built-in ones.

    Every row is offered to each format in turn, as those before it have converted it.
    """
    raise NotImplementedError


def graftwork_select(rows: abc.Sequence[Row], count: int, step: Step) -> Iterable[int]:
    """Choose the rows of the next `count` tasks, by index. Only one plugin may have it."""
    raise NotImplementedError


async def graftwork_rollout(task: Task, policy: Policy, step: Step) -> list[Rollout]:
    """Sample one group of rollouts for a task.

    Only one plugin may have it. The default samples `num_generations` single turns. After a
    temporary failure, raise `DropRow`: another task is sampled, and the run stops only if all fail.
    If the turns may have been sampled before this call, set `brings_old_turns = True` in the
    plugin. To weight its own rewards, define `reward_weights(options)`, returning {name: weight}.
    """
    raise NotImplementedError


def graftwork_reward(
    groups: list[Group], step: Step
) -> Mapping[str, list[float | list[float | None] | None]]:
    """Score whole groups: for each reward's name, one entry per rollout, group after group.

    An entry is a number, `None` if there is no score, or a list with one of those per turn. Any
    number of plugins may have it, sync or async, in addition to the run's `reward_funcs`.
    """
    raise NotImplementedError


def graftwork_operate(groups: list[Group], step: Step) -> list[Group]:
    """Return the rewarded groups that are to be trained on, changed or not.

    Plugins are called in the order that the run names them. More tasks are sampled to replace
    dropped groups, so one step may call it several times. It is not called during evaluation.
    """
    raise NotImplementedError


def graftwork_collate(
    rows: list[Row],
    groups: list[Group],
    score: Score,
    draw: Callable[[str, int], list[Row]],
    reward_weights: Mapping[str, float],
    step: Step,
) -> list[Example]:
    """Turn one step's `rows` (online: its rewarded `groups`) into examples.

    Only one plugin may have it. Offline, the default makes one example of each row.
    `draw(name, count)` returns the next rows of one of the algorithm's extra `datasets`.
    `reward_weights` has the weights that are not 1. The examples may be used for several steps.
    """
    raise NotImplementedError


def graftwork_before_step(batch: Batch, score: Score, step: Step) -> None:
    """See the whole step before it is split, and put what the loss needs in `state`."""


def graftwork_embed(
    embeddings: Tensor, sequence: Sequence, model: str, generator: Generator, step: Step
) -> Tensor:
    """Return the [tokens, hidden size] input embeddings of one whole sequence, changed or not.

    If several plugins have it, each gets the previous one's result. It is called only in passes
    that train `model`, and turns off prefix sharing there. Draw random numbers from `generator`,
    which is on the embeddings' device and is seeded by the run's seed, the step and the ids.
    """
    raise NotImplementedError


def graftwork_loss(batch: Batch, scores: Scores, step: Step) -> Loss:
    """Return named, unreduced terms for a micro-batch. The terms of all plugins are summed.

    A loss is a pure function. The core first calls it with placeholder scores, to learn which
    scores it reads and what each term is averaged over, and then on each micro-batch.
    """
    raise NotImplementedError


def graftwork_optimizer(parameter_groups: list[dict[str, Any]]) -> Optimizer:
    """Return the optimiser, instead of the one that `optim` names. Only one plugin may have it.

    Each group has "params" as pairs of a name and a parameter, a peak "lr" and a "weight_decay".
    The core clips, schedules each group's "lr", and keeps the optimiser's state in checkpoints.
    For the memory plan, the plugin may have the attributes `state_bytes`, for each trained
    parameter (by default 8), `state_is_paged`, and `needs_whole_weights`, which rules FSDP out.
    `state_bytes` may be a function of the options and of the share that embeddings and heads have.
    """
    raise NotImplementedError


def graftwork_schedule(total_steps: int) -> Callable[[int], float]:
    """Return a function from the number of steps taken to the factor on each peak learning rate.

    It replaces `lr_scheduler_type` and `warmup_steps`. Only one plugin may have it.
    """
    raise NotImplementedError


def graftwork_event(event: Event) -> None:
    """Watch the run, from the trainer's main process. `event.name` says what has happened."""
