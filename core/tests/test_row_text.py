"""A row's context reaches its prompt, and a mask falls on the part that it is for."""

import pytest
import templates

PASSAGE = "The quick brown fox jumps over the lazy dog."


@pytest.mark.parametrize(
    ("prompt", "context", "is_added"),
    [
        ("Is this number above 15?", "5", True),
        ("Is it a cat or a dog?", "cat", True),
        ("Is this number above 15?\n 5 \nSay yes or no.", "5", False),
        (f"Translate: {PASSAGE}", PASSAGE, False),
    ],
)
@pytest.mark.parametrize("names", [("prompt", "input"), ("instruction", "context")])
def test_a_context_is_left_out_only_if_the_prompt_clearly_has_it(
    look, names, prompt, context, is_added
):
    found = look({names[0]: prompt, names[1]: context, "completion": "a"})
    assert found == look(
        {"prompt": f"{prompt}\n\n{context}" if is_added else prompt, "completion": "a"}
    )
    assert f'"{names[1]}" is {"added to" if is_added else "in"} the prompt' in found.notes


def test_an_alpaca_input_needs_no_note(look):
    assert "input" not in look({"instruction": "Above 15?", "input": "5", "output": "no"}).notes


@pytest.mark.parametrize(
    ("template", "reasoning", "first", "expected"),
    [
        (templates.QWEN, "so 42", "42", "{<think>so 42</think>}42{ it is<|end|>}"),
        (templates.QWEN, "42 it is", "42", "{<think>42 it is</think>}42{ it is<|end|>}"),
        (templates.QWEN, "so", "think", "{<think>so</think>}think{ it is<|end|>}"),
        (templates.TOOLS, "42", "42", "42{ it is<|end|>}"),  # which drops reasoning
    ],
    ids=["part", "whole", "tag", "dropped"],
)
def test_a_masked_part_is_not_looked_for_in_the_reasoning(
    look, template, reasoning, first, expected
):
    parts = [{"type": "text", "text": first, "train": False}, {"type": "text", "text": " it is"}]
    answer = {"role": "assistant", "content": parts, "reasoning_content": reasoning}
    (text,) = look({"messages": [{"role": "user", "content": "q"}, answer]}, template=template)
    assert text.endswith(f"assistant\n{expected}")
