"""A model that is only sampled from, for commands that talk to it or make data with it."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import attrs

from graftwork.api.backends import Outcome
from graftwork.api.errors import DropRow, OptionError
from graftwork.api.hookspecs import Notify
from graftwork.api.records import Step, Task, Turn
from graftwork.api.settings import Settings
from graftwork.data.encoder import Encoder
from graftwork.evaluation.completions import TRANSCRIPT, lines_of
from graftwork.evaluation.model_files import folder_to_serve, weights_name
from graftwork.evaluation.stored_run import StoredRun, check_base
from graftwork.learner.engine import Engine
from graftwork.model.loading import is_name
from graftwork.online.groups import InProcessExplorer
from graftwork.online.missing import reward_names
from graftwork.processes.event_loop import event_loop, run_watched
from graftwork.run_folder.folder import output_path
from graftwork.run_folder.record import identity
from graftwork.sampling.overrides import NO_OVERRIDES
from graftwork.sampling.samplers import ModelSampler, PluginSampler, Sampler, sampling_for
from graftwork.sampling.streaming import Streamer
from graftwork.training import setup
from graftwork.training.preparation import PreparedRun

T = TypeVar("T")


@attrs.frozen
class _FixedWeights:
    """Each process has a sampler, whose weights never change."""

    own: ModelSampler | PluginSampler
    ranks: int

    @contextmanager
    def sampler(self, version: int) -> Iterator[Sampler]:
        # An empty cache, so that no earlier call changes how this one rounds.
        with self.own.at(version) if isinstance(self.own, ModelSampler) else nullcontext():
            yield self.own


class Inference:
    """What `graftwork.inference` gives. Under torchrun, every process makes the same calls."""

    def __init__(
        self, run: PreparedRun, stored: StoredRun | None, stack: ExitStack, has_tasks: bool
    ) -> None:
        self._run, self._stored, self._stack = run, stored, stack
        self._runner = stack.enter_context(event_loop())
        self._streamers: dict[bool, Streamer] = {}
        self._without_adapter: Callable[[], AbstractContextManager[Any]] = nullcontext
        self._step = Step(number=1, total=1, log=lambda name, value: None, evaluating=True)
        run.models.shards = None
        if not has_tasks:  # any message may bring an image
            run.models.has_media = run.encoder.processor is not None
        self.settings: Settings = run.hooks.shared.settings
        self.encoder: Encoder = run.encoder
        self.notify: Notify = run.notify
        self.task_count: int = len(run.dataset) if has_tasks else 0
        self.completions_at_once: int = run.choices.sampler_rows * run.processes.count
        """What the samplers of all processes decode together."""
        rewarding = run.hooks.all("graftwork_reward")[:-1]  # the last calls `reward_funcs`
        self.has_rewards: bool = run.recipe.is_rewarded or bool(rewarding)
        """Whether there is a reward, or a rollout that may give its own."""

    @cached_property
    def identity(self) -> dict[str, Any]:
        """By name and as JSON, what decides the completions: options, data and weights."""
        run = self._run
        weights = weights_name(run.settings.model, run.models.loader)
        return identity(run.record) | {"the model": weights}

    def on_main(self, function: Callable[[], T]) -> T:
        """Only the main process calls it. All get its result, or its error."""
        return self._run.processes.on_main(function)

    def load(self, *, base: bool = False) -> None:
        """Load the weights for `sample` now, and not when it is first called."""
        run = self._run
        if run.settings.sampler is not None:
            if base:
                raise OptionError(
                    "The base model cannot be sampled through a sampler plugin. Remove sampler."
                )
            _ = self._server
        elif base not in self._streamers:
            engine = self._base_engine() if base else self._engine
            sampling = sampling_for(run.settings, run.encoder.stop_ids)
            self._streamers[base] = Streamer(engine.scorer, sampling)

    def sample(
        self,
        context_ids: Iterable[int],
        *,
        seed: int = 0,
        base: bool = False,
        on_token: Callable[[int], None] = lambda token: None,
    ) -> Turn:
        """One turn, from the model or from its `base`: the one that its run began with, or else an
        adapter's. `on_token` gets each id as it is drawn, or from a `sampler` all at the end."""
        self.load(base=base)
        context, room = tuple(context_ids), self.settings.max_completion_length
        if self.encoder.max_length is not None:
            room = min(room, self.encoder.max_length - len(context))
        if room < 1:
            raise DropRow("the prompt leaves no room for an answer", needs=len(context) + 1)
        seeds = [self.settings.seed, seed]
        if self._streamers:
            with self._without_adapter() if base else nullcontext():
                return self._streamers[base].sample(context, room, seeds, on_token)
        turn = run_watched(self._runner, self._server.sample(context, room, seeds, NO_OVERRIDES))
        for token in turn.sampled_ids:
            on_token(token)
        return turn

    def roll_out(
        self, numbers: Sequence[int], on_progress: Callable[[float], None] | None = None
    ) -> list[Outcome]:
        """Roll these of the `task_count` tasks out together, and reward them.

        Each has the random numbers that `evaluate` gives it. `on_progress` gets the share done.
        """
        run = self._run
        if not all(0 <= number < self.task_count for number in numbers):
            raise IndexError(f"there are {self.task_count} tasks, counted from 0")
        tasks = [Task(number, run.dataset[number], index=number) for number in numbers]
        outcomes, _ = self._explorer.explore(tasks, self._step, 0, on_progress)
        if names := reward_names([rollout for own in outcomes for rollout in own.rollouts]):
            run.pass_mark.check(names)
        return outcomes

    def lines(self, outcome: Outcome, file: str | os.PathLike[str]) -> list[dict[str, Any]]:
        """The outcome as `evaluate --save_completions` writes it, and with the system prompt and
        template arguments among its columns. Images are copied into a folder beside `file`."""
        row, encoder = outcome.task.row, self.encoder
        columns = dict(row.columns)
        for rollout in (own for own in outcome.rollouts if TRANSCRIPT not in own.info):
            lacks_turns = len(rollout.turns) > 1 and isinstance(rollout.completion, str)
            if lacks_turns or rollout.turns[0].context_ids != outcome.task.prompt_ids:
                self.notify(
                    "The model's context had more than the saved prompt and completion, so "
                    "training on these lines would miss part of it. Have the rollout return the "
                    f'full conversation as info["{TRANSCRIPT}"].'
                )
        if messages := encoder.conversation(row):
            if messages[0]["role"] == "system" and isinstance(columns["prompt"], str):
                columns["system"] = messages[0]["content"]
            if encoder.chat_template_kwargs:
                arguments = encoder.chat_template_kwargs | encoder.template_arguments(row)
                arguments.pop("tools", None)
                columns["chat_template_kwargs"] = arguments
        task = attrs.evolve(outcome.task, row=attrs.evolve(row, columns=columns))
        return lines_of(attrs.evolve(outcome, task=task), self._run.pass_mark, Path(file))

    @cached_property
    def _engine(self) -> Engine:
        run, model = self._run, self._run.settings.model
        for parameter in () if is_name(model) else model.parameters():  # loading freezes them
            self._stack.callback(parameter.requires_grad_, parameter.requires_grad)
        return setup.build_engine(run, run.models, run.models.load(run.notify), {}, None)

    def _base_engine(self) -> Engine:
        run, stored, loader = self._run, self._stored, self._run.models.loader
        adapter = loader.adapter(run.settings.model)
        base = getattr(adapter, "base_model_name_or_path", None)
        start, bias = getattr(adapter, "init_lora_weights", True), getattr(adapter, "bias", "none")
        keeps_base = adapter and start in (True, False, "gaussian", "orthogonal") and bias == "none"
        if keeps_base and (stored is None or stored.base_name(loader) == base):
            self._without_adapter = self._engine.policy.model.disable_adapter
            return self._engine
        if stored is None:
            raise OptionError(
                f"The base of {run.settings.model!s:.200} is not known: it is not a run, a "
                "checkpoint or an adapter that can be switched off.\nName one of those."
            )
        models, fingerprint = stored.base(run.models)
        loaded = models.load(run.notify)
        check_base(models, fingerprint)
        return setup.build_engine(run, models, loaded, {}, None)

    @cached_property
    def _server(self) -> PluginSampler:
        run, settings, runner = self._run, self.settings, self._runner
        provider, loader = run.hooks.one("graftwork_sampler"), run.models.loader
        shares_device = getattr(provider.plugin.target, "shares_device", lambda options: False)
        if not shares_device(provider.plugin.options):
            if run.processes.count > 1:
                raise OptionError(
                    "Sampling from a server needs only one process. Run without torchrun."
                )
            if adapter := loader.adapter(settings.model):
                bits = " in 4 bits" if run.models.adaptation.four_bits else ""
                base = f"{adapter.base_model_name_or_path}{bits}"
                run.notify(
                    f"Make sure that the server has the adapter's base model, {base}. This is not "
                    "checked."
                )
        spare = output_path(settings.output_dir).absolute()
        folder = self.on_main(lambda: folder_to_serve(settings.model, loader, spare))
        greedy: dict[str, Any] = {} if settings.temperature else {"temperature": 1.0, "top_k": 1}
        served = attrs.evolve(settings, sampler_rows=run.choices.sampler_rows, **greedy)
        server = setup.open_sampler(run, served, runner, self._stack)
        run.processes.channel(timeout=24 * 3600).on_all(
            lambda: run_watched(runner, server.load(folder, 0))
        )
        return server

    @cached_property
    def _explorer(self) -> InProcessExplorer:
        run = self._run
        is_served = run.settings.sampler is not None
        sampler = self._server if is_served else setup.build_model_sampler(run, self._engine)
        score = setup.cannot_score if is_served else self._engine.scorer.score
        setup.start_plugins(run, score, self._stack)
        return setup.build_explorer(run, _FixedWeights(sampler, run.processes.count), self._runner)
