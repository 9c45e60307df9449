"""`graftwork.train`: sets a run up, cheapest checks first, and then runs the loop."""

from contextlib import ExitStack, closing
from pathlib import Path
from types import MappingProxyType
from typing import Any

import attrs
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed

from graftwork.data.dataset import Dataset
from graftwork.errors import OptionError, TrainingError
from graftwork.model.hardware import choose_precision
from graftwork.model.loading import Loader
from graftwork.model.scorer import Scorer
from graftwork.run import loop
from graftwork.run.evaluation import evaluate
from graftwork.run.explorer import Explorer, SingleTurn
from graftwork.run.feed import Feed
from graftwork.run.folder import Folder, described, versions
from graftwork.run.inputs import Inputs
from graftwork.run.models import declared_models, learning_rates, load_networks, router_coefficient
from graftwork.run.optimiser import Optimiser
from graftwork.run.progress import progress
from graftwork.run.recipe import Recipe, resolve
from graftwork.run.reward_funcs import RewardFuncs
from graftwork.run.trainer import Trainer
from graftwork.run.vocabulary import make_encoder
from graftwork.run.wiring import wire
from graftwork.terminal import say


@attrs.frozen(kw_only=True, eq=False)
class Run:
    """A finished run. It is also a path, so it can be the `model` of the next."""

    model: Any = attrs.field(repr=False)
    tokenizer: Any = attrs.field(repr=False)
    metrics: list[dict[str, float]] = attrs.field(repr=False)
    """The lines of metrics.jsonl."""
    output_dir: Path

    def __fspath__(self) -> str:
        return str(self.output_dir)


def train(algorithm: Any, /, **options: Any) -> Run:
    """Train a model, and save it in `output_dir`.

    `algorithm` is an installed name, `file.py`, or an object. The options are those that
    `graftwork train ALGORITHM --help` lists, and `config` names a YAML file with more of them.
    """
    try:
        return _train(resolve(algorithm, options))
    except torch.OutOfMemoryError as error:
        raise TrainingError(
            "The device ran out of memory.\nLower microbatch_tokens or set gradient_checkpointing: "
            "neither changes the result."
        ) from error


def _train(recipe: Recipe) -> Run:
    settings, online = recipe.settings, recipe.algorithm.online
    folder = Folder(settings.output_dir)
    rewards = RewardFuncs(settings.reward_funcs)
    hooks = wire(recipe, rewards)
    accelerator = _accelerator()
    precision = choose_precision(settings.precision, accelerator.device)
    notices: list[str] = []

    def notify(notice: str) -> None:
        notices.append(notice)
        say(notice)

    loader = Loader(settings.model_init_kwargs, settings.trust_remote_code)
    encoder, added = make_encoder(settings, loader, loader.config(settings.model), notify)
    hooks.shared.update(encoder=encoder, settings=MappingProxyType(recipe.core_options()))
    inputs = Inputs(recipe, encoder)
    dataset, held_out, further = inputs.load()
    say("\n".join(inputs.lines()))
    for advice in inputs.review():
        notify(advice)
    # Another rollout may bring further arguments for the reward functions.
    if online and isinstance(hooks.one("graftwork_rollout").plugin.target, SingleTurn):
        for rows in filter(None, (dataset, held_out)):
            rewards.check(rows.column_names)

    set_seed(settings.seed)
    declared = declared_models(recipe)
    networks = load_networks(
        declared, settings, loader, encoder, accelerator.device, grow=bool(added), notify=notify
    )
    policy = networks["policy"]
    scorer = Scorer(
        networks,
        precision=precision,
        temperature=settings.temperature,
        budget=settings.microbatch_tokens,
    )
    trainer = Trainer(hooks, scorer, accelerator, router_coefficient(settings, policy))
    for provider in hooks.all("graftwork_setup"):
        provider(rows=dataset, score=scorer.score)

    with ExitStack() as stack:
        explorer = None
        if online:
            weights = dict(zip(rewards.functions, settings.reward_weights or (), strict=False))
            explorer = stack.enter_context(
                closing(Explorer(hooks, scorer, encoder, settings, weights))
            )
        feed = Feed(hooks, scorer, trainer, settings, dataset, further, explorer)
        rates = learning_rates(declared, networks, settings.learning_rate)
        optimiser = Optimiser(rates, settings, feed.total_steps, accelerator)
        record = _record(recipe, rewards, inputs, dataset)
        record |= {"device": str(accelerator.device), "precision": precision}
        stack.enter_context(
            folder.running({**record, "steps": feed.total_steps, "notices": notices})
        )

        say(f"Training {recipe.plugins[0].name} on {accelerator.device} in {precision}.")
        metrics = []
        advance = stack.enter_context(progress(feed.total_steps))
        for number, line in enumerate(loop.steps(feed, trainer, optimiser, notify), 1):
            is_last = number == feed.total_steps
            if is_last:  # before evaluating, whose failure must not cost the model
                folder.save(policy.model, encoder.tokenizer, encoder._taught_stop_ids)
            if held_out and (is_last or number % (settings.eval_steps or feed.total_steps) == 0):
                line.update(evaluate(feed, trainer, recipe.plugins, held_out, number))
            metrics.append(line)
            folder.log(line)
            advance(line)
    say(f"Saved in {folder.path}.")
    return Run(
        model=policy.model, tokenizer=encoder.tokenizer, metrics=metrics, output_dir=folder.path
    )


def _accelerator() -> Accelerator:
    # Precision is the scorer's business: Accelerate's own setting is fixed once per process.
    accelerator = Accelerator()
    if accelerator.num_processes > 1:
        raise OptionError(
            "A run takes one process. Start it without torchrun or accelerate launch."
        )
    accelerator.gradient_accumulation_steps = 1  # whatever the environment says
    return accelerator


def _record(
    recipe: Recipe, rewards: RewardFuncs, inputs: Inputs, dataset: Dataset
) -> dict[str, Any]:
    algorithm, *addons = recipe.plugins
    options = described(recipe.core_options()) | described(algorithm.options)
    packages = {name: v for plugin in recipe.plugins for name, v in plugin.packages.items()}
    return {
        "algorithm": algorithm.name,
        "options": options | {addon.name: described(addon.options) for addon in addons},
        "packages": versions(packages | rewards.packages),
        "data_fingerprint": dataset.fingerprint,
        "data": inputs.as_json(),
    }
