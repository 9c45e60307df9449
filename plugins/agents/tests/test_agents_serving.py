"""A served model can be given the context that it was trained on."""

import pytest
import templates
import tiny
import transformers
from transformers.utils import get_json_schema

import graftwork as gw
from graftwork.sampling.samplers import ModelSampler

pytestmark = pytest.mark.needs("grpo", "sft")

CALL = '<tool_call>{"name": "echo", "arguments": {"text": "hi"}}</tool_call>'
USER = {"role": "user", "content": "Go"}
WITH_TOOLS = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}{{ m.role }}{{ m.content }}{% for call in m.tool_calls %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)


def echo(text: str) -> str:
    """Repeats.

    Args:
        text: What.
    """
    return text


def calling(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "echo", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "1", "content": "hi"}
    return [USER, {"role": "assistant", "content": None, "tool_calls": [call] * 2}, result, result]


def served(folder, messages, **arguments):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    found = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **arguments)
    return tuple(found["input_ids"])


@pytest.fixture
def agent(train, monkeypatch):
    """Trains a model that calls twice and then stops. Gives the run, and its last context."""
    tokenizer, contexts = tiny.tokenizer(), []

    async def sample(self, context, max_tokens, seed, overrides):
        contexts.append(context)
        ids = (*tokenizer.encode("a" if CALL in tokenizer.decode(context) else CALL * 2), tiny.END)
        fields = {"logprobs": [0] * len(ids), "policy_version": 0, "finish_reason": "stop"}
        return gw.Turn(context_ids=context, sampled_ids=ids, **fields)

    def agent(tool_format="auto", **options):
        options |= {"rollout": "agents", "agents": {"tools": [echo], "tool_format": tool_format}}
        options |= {"reward_funcs": lambda prompts: [0, 1], "num_generations": 2}
        options.setdefault("model", tiny.model(max_position_embeddings=2048))
        return train("grpo", [{"prompt": [USER]}], **options), contexts[-1]

    monkeypatch.setattr(ModelSampler, "sample", sample)
    return agent


@pytest.mark.parametrize(
    ("template", "options"),
    [
        (tiny.CHATML, {"system_prompt": "S"}),
        (templates.GEMMA, {}),
        ({"default": WITH_TOOLS, "tool_use": templates.TOOLS}, {"tool_format": "hermes"}),
    ],
    ids=["no tools", "no system role", "tools of its own"],
)
def test_an_export_writes_tools_as_training_did(agent, tmp_path, template, options):
    run, context = agent(tokenizer=tiny.tokenizer(template), **options)
    export = gw.export(run.output_dir, tmp_path / "export")
    for arguments in ({"text": "hi"}, '{"text": "hi"}'):
        assert served(export, calling(arguments), tools=[echo]) == context
    chat = [USER, {"role": "assistant", "content": "a"}, USER]
    system = [{"role": "system", "content": "S"}] if "system_prompt" in options else []
    before = tiny.tokenizer(template).apply_chat_template(system + chat, add_generation_prompt=True)
    assert served(export, chat) == tuple(before["input_ids"])


def test_later_runs_keep_the_format_until_the_template_is_replaced(agent, train, tmp_path):
    first, context = agent("hermes", tokenizer=tiny.tokenizer(WITH_TOOLS))
    second = train("sft", [{"text": "cat"}], model=gw.export(first.output_dir, tmp_path / "a"))
    third, again = agent(model=second)
    assert again == context
    export = gw.export(third.output_dir, tmp_path / "b")
    assert served(export, calling({"text": "hi"}), tools=[echo]) == context

    row = {"prompt": calling({"text": "hi"}), "tools": [get_json_schema(echo)]}

    def prompt(**options):
        ((_, found),) = gw.inspect("grpo", model=export, dataset=[row], **options)
        return found.sequences[0].ids

    assert prompt() == prompt(chat_template_path=export / "chat_template.jinja") == context
    (other := tmp_path / "other.jinja").write_text(templates.TOOLS)
    assert "<tool_" not in tiny.tokenizer().decode(prompt(chat_template_path=other))


def test_a_template_with_tools_is_trained_on_and_saved(train, tmp_path):
    contexts = []

    class Watch:
        @gw.hookimpl
        def graftwork_event(self, event):
            contexts.extend(r.turns[0].context_ids for g in event.groups for r in g.rollouts)

    (path := tmp_path / "tools.jinja").write_text(WITH_TOOLS)
    options = {"rollout": "agents", "agents": {"tools": [echo]}, "max_completion_length": 2}
    options |= {"reward_funcs": lambda completion_ids: [ids[0] / 99 for ids in completion_ids]}
    options |= {"chat_template_path": path, "output_dir": tmp_path / "out", "plugins": [Watch()]}
    train("grpo", [{"prompt": [USER]}], num_generations=2, **options)
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    served = saved.apply_chat_template([USER], tools=[echo], add_generation_prompt=True)
    assert contexts == [tuple(served["input_ids"])] * 2
