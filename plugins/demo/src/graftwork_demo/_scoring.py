"""Scores a saved model through plain transformers, as whoever uses it next would."""

from typing import Any

import transformers

import graftwork as gw
from graftwork_demo._task import is_correct


def answers(source: str, prompts: list[str]) -> list[str]:
    """The model's likeliest answer to each prompt."""
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source, padding_side="left")
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    except (OSError, ValueError) as error:
        raise gw.ModelError(
            f'"{source}" cannot be loaded: {error}\nCheck the network, or give --model a folder.'
        ) from error
    if not tokenizer.chat_template:
        raise gw.ModelError(f'"{source}" has no chat template. Give --model a chat model.')
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, max_new_tokens=12, do_sample=False)
    return list(tokenizer.decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True))


def show_score(title: str, source: str, rows: list[dict[str, str]]) -> float:
    """Print and return the share of right answers."""
    texts = answers(source, [row["prompt"] for row in rows])
    right = [is_correct(text, row["answer"]) for text, row in zip(texts, rows, strict=True)]
    print(f"\n{title}: {sum(right)} of {len(rows)} held-out answers are right")
    for row, text, is_right in list(zip(rows, texts, right, strict=True))[:4]:
        print(f"  {row['prompt']}  {'right' if is_right else 'wrong'}  {text!r}")
    print(flush=True)
    return sum(right) / len(rows)
