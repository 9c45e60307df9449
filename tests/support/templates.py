"""Small chat templates, each with a trait of some stock template."""

from tiny import CHATML

__all__ = ["CHATML"]

_GENERATE = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"

# A start token, headers, trimmed content, and nothing after the terminator.
LLAMA = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}:\n\n{{ m.content | trim }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant:\n\n{% endif %}"
)
# Another name for the assistant, and no system role.
GEMMA = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}"
    "<|start|>{{ 'model' if m.role == 'assistant' else m.role }}\n{{ m.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>model\n{% endif %}"
)
# EOS after the last turn only.
PHI = CHATML.replace("{% endif %}", "{% else %}{{ eos_token }}{% endif %}")
# No terminator at all.
GLM = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{% endfor %}" + _GENERATE
# Only the last answer keeps its reasoning; with thinking off, the prompt has an empty block.
QWEN = (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
# The generation prompt opens a think block, and finished turns lose theirs.
DEEPSEEK = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n<think>\n{% endif %}"
)
# The system message moves into the last message, if that is the user's.
MISTRAL = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
    "{{ m.content }}[/INST]{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
# It writes the generation prompt whether it is asked to or not.
EAGER = CHATML.replace("{% if add_generation_prompt %}", "{% if true %}")
# The prompt opens a think block with one tag, and a turn without reasoning has only the other.
HALF_THINK = CHATML.replace(
    "{{ m.content }}", "{% if loop.index is even %}</think>{% endif %}{{ m.content }}"
).replace("assistant\n", "assistant\n<think>")
TOOLS = (
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "<|end|>\n{% endfor %}" + _GENERATE
)
CALL_OR_TEXT = TOOLS.replace(
    "{{ m.content }}", "{% if not m.tool_calls %}{{ m.content }}{% endif %}"
)
NO_RESULTS = TOOLS.replace("m in messages", "m in messages if m.role != 'tool'")
FIRST_CALL = TOOLS.replace("call in m.tool_calls", "call in (m.tool_calls or [])[:1]")
FIRST_SYSTEM = CHATML.replace(
    "m in messages", "m in messages if m.role != 'system' or m == messages[0]"
)
NO_SYSTEM = CHATML.replace("m in messages", "m in messages if m.role != 'system'")
