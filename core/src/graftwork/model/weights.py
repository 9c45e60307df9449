"""Loads a model's weights, with its adapter if it has one, or takes the model as given."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import torch

from graftwork.api.errors import ModelError
from graftwork.model import adapters, heads, merging, multimodal, quantised
from graftwork.model.adapters import Origin
from graftwork.model.copies import fingerprint
from graftwork.model.hardware import DTYPES
from graftwork.model.heads import LANGUAGE, Head, head_of
from graftwork.model.loading import TOKENIZER, Loader, is_name, quietly, reading
from graftwork.model.storage import Storage
from graftwork.model.token_rows import grow_embeddings
from graftwork.processes.group import Processes


@attrs.frozen
class Weights:
    """How to load a model. Its weights stay in the dtype that they are stored in."""

    loader: Loader
    head: Head = LANGUAGE
    new_head: bool = False
    """Whether a classifier's head may start at random."""
    four_bits: Mapping[str, Any] | None = None
    """The arguments of `quantised.config`."""
    device: torch.device | None = None
    """Where quantised weights go. Others are loaded on the CPU."""
    text_only: bool = False
    """Whether a multimodal checkpoint is loaded without its towers, where its family allows."""
    defaults_version: int = 2
    """Under 1, towers are quantised too, and an adapter's tokenizer alone sizes the embeddings."""
    precision: str = "fp32"
    """The run's, to which FP8 weights are rounded."""
    shards: Processes | None = None
    """If given, a weight that loading converts is left hollow, with this process's `share`."""
    scratch: Path | None = None
    """If given, a weight that loading converts is mapped from a file in this folder."""

    @classmethod
    def as_saved(cls, loader: Loader, source: Any, device: torch.device | None = None) -> "Weights":
        return cls(loader, loader.head(source), False, loader.origin(source).four_bits, device)

    def load(self, source: Any) -> Any:
        if not is_name(source):
            if self.head not in (LANGUAGE, head_of(source)):
                source = self._with_new_head(source)
            return source
        if adapter := self.loader.adapter(source):
            return self._adapt(self._base(source, adapter), source, adapter)
        saved = self.loader.head(source)
        if LANGUAGE not in (saved, self.head) and saved.num_labels != self.head.num_labels:
            raise ModelError(
                f'"{source}" is a classifier with {saved.num_labels} outputs, and the run needs '
                f"{self.head.num_labels}.\nStart from a language model."
            )
        kwargs = {**self.loader.kwargs, "dtype": torch.float32, "output_loading_info": True}
        kwargs["use_kernels"] = False  # see `Network`
        if self.head.num_labels is not None:
            kwargs["num_labels"] = self.head.num_labels
        config = self.loader.config(source)
        factory = self.head.factory(config, text_only=self.text_only)
        if self.four_bits is not None:
            skipped = self._unquantised(factory, config)
            kwargs["quantization_config"] = quantised.config(**self.four_bits, skipped=skipped)
            kwargs["device_map"] = {"": self.device or "cpu"}
        elif plain := quantised.dequantising(config):
            kwargs["quantization_config"] = plain
        device, fp8_as = self.device or torch.device("cpu"), DTYPES[self.precision]
        storage = Storage(self.loader, source, config, fp8_as, self.shards, device, self.scratch)
        with storage.watching():
            model, report = self.loader.load("weights", factory, source, **kwargs)
        fresh = heads.NAMES if self.new_head else ()
        if missing := sorted(k for k in report["missing_keys"] if not k.startswith(fresh)):
            raise ModelError(
                f'"{source}" lacks {len(missing)} of the weights of {type(model).__name__}, such '
                f"as {missing[0]}, which would start at random.\nUse a complete checkpoint."
            )
        quantised.compute_in(model, self.precision)
        stored = self.loader.stored_fingerprint(source) if self.four_bits else None
        identity = stored or fingerprint(model.base_model)
        model.origin = Origin(identity, self.four_bits, type(model).__name__)
        return model

    def _unquantised(self, factory: Any, config: Any) -> list[str] | None:
        """The head and any towers, which an export must give back as they were."""
        if self.defaults_version == 1 or self.text_only or not multimodal.is_multimodal(config):
            return None
        with torch.device("meta"), quietly():
            trust = self.loader.kwargs["trust_remote_code"]
            skeleton = factory.from_config(copy.deepcopy(config), trust_remote_code=trust)
        layers = multimodal.head_layers(skeleton)
        names = [name for name, module in skeleton.named_modules() if module in layers]
        return [*names, *multimodal.towers(skeleton)]

    def merged(self, source: Any) -> Any:
        """With any adapter merged in, in fp32."""
        return merging.materialised(self.deferred(source))

    def deferred(self, source: Any) -> Any:
        """As `merged`, but a weight is computed only when `merging.values` reads it."""
        if (adapter := self.loader.adapter(source)) is None:
            model = self.load(source)
            return merging.merge(copy.deepcopy(model)) if adapters.is_adapted(model) else model
        base = attrs.evolve(self, precision="fp32")._base(source, adapter)
        if hasattr(base, "hf_quantizer"):
            # The adapter was trained against the rounded weights. The sum is not rounded
            # again, which would lose most of the update.
            merging.defer_dequantising(base)
        grow_embeddings(base, self._vocabulary_size(base, source, adapter))  # while in 16 bits
        merging.defer_widening(base)
        with merging.Computing():
            adapted = self._adapt(base, source, adapter)
        return merging.merge(adapted)

    def _base(self, source: Any, adapter: Any) -> Any:
        name, loader = self.loader.base(source, adapter)
        text_only = self._was_text_only(source, loader.config(name))
        model = attrs.evolve(self, loader=loader, new_head=True, text_only=text_only).load(name)
        recorded, current = self.loader.origin(source), model.origin
        if recorded.four_bits == current.four_bits and recorded.fingerprint not in (
            None,
            current.fingerprint,
        ):
            raise ModelError(
                f"The base model of {source} has changed: {name} now has different weights.\n"
                "Put the right model in adapter_config.json, as base_model_name_or_path."
            )
        return model

    def _was_text_only(self, source: Any, config: Any) -> bool:
        """Whether a saved adapter fits a multimodal base only without its towers."""
        if not multimodal.is_multimodal(config):
            return False
        if architecture := self.loader.origin(source).architecture:
            return architecture.endswith("ForCausalLM") and architecture not in (
                config.architectures or ()
            )
        import peft

        with reading("adapter", source) as name:
            keys = peft.load_peft_weights(name, device="cpu", **self.loader.access)
        return not any({"language_model", "text_model"} & {*key.split(".")} for key in keys)

    def _vocabulary_size(self, model: Any, source: Any, adapter: Any) -> int:
        """How many tokens a saved adapter was trained with."""
        size: int = model.get_input_embeddings().weight.shape[0]
        if not self.loader.file(source, TOKENIZER):
            return size
        wanted = len(self.loader.tokenizer(None, source))
        fields = ("trainable_token_indices", "modules_to_save")
        has_rows = any(getattr(adapter, field, None) for field in fields)
        if wanted > size and not has_rows and self.defaults_version > 1:
            # Some tokenizers come with tokens that their model never had, as Gemma 3 1B's does.
            name, loader = self.loader.base(source, adapter)
            if loader.file(name, TOKENIZER) and len(loader.tokenizer(None, name)) == wanted:
                return size
        return wanted

    def _adapt(self, model: Any, source: Any, adapter: Any) -> Any:
        grow_embeddings(model, self._vocabulary_size(model, source, adapter))
        if self.head == LANGUAGE:
            model.generation_config = self.loader.generation(source) or model.generation_config
        dropout = self.loader.origin(source).dropout
        model.origin = attrs.evolve(model.origin, dropout=dropout)
        with reading("adapter", source) as name:
            model = adapters.load(model, name, adapter, self.loader.access, new_head=self.new_head)
        adapters.set_dropout(model, dropout)
        return model

    def _with_new_head(self, model: Any) -> Any:
        if adapters.is_adapted(model):
            model = merging.materialised(merging.merge(copy.deepcopy(model)))
        config = copy.deepcopy(model.config)
        config.num_labels = self.head.num_labels
        classifier = self.head.factory(config).from_config(config, dtype=torch.float32)
        classifier.base_model.load_state_dict(model.base_model.state_dict())
        return classifier
