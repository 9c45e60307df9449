"""The core's options. The docstring under each is its help text, here and nowhere else."""

import os
from typing import Any, Literal, cast

import attrs
from attrs.validators import ge, gt, le, lt, optional


def _is_encoding(_: Any, __: Any, name: str) -> None:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f"encoding must be one such as utf-8, cp1252 or utf-16: {name}") from None


@attrs.frozen(kw_only=True, slots=False)
class DataOptions:
    """Data"""

    dataset: Any = None
    """Required. A file, folder, pattern or Hub id; in Python also a `datasets` object or a list of
    dicts. Several are mixed; in YAML and Python each may be a mapping with `path` and its own
    `weight`, `columns`, `config`, `split`, `streaming`, `encoding` and `sample_by`."""
    dataset_config: str | None = None
    """The configuration of a Hub dataset."""
    dataset_split: str | None = None
    """The split of a Hub dataset, saved dataset or folder, if not "train"."""
    dataset_streaming: bool = False
    """Read only as much of a Hub dataset as `max_steps` needs."""
    columns: dict[str, str] = attrs.field(factory=dict)
    """Which column plays which part, as in `prompt=question completion=answer`."""
    encoding: str = attrs.field(default="utf-8", validator=_is_encoding)
    """The encoding of text files."""
    sample_by: Literal["line", "paragraph", "document"] = "line"
    """What one row of a .txt or .md file is."""
    chat: bool = False
    """Make a plain prompt a user message, and its answer an assistant message."""
    system_prompt: str | None = None
    """The system message of conversations that have none. Implies `chat`."""
    max_length: int | None = attrs.field(default=cast(int | None, 1024), validator=optional(ge(2)))
    """The most tokens in a sequence, prompt included. The model's context is a limit too."""
    skip_bad_rows: bool = False
    """List bad rows and leave them out, instead of stopping at the first."""
    shuffle: bool = True
    """Shuffle the rows in every epoch."""
    seed: int = attrs.field(default=42, validator=[ge(0), lt(2**32)])
    """Decides the order of rows, the rows held out, sampling and new weights."""


@attrs.frozen(kw_only=True, slots=False)
class EvaluationOptions:
    """Evaluation"""

    eval_dataset: Any = None
    """Rows to evaluate on, in any form that `dataset` takes."""
    eval_split: str | None = None
    """The split to evaluate on: of `eval_dataset` or, without one, of `dataset`."""
    eval_fraction: float = attrs.field(default=0.0, validator=[ge(0), lt(1)])
    """The share of `dataset` to hold out and evaluate on."""
    eval_steps: int | None = attrs.field(default=None, validator=optional(ge(1)))
    """Evaluate every so many steps, and not only after the last."""


@attrs.frozen(kw_only=True, slots=False)
class ModelOptions:
    """Model"""

    model: Any = None
    """Required. A Hub id, a folder or an earlier run; in Python also a model, trained in place."""
    tokenizer: Any = None
    """A Hub id, folder or tokenizer, if not the model's own."""
    chat_template_path: str | os.PathLike[str] | None = None
    """A Jinja file, or a Hub id or folder whose chat template and stop token to adopt."""
    chat_template_kwargs: dict[str, Any] = attrs.field(factory=dict)
    """Arguments for the chat template, as in `enable_thinking=false`."""
    eos_token: str | None = None
    """The token that ends an answer. It is added to the vocabulary if it is new."""
    model_init_kwargs: dict[str, Any] = attrs.field(factory=dict)
    """Arguments for `from_pretrained`, as in `revision=main`."""
    trust_remote_code: bool = False
    """Run the Python code that comes with a model."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of matrix products; weights stay in fp32. `auto` is bf16 where the hardware has it."""
    gradient_checkpointing: bool = False
    """Recompute each layer in the backward pass: slower, in less memory, with the same result."""
    router_aux_loss_coef: float | None = attrs.field(default=None, validator=optional(ge(0)))
    """The weight of a mixture-of-experts model's load-balancing loss, taken per sequence. By
    default, the config's weight if the config has `output_router_logits` on, and else 0."""


@attrs.frozen(kw_only=True, slots=False)
class OptimiserOptions:
    """Optimiser"""

    optim: Literal["adamw_torch_fused", "adamw_torch", "sgd"] = "adamw_torch_fused"
    """The optimiser."""
    learning_rate: float = attrs.field(default=5e-5, validator=ge(0))
    """The peak learning rate."""
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = "linear"
    """How the learning rate goes on after warm-up."""
    warmup_steps: float = attrs.field(default=0, validator=ge(0))
    """A number of steps or, below 1, a share of the run."""
    weight_decay: float = attrs.field(default=0.0, validator=ge(0))
    """Applied to matrices, not to biases or norms."""
    adam_beta1: float = attrs.field(default=0.9, validator=[ge(0), lt(1)])
    """AdamW's decay of the mean gradient."""
    adam_beta2: float = attrs.field(default=0.999, validator=[ge(0), lt(1)])
    """AdamW's decay of the mean squared gradient."""
    adam_epsilon: float = attrs.field(default=1e-8, validator=gt(0))
    """What AdamW adds to its divisor."""
    max_grad_norm: float = attrs.field(default=1.0, validator=ge(0))
    """Clip the gradient to this norm; 0 turns clipping off."""
    max_steps: int | None = attrs.field(default=None, validator=optional(ge(1)))
    """The number of optimiser steps, instead of `num_train_epochs`."""
    num_train_epochs: float = attrs.field(default=3.0, validator=gt(0))
    """The number of passes over the dataset."""


@attrs.frozen(kw_only=True, slots=False)
class RunOptions:
    """Run"""

    output_dir: str | os.PathLike[str] | None = None
    """Required. The folder for the trained model, run.json and metrics.jsonl."""
    batch_size: int = attrs.field(default=8, validator=ge(1))
    """Rows per optimiser step; in an online run, prompts."""
    microbatch_tokens: int = attrs.field(default=2048, validator=ge(1))
    """The most tokens in one forward pass, a shared prefix counted once. It sets the memory used
    and never changes the result. An example that is longer gets a pass of its own."""
    plugins: tuple[Any, ...] = ()
    """Further add-ons: installed names, `file.py` or objects. Their options are `ADDON.OPTION`."""


@attrs.frozen(kw_only=True, slots=False)
class OnlineOptions:
    """Sampling and rewards"""

    reward_funcs: tuple[Any, ...] = ()
    """Installed names, `file.py:function`, `module:function` or callables, sync or async."""
    reward_weights: tuple[float, ...] | None = None
    """One for each of `reward_funcs`; by default 1."""
    num_generations: int = attrs.field(default=8, validator=ge(1))
    """Rollouts per prompt."""
    max_completion_length: int = attrs.field(default=512, validator=ge(1))
    """The most tokens sampled in one turn."""
    temperature: float = attrs.field(default=1.0, validator=gt(0))
    """Divides the logits, in sampling and in the loss alike."""
    top_p: float = attrs.field(default=1.0, validator=[gt(0), le(1)])
    """Sample among the likeliest tokens that make up this much probability."""
    top_k: int = attrs.field(default=0, validator=ge(0))
    """Sample among this many likeliest tokens; 0 is all."""
    steps_per_generation: int = attrs.field(default=1, validator=ge(1))
    """Sample the batches of this many steps at once."""
    num_iterations: int = attrs.field(default=1, validator=ge(1))
    """Train on each batch this many times."""
    rollout: Any = None
    """The plugin that samples a group: an installed name, `file.py` or an object."""
    sampler_rows: int = attrs.field(default=64, validator=ge(1))
    """The most completions decoded at once. It sets the memory of the key-value cache."""


GROUPS: tuple[type, ...] = (
    ModelOptions,
    DataOptions,
    RunOptions,
    OnlineOptions,
    OptimiserOptions,
    EvaluationOptions,
)


@attrs.frozen(kw_only=True, slots=False)
class Settings(
    ModelOptions, DataOptions, RunOptions, OnlineOptions, OptimiserOptions, EvaluationOptions
):
    """All of them."""
