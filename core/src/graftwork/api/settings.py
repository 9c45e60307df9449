"""The core's options. The docstring under each is its help text, there and nowhere else."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal, Self, cast

import attrs
from attrs.validators import ge, gt, le, lt, optional


@attrs.frozen(kw_only=True, slots=False)
class SamplingOptions:
    """Sampling and rewards"""

    reward_funcs: tuple[Any, ...] = ()
    """Reward functions: installed names, `file.py:function`, `module:function`, callables (sync or
    async), or reward models by Hub id or folder. Set a reward's options as `REWARD.OPTION`. In an
    offline run, they score completions generated for evaluation."""
    reward_weights: tuple[float, ...] | None = None
    """One weight for each of `reward_funcs`. By default all are 1."""
    missing_scores: Literal["mean", "zero"] = attrs.field(
        default="mean", metadata={"added": "1.1", "earlier": "zero"}
    )
    """What replaces a reward's `None` in the weighted sum. `mean`: that reward's mean over the rest
    of the group, which neither helps nor harms the rollout. `zero`: 0, as in TRL."""
    reward_timeout: float | None = attrs.field(
        default=None, validator=optional(gt(0)), metadata={"added": "1.1"}
    )
    """Seconds that a reward may take for one batch, before the run saves a checkpoint and stops
    with an error. By default `sync_timeout`."""
    num_generations: int = attrs.field(default=8, validator=ge(1))
    """Completions (rollouts) sampled per prompt: the group size."""
    max_completion_length: int = attrs.field(default=512, validator=ge(1))
    """Maximum number of tokens sampled in one turn."""
    temperature: float = attrs.field(default=1.0, validator=ge(0))
    """Sampling temperature. An online run also applies it to the log-probs in its loss. 0 is for
    evaluation only, and decodes one greedy completion per prompt."""
    top_p: float = attrs.field(default=1.0, validator=[gt(0), le(1)])
    """Nucleus sampling: keep the likeliest tokens whose probabilities add up to this."""
    top_k: int = attrs.field(default=0, validator=ge(0))
    """Sample from the k likeliest tokens. 0 turns this off."""
    min_p: float = attrs.field(default=0.0, validator=[ge(0), le(1)], metadata={"added": "1.1"})
    """Drop tokens whose probability is below this fraction of the likeliest token's."""
    rollout: Any = None
    """The plugin that generates each group, for example with tools or over several turns: an
    installed name, `file.py` or an object."""
    sampler_rows: int = attrs.field(default=64, validator=ge(1))
    """Generation batch size: the maximum number of completions decoded at once, lowered if the KV
    cache would not fit. If unset, 256 on a GPU in sync mode. With a `sampler`, the maximum number
    of concurrent requests."""
    pass_reward: str | None = None
    """The reward that decides whether a completion passes, for pass@k. Use `reward` for the
    weighted sum. By default the first of `reward_funcs`, or the sum if there are none."""
    pass_threshold: float = 1.0
    """The minimum score that counts as a pass."""


@attrs.frozen(kw_only=True, slots=False)
class OnlineOptions:
    """Online training"""

    steps_per_generation: int = attrs.field(default=1, validator=ge(1))
    """Generate the batches for this many optimiser steps at once."""
    num_iterations: int = attrs.field(default=1, validator=ge(1))
    """Train on each batch this many times."""
    save_samples: int = attrs.field(default=48, validator=[ge(0), le(1000)])
    """Maximum number of groups saved to samples.json: the best, the worst and the most mixed from
    each part of the run, each truncated to 64 KB. 0 saves none."""
    max_refills: int = attrs.field(default=16, validator=ge(0))
    """Maximum extra rounds of sampling per step, to replace groups that failed or that an operator
    filtered out. After that the step trains on a smaller batch."""
    max_unscored_steps: int | None = attrs.field(
        default=cast(int | None, 3),
        validator=optional(ge(1)),
        metadata={"added": "1.1", "earlier": None},
    )
    """Save a checkpoint and stop if a reward that used to give scores returns only `None` for this
    many steps. The run waits longer if that reward normally skips some tasks."""
    sampler: Any = None
    """A plugin that generates instead of the built-in sampler, such as a client for an inference
    server. Set its options as `SAMPLER.OPTION`."""
    sampler_tolerance: float = attrs.field(default=0.2, validator=gt(0))
    """Stop if the `sampler`'s log-probs differ from the trainer's by more than this on average,
    after allowing for bf16 rounding. Checked whenever it loads new weights."""
    mode: Literal["sync", "async", "explore", "train"] = "sync"
    """`sync` alternates generation and training. `async` generates in a second process (the
    explorer) while training runs. `explore` and `train` launch the explorer and the trainer
    separately; give both the same options."""
    sync_interval: int = attrs.field(default=1, validator=ge(1))
    """Send new weights to the sampler every this many steps."""
    sync_offset: int | None = attrs.field(default=None, validator=optional(ge(0)))
    """Generate exactly this many steps ahead of training, which makes the run reproducible. By
    default 0 in sync mode. The other modes use the newest weights, and run as far ahead as
    `max_staleness` allows."""
    max_staleness: int | None = attrs.field(default=None, validator=optional(ge(0)))
    """Maximum number of optimiser steps between sampling a token and training on it. The explorer
    pauses to stay within it. By default, the smallest value that lets generation overlap training.
    With a fixed schedule (sync mode, `sync_offset` or `replay_fraction`) the default is no limit,
    unless episodes can outlast a generation round, as with `serve`: then it is one round more than
    the schedule needs."""
    buffer: Any = None
    """Where to store rollouts: `sqlite` (a file in `output_dir`) or a database URL. By default none
    in sync mode, and `sqlite` in the other modes or with `replay_fraction`."""
    max_buffered: int = attrs.field(default=10_000, validator=ge(1))
    """Maximum number of groups generated ahead of the trainer, even if `max_staleness` allows
    more."""
    sync_timeout: float = attrs.field(default=3600, validator=gt(0))
    """Seconds that the trainer or the explorer waits for the other, or for the database, after
    losing contact."""
    replay_fraction: float = attrs.field(default=0.0, validator=[ge(0), lt(1)])
    """Fraction of each batch that is replayed from groups already trained on."""
    replay_priority: Literal["recent", "spread"] = "recent"
    """Which groups to replay first. `recent`: highest policy version minus 2 * uses. `spread`:
    highest reward standard deviation / uses."""
    replay_max_uses: int = attrs.field(default=3, validator=ge(2))
    """Maximum number of batches that one group can appear in."""


def _is_encoding(_: Any, __: Any, name: str) -> None:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f"encoding must be one such as utf-8, cp1252 or utf-16: {name}") from None


@attrs.frozen(kw_only=True, slots=False)
class DataOptions:
    """Data"""

    dataset: Any = None
    """Required. A file, folder, glob pattern or Hub id; in Python also a `datasets` object or a
    list of dicts. Give several to mix them. In YAML and Python each may be a mapping with `path`
    and its own `name`, `weight`, `reward_funcs`, `reward_weights`, `columns`, `config`, `split`,
    `revision`, `data_files`, `streaming`, `encoding` and `sample_by`."""
    dataset_config: str | None = None
    """The configuration of a Hub dataset."""
    dataset_split: str | None = None
    """The split of a Hub dataset, saved dataset or folder. By default `train`."""
    dataset_revision: str | None = attrs.field(default=None, metadata={"added": "1.1"})
    """The branch, tag or commit of a Hub dataset."""
    dataset_files: tuple[str, ...] = attrs.field(default=(), metadata={"added": "1.1"})
    """The files of a Hub dataset to read, by name or pattern."""
    dataset_streaming: bool = False
    """Stream a Hub dataset, reading only as many rows as `max_steps` needs."""
    columns: dict[str, str] = attrs.field(factory=dict)
    """Map your column names to the standard ones, as in `prompt=question completion=answer`. Use a
    dotted path for a nested field: `answer=reward_model.ground_truth`."""
    encoding: str = attrs.field(default="utf-8", validator=_is_encoding)
    """The encoding of text files."""
    sample_by: Literal["line", "paragraph", "document"] = "line"
    """What one row of a .txt or .md file is."""
    chat: bool | None = attrs.field(default=None, metadata={"earlier": False})
    """Whether to apply the chat template to plain-text prompts. By default the prompt becomes a
    user message, and rewards get strings. `true`: the same, but rewards get lists of messages.
    `false`: no template is applied."""
    system_prompt: str | None = None
    """System message for conversations that have none. Implies `chat`. If `model` is an earlier
    run, the default is that run's system prompt; `none` removes it."""
    quote_control_tokens: bool = attrs.field(
        default=True, metadata={"added": "1.1", "earlier": False}
    )
    """Tokenise special tokens that appear inside a message, such as the end-of-turn token, as
    ordinary text."""
    max_length: int | None = attrs.field(
        default=None, validator=optional(ge(2)), metadata={"earlier": 1024}
    )
    """Maximum sequence length in tokens, including the prompt. By default the model's context
    length, or 1,024 for blocks of raw text."""
    split_long_text: bool = True
    """Split long raw text into several rows. With false, truncate it at `max_length`."""
    train_template_ending: bool = False
    """Also train on what the chat template adds after an answer's stop token, such as a line break.
    The model never generates that, so this is only for matching other trainers."""
    fetch_images: bool = attrs.field(default=False, metadata={"added": "1.1"})
    """Download images that rows refer to by http or https URL."""
    skip_bad_rows: bool = False
    """Skip and list bad rows instead of stopping at the first. Also skips rows whose loss or
    gradient is NaN or infinite."""
    shuffle: bool = True
    """Shuffle the rows in every epoch."""
    seed: int = attrs.field(default=42, validator=[ge(0), lt(2**32)])
    """Random seed for shuffling, the held-out split, sampling and new weights."""


@attrs.frozen(kw_only=True, slots=False)
class EvaluationOptions:
    """Evaluation"""

    eval_dataset: Any = None
    """Evaluation data, in any form that `dataset` takes. Give a mapping of names to datasets to get
    separate metrics for each."""
    eval_split: str | None = None
    """The split to evaluate on, from `eval_dataset` if set, otherwise from `dataset`."""
    eval_fraction: float = attrs.field(default=0.0, validator=[ge(0), lt(1)])
    """Fraction of `dataset` to hold out for evaluation."""
    eval_steps: int | None = attrs.field(default=None, validator=optional(ge(1)))
    """Evaluate every this many steps. By default only after the last step."""
    eval_on_start: bool = False
    """Also evaluate before training, logged as step 0."""
    metric_for_best_model: str | None = None
    """The metric that picks the best checkpoint. By default `eval_loss`, or `eval_reward` in an
    online run or when there is no loss. Each new best is saved if you set this,
    `load_best_model_at_end`, `early_stopping_patience` or `greater_is_better`."""
    load_best_model_at_end: bool | None = None
    """Save the best checkpoint as the final model. By default on only with early stopping."""
    early_stopping_patience: int | None = attrs.field(default=None, validator=optional(ge(1)))
    """Stop after this many evaluations in a row that do not improve on the best."""
    greater_is_better: bool | None = None
    """Whether a higher `metric_for_best_model` is better. By default true, unless its name contains
    "loss"."""
    early_stopping_threshold: float = attrs.field(default=0.0, validator=ge(0))
    """The metric must improve by more than this to reset the patience."""


@attrs.frozen(kw_only=True, slots=False)
class ModelOptions:
    """Model"""

    model: Any = None
    """Required. A Hub id, a folder or an earlier run's `output_dir`. In Python also a model object,
    which is trained in place."""
    tokenizer: Any = None
    """A Hub id, folder or tokenizer object. By default the model's own."""
    chat_template_path: str | os.PathLike[str] | None = None
    """A Jinja file, or the Hub id or folder of a model to take the chat template and stop token
    from."""
    chat_template_kwargs: dict[str, Any] = attrs.field(factory=dict)
    """Arguments for the chat template, as in `enable_thinking=false`."""
    eos_token: str | None = None
    """The token that ends an answer. It is added to the vocabulary if it is new."""
    add_tokens: tuple[str, ...] = attrs.field(default=(), metadata={"added": "1.1"})
    """New tokens for the vocabulary. Their embeddings are trained, even with an adapter."""
    processor: Any = attrs.field(default=None, metadata={"added": "1.1"})
    """A Hub id, folder or processor object for images. By default the model's own."""
    processor_kwargs: dict[str, Any] = attrs.field(factory=dict, metadata={"added": "1.1"})
    """Image processor settings, as in `do_image_splitting=false`. They are saved with the model."""
    train_towers: bool = attrs.field(default=False, metadata={"added": "1.1"})
    """Also train the vision tower and its projector. By default only the language model is
    trained."""
    model_init_kwargs: dict[str, Any] = attrs.field(factory=dict)
    """Arguments for `from_pretrained`, as in `revision=main`."""
    trust_remote_code: bool = False
    """Allow running the Python code that comes with a model."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Compute precision. `auto` is bf16 where the hardware supports it, and fp16 on other GPUs.
    Trained weights are kept in fp32, and frozen ones in their stored dtype."""
    router_aux_loss_coef: float | None = attrs.field(default=None, validator=optional(ge(0)))
    """Weight of a mixture-of-experts model's load-balancing loss, computed per sequence. By default
    the model config's value if it sets `output_router_logits`, otherwise 0."""


def _is_size(_: Any, __: Any, text: str | None) -> None:
    if text is not None:
        bytes_in(text)


def bytes_in(size: str) -> int:
    match = re.fullmatch(r"(\d*\.?\d+) *([kmgt])(i?)b?", size.strip().lower())
    if match is None or not float(match[1]):
        raise ValueError(f"device_memory must be a size with a unit, such as 24GB: {size}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1))


@attrs.frozen(kw_only=True, slots=False)
class MemoryOptions:
    """Memory"""

    device_memory: str | None = attrs.field(
        default=None, validator=_is_size, metadata={"added": "1.1"}
    )
    """Memory budget per device, such as 24GB. By default the free memory. To fit it, the run
    chooses any of these that you leave unset: `microbatch_tokens`, `gradient_checkpointing`,
    `activation_offloading`, `mlp_tile_tokens`, `sampler_rows` and `strategy`."""
    microbatch_tokens: int | None = attrs.field(default=None, validator=optional(ge(1)))
    """Maximum tokens per forward pass, counting a shared prefix once. Gradients are accumulated
    over the passes of a step, and a longer example gets a pass of its own. By default 2048 to 16384
    as memory allows; on a CPU 512, or up to 2048 to keep a group in one pass."""
    gradient_checkpointing: bool | None = None
    """Recompute activations in the backward pass. Saves memory, is slower, and gives the same
    result."""
    activation_offloading: bool | None = attrs.field(default=None, metadata={"added": "1.1"})
    """With gradient checkpointing, keep each layer's input in CPU memory until the backward
    pass."""
    mlp_tile_tokens: int | None = attrs.field(
        default=None, validator=optional(ge(0)), metadata={"added": "1.1"}
    )
    """Run dense MLPs on this many tokens at a time, to save memory on long sequences. 0 turns
    tiling off."""


@attrs.frozen(kw_only=True, slots=False)
class AdapterOptions:
    """Adapter"""

    use_peft: bool | None = None
    """Train a LoRA adapter instead of all the weights. If `model` is already an adapter, training
    continues with it; set this to false to merge it first and train all the weights."""
    lora_r: int = attrs.field(default=16, validator=ge(1))
    """LoRA rank."""
    lora_alpha: float = attrs.field(default=32, validator=gt(0))
    """LoRA scale: the update is multiplied by `lora_alpha / lora_r`."""
    lora_dropout: float = attrs.field(default=0.0, validator=[ge(0), lt(1)])
    """Dropout on the adapter's input. Turned off in runs that sample or compare two models."""
    lora_target_modules: tuple[str, ...] = ()
    """Names of the layers to adapt. The default, `all-linear`, is every linear layer of the
    language model, including experts but not the output head. An online run adapts fused experts
    only if this is set."""
    lora_modules_to_save: tuple[str, ...] = ()
    """Layers to train in full beside the adapter, such as `lm_head`."""
    use_dora: bool = False
    """Use DoRA, which learns each weight's magnitude and direction separately."""
    use_rslora: bool = False
    """Use rank-stabilised LoRA, which scales by `lora_alpha / sqrt(lora_r)`."""
    peft_config: Any = None
    """Any PEFT method, instead of the LoRA options: a config object, an adapter_config.json, or its
    fields, as in `peft_type=IA3`."""
    load_in_4bit: bool | None = None
    """Quantise the frozen weights to 4 bits (QLoRA). By default on only if `model` is an adapter
    that was trained that way."""
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = "nf4"
    """The 4-bit format."""
    use_bnb_nested_quant: bool = False
    """Also quantise the quantisation constants (double quantisation)."""


@attrs.frozen(kw_only=True, slots=False)
class ReferenceOptions:
    """Reference"""

    ref_model: Any = None
    """The reference model: a Hub id, folder or model object with the policy's vocabulary. By
    default `model` as it was before training."""
    sync_ref_model: bool = False
    """Move the reference towards the policy every `ref_model_sync_steps` steps."""
    ref_model_sync_steps: int = attrs.field(default=512, validator=ge(1))
    """Steps between updates of the reference, with `sync_ref_model`."""
    ref_model_mixup_alpha: float = attrs.field(default=0.6, validator=[gt(0), le(1)])
    """Each update sets reference = alpha * policy + (1 - alpha) * reference."""
    precompute_ref_log_probs: bool | None = None
    """Compute each row's reference log-probs once and cache them. By default on in offline runs
    that repeat rows, up to 100 million trained tokens."""


@attrs.frozen(kw_only=True, slots=False)
class SavingOptions:
    """Saving"""

    save_steps: int = attrs.field(default=500, validator=ge(0))
    """Save a checkpoint every this many steps and at the end. A rolling checkpoint is also saved
    about every half hour. With 0, one is saved only if the run is stopped."""
    save_total_limit: int | None = attrs.field(default=None, validator=optional(ge(1)))
    """Keep only this many of the latest checkpoints, and the best one."""
    save_dtype: Literal["auto", "fp32", "bf16", "fp16"] = attrs.field(
        default="auto", metadata={"added": "1.1", "earlier": "fp32"}
    )
    """The dtype of the final model. `auto` is the run's precision, or fp32 for an adapter.
    Checkpoints are always fp32."""
    resume: bool = False
    """Continue from the last checkpoint in `output_dir`. Starts the run if there is none, and does
    nothing if it has finished. Raise `max_steps` or `num_train_epochs` to extend a run."""
    overwrite: bool = attrs.field(default=False, metadata={"added": "1.1"})
    """Start from scratch in a used `output_dir`. Its contents are moved to a subfolder,
    `earlier-N`."""
    push_to_hub: bool = False
    """Upload the finished model to the Hugging Face Hub, with a model card."""
    hub_model_id: str | None = None
    """The repository to upload to; by default the name of `output_dir`."""
    hub_private_repo: bool | None = None
    """Whether a new repository is private. By default the account's setting applies."""


@attrs.frozen(kw_only=True, slots=False)
class ProcessOptions:
    """Processes"""

    num_processes: int | None = attrs.field(default=None, validator=optional(ge(1)))
    """Number of processes to start on this machine, one per GPU. Leave it unset under torchrun or
    accelerate."""
    strategy: Literal["ddp", "fsdp", "deepspeed"] | None = None
    """How to train across processes. `ddp` replicates the model, `deepspeed` (ZeRO stage 2) shards
    gradients and optimiser state, and `fsdp` also shards the weights. By default ddp, or fsdp if
    that is needed to fit."""
    ddp_timeout: float = attrs.field(default=1800, validator=gt(0))
    """How many seconds a process waits for the others before it gives up."""
    launcher: Any = None
    """The plugin that starts the run's processes, such as on a cluster."""


@attrs.frozen(kw_only=True, slots=False)
class OptimiserOptions:
    """Optimiser"""

    optim: str = "adamw_torch_fused"
    """adamw_torch_fused, adamw_torch, sgd, or an installed optimiser such as adamw_8bit."""
    learning_rate: float = attrs.field(default=5e-5, validator=ge(0))
    """The peak learning rate. With an adapter, the default is ten times as high."""
    lr_scheduler_type: Literal[
        "linear",
        "cosine",
        "constant",
        "constant_with_warmup",
        "cosine_with_min_lr",
        "cosine_warmup_with_min_lr",
        "cosine_with_restarts",
        "polynomial",
        "inverse_sqrt",
        "warmup_stable_decay",
    ] = "linear"
    """The learning rate schedule after warm-up, as in transformers."""
    lr_scheduler_kwargs: dict[str, Any] = attrs.field(factory=dict, metadata={"added": "1.1"})
    """Arguments for the schedule, as in `min_lr_rate=0.1`."""
    warmup_steps: float = attrs.field(default=0, validator=ge(0))
    """Number of warm-up steps. A value below 1 is a fraction of the total steps."""
    weight_decay: float = attrs.field(default=0.0, validator=ge(0))
    """Weight decay, applied to matrices but not to biases or norms."""
    adam_beta1: float = attrs.field(default=0.9, validator=[ge(0), lt(1)])
    """AdamW's beta1, the decay rate of the first moment."""
    adam_beta2: float = attrs.field(default=0.999, validator=[ge(0), lt(1)])
    """AdamW's beta2, the decay rate of the second moment."""
    adam_epsilon: float = attrs.field(default=1e-8, validator=gt(0))
    """AdamW's epsilon."""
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
    """Required. The folder for the trained model, its checkpoints and its metrics."""
    batch_size: int = attrs.field(default=8, validator=ge(1))
    """Global batch size: rows per optimiser step, across all processes. In an online run it counts
    prompts, each with `num_generations` completions. Gradient accumulation is automatic."""
    learner: Any = None
    """A plugin that holds and trains the model remotely. Set its options as `LEARNER.OPTION`."""
    plugins: tuple[Any, ...] = ()
    """Add-on plugins: installed names, `file.py` or objects. Set their options as
    `ADDON.OPTION`."""
    callbacks: tuple[Any, ...] = ()
    """Functions called with an `Event` after each step, or objects with a method per event. Give
    `file.py:name`, `module:name` or, in Python, the object."""
    report_to: tuple[Literal["tensorboard", "wandb", "mlflow", "trackio", "none"], ...] = ()
    """Experiment trackers to send the options and metrics to."""
    run_name: str | None = None
    """The run's name in the trackers. By default the name of `output_dir`."""


BUILT_IN_OPTIMIZERS = {"adamw_torch_fused": 8, "adamw_torch": 12, "sgd": 0}
"""With the bytes that each needs for a trained parameter."""


@attrs.frozen(kw_only=True, slots=False)
class CoreOptions(
    ModelOptions,
    DataOptions,
    RunOptions,
    MemoryOptions,
    SamplingOptions,
    OnlineOptions,
    OptimiserOptions,
    AdapterOptions,
    ReferenceOptions,
    EvaluationOptions,
    SavingOptions,
    ProcessOptions,
):
    """All of them."""

    @property
    def reward_limit(self) -> float:
        """The seconds that one call of a reward may take."""
        return self.reward_timeout or self.sync_timeout


GROUPS = CoreOptions.__bases__
OPERATIONAL = {
    *attrs.fields_dict(SavingOptions),
    *attrs.fields_dict(ProcessOptions),
    *attrs.fields_dict(MemoryOptions),
    *("output_dir", "callbacks", "sampler_rows"),
    *("mode", "buffer", "sync_timeout", "reward_timeout", "sampler", "sampler_tolerance"),
    *("report_to", "run_name", "save_samples", "skip_bad_rows", "max_unscored_steps"),
}
"""The options that say how a run is carried out, and not what it computes."""
LENGTH = ("max_steps", "num_train_epochs")
"""The options that say how long a run is."""


@attrs.frozen(kw_only=True, slots=False)
class Settings(CoreOptions, Mapping[str, Any]):
    """What a hook gets as `settings`: the run's core options, and four facts about the run.

    Each is an attribute, and also a key. `max_staleness` is the bound in force, given or not.
    """

    operational: ClassVar[frozenset[str]] = frozenset(OPERATIONAL)
    """The names of the options that say how a run is carried out, and not what it computes."""
    on_policy: bool = True
    """Every step trains on what the policy has just sampled."""
    stale_samples: bool = False
    """A batch may be collated by a later policy than sampled it."""
    explores: bool = False
    """This process rolls out the tasks that are trained on."""
    only_evaluates: bool = False
    """Nothing is trained, as in `evaluate`: all of the dataset is held out."""

    @classmethod
    def of(cls, options: CoreOptions, **facts: Any) -> Self:
        return cls(**attrs.asdict(options, recurse=False) | facts)

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))
