"""A folder with Llama 3 8B's shape and no weights, which is all that a plan reads."""

import tiny
import transformers

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
PARAMETERS, ADAPTER = 8_030_261_248, 41_943_040  # as transformers and PEFT count them


def write_config(folder, context):
    config = transformers.LlamaConfig(**LLAMA_8B, max_position_embeddings=context, dtype="bfloat16")
    config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder
