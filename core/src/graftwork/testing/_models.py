"""Random models that train in milliseconds, and a tokenizer for them. Nothing is downloaded."""

from typing import Any

import tokenizers
import torch
import transformers

_SPECIALS = ["<pad>", "<s>", "</s>", "<|start|>", "<|end|>"]
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def tiny_tokenizer() -> Any:
    """Five special tokens, of which 2 ends a text and 4 a message; then one token for each byte."""
    words = [*_SPECIALS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({w: i for i, w in enumerate(words)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(_SPECIALS)
    ends = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    factory: Any = transformers.PreTrainedTokenizerFast
    return factory(tokenizer_object=backend, chat_template=_TEMPLATE, **ends)


def tiny_model(family: str = "llama", seed: int = 0, **config: Any) -> Any:
    """Two layers of a transformers model type. `config` changes its settings; `...` removes one."""
    settings = {
        "vocab_size": 272,  # more than the tokenizer has, as is common
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "initializer_range": 0.1,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **config,
    }
    given = {name: value for name, value in settings.items() if value is not ...}
    factory: Any = transformers.AutoModelForCausalLM
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        return factory.from_config(transformers.AutoConfig.for_model(family, **given)).eval()
