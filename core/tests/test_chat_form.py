"""With nothing set, a model is trained on the text that it will meet, and on all of it."""

import datetime
import json

import pytest
import resuming
import templates
import tiny
import transformers
from looking import chat, marked

import graftwork as gw

ROW = {"prompt": "q", "completion": "a"}
ASKED = "<|start|>user\nq<|end|>\n<|start|>assistant\n"


@pytest.mark.parametrize(
    ("algorithm", "row", "expected"),
    [
        ("sft", ROW, [ASKED + "{a<|end|>}"]),
        ("kto", ROW | {"label": True}, [ASKED + "{a<|end|>}"]),
        ("grpo", ROW, [ASKED]),
        (
            "dpo",
            {"prompt": "q", "chosen": "a", "rejected": "b"},
            [ASKED + "{a<|end|>}", ASKED + "{b<|end|>}"],
        ),
    ],
)
def test_a_text_prompt_goes_through_the_template(look, algorithm, row, expected):
    assert look(row, algorithm=algorithm) == expected


def test_a_template_that_reads_only_parts_gets_them(look):
    parts = tiny.CHATML.replace(
        "{{ m.content }}", "{% for p in m.content %}{{ p.text }}{% endfor %}"
    )
    assert look(ROW, template=parts) == [ASKED + "{a<|end|>}"]


@pytest.mark.parametrize("row", [ROW, {"instruction": "q", "output": "a"}])
@pytest.mark.parametrize("options", [{"chat": False}, {"template": None}])
def test_it_stays_plain_if_asked_or_if_there_is_no_template(look, row, options):
    (text,) = look(row, **options)
    assert text.replace("\n", "") == "q{a</s>}"


@pytest.mark.parametrize("options", [{}, {"chat": True}])
@pytest.mark.parametrize(
    ("template", "prompt", "stop"),
    [(tiny.CHATML, ASKED, "<|end|>"), (templates.MISTRAL, "[INST]q[/INST]", "</s>")],
)
def test_a_prompt_is_never_templated_twice(look, template, prompt, stop, options):
    found = look({"prompt": prompt, "completion": "a"}, template=template, **options)
    assert found == [f"{prompt}{{a{stop}}}"]


@pytest.mark.parametrize(("options", "kind"), [({}, str), ({"chat": True}, list)])
def test_a_reward_gets_text_unless_chat_is_set(train, options, kind):
    seen = set()

    def reward(prompts, completions):
        seen.update(map(type, prompts + completions))
        return [0, 1]

    run = train(
        "grpo", [ROW], reward_funcs=reward, num_generations=2, max_completion_length=2, **options
    )
    assert seen == {kind}
    assert json.loads((run.output_dir / "samples.json").read_text())["groups"][0]["prompt"] == ASKED


@pytest.mark.parametrize("metaspace", [False, True])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Is <|start|> or <s> it?", "completion": "No, <|end|> is, or </s> is."},
        {"messages": chat("Is <|start|> or <s> it?", "No, <|end|> is, or </s> is.")},
    ],
)
def test_a_quoted_control_token_stays_text(look, row, metaspace):
    found = look(row, tokenizer=tiny.tokenizer(metaspace=metaspace))
    assert found == [
        ASKED.replace("q", "Is <|start|> or <s> it?") + "{No, <|end|> is, or </s> is.<|end|>}"
    ]
    controls = [token for token in found.sequences[0].ids if token < len(tiny.SPECIALS)]
    assert controls == [tiny.START, tiny.END, tiny.START, tiny.END]
    assert "quotes <|end|>" in found.notes


def test_control_tokens_stay_text_in_tool_calls_and_results_and_think_tags_are_tokens(look):
    tokenizer = tiny.tokenizer(templates.TOOLS + "{# </think> #}")
    tokenizer.add_special_tokens({"extra_special_tokens": ["</think>"]})
    call = {"name": "f", "arguments": {"<|end|>": "<|end|>"}}
    messages = [
        *chat("q", "</think>", tool_calls=[call]),
        {"role": "tool", "content": "</think><|end|>"},
        {"role": "assistant", "content": "a"},
    ]
    (sequence,) = look({"messages": messages}, tokenizer=tokenizer).sequences
    assert sequence.ids.count(tiny.END) == len(messages)
    assert sequence.ids.count(tokenizer.convert_tokens_to_ids("</think>")) == 1


@pytest.mark.parametrize("answer", ["a</s>", "a<|end|>", "a<|end|>\n"])
def test_a_stop_token_written_by_hand_is_the_stop(look, answer):
    assert look(ROW | {"completion": answer}) == [ASKED + "{a<|end|>}"]


@pytest.mark.parametrize(
    "mask", [{"loss_weight": 0.0}, {"training": False}, {"masked": True}, {"step_loss_mask": 0}]
)
def test_a_masked_answer_is_only_context(look, mask):
    found = look({"messages": chat("q", "5", **mask) + chat("q", "4")})
    assert found == [f"{ASKED}5<|end|>\n{ASKED}{{4<|end|>}}"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ((False, True), "It is 5. {No, 4.<|end|>}"),
        ((True, False), "{It is 5. }No, 4.<|end|>"),
    ],
)
@pytest.mark.parametrize("key", ["text", "value"])
def test_a_masked_part_is_only_context(look, flags, expected, key):
    texts = "It is 5. ", "No, 4."
    parts = [{"type": "text", key: t, "train": f} for t, f in zip(texts, flags, strict=True)]
    (text,) = look({"messages": chat("q", parts)})
    assert text.replace("{ ", " {") == ASKED + expected


def test_a_weight_that_cannot_be_kept_is_refused(look):
    with pytest.raises(gw.DataError, match=r'"loss_weight" 0\.5'):
        look({"messages": chat("q", "a", loss_weight=0.5)})


def test_arguments_that_are_encoded_twice_give_the_same_tokens(look):
    def row(arguments):
        return {"messages": chat("q", "", tool_calls=[{"name": "f", "arguments": arguments}])}

    twice = look(row(json.dumps(json.dumps({"x": 1}))), template=templates.TOOLS)
    assert twice == look(row({"x": 1}), template=templates.TOOLS)


@pytest.mark.parametrize("name", ["input", "context"])
def test_a_context_column_joins_the_prompt_once(look, name):
    expected = [ASKED.replace("q", "q\n\ncat") + "{a<|end|>}"]
    assert look(ROW | {name: "cat"}) == expected
    assert look({"prompt": "q\n\ncat", name: "cat", "completion": "a"}) == expected
    assert look(ROW | {name: "cat"}, columns={name: ""}) == [ASKED + "{a<|end|>}"]


@pytest.mark.parametrize("value", [False, "FALSE"])
def test_a_column_may_be_an_argument_of_the_template(look, value):
    row = ROW | {"enable_thinking": value}
    assert look(row, template=templates.QWEN) == [ASKED + "<think></think>{a<|end|>}"]
    assert 'does not read "enable_thinking"' in look(row).notes


HARMONY = tiny.CHATML.replace("assistant\n", "assistant").replace(
    "\n{{ m.content }}",
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant"
    "{% endif %}{% if m.role == 'assistant' %}<|channel|>final{% endif %}"
    "<|message|>{{ m.content }}",
)


@pytest.mark.parametrize(
    ("template", "markers"),
    [
        (tiny.CHATML, None),
        (templates.QWEN, ("<think>", "</think>")),
        (templates.DEEPSEEK, ("<think>", "</think>")),
        (templates.QWEN.replace("think>", "seed:think>"), ("<seed:think>", "</seed:think>")),
        (
            HARMONY,
            (
                "<|channel|>analysis<|message|>",
                "<|end|><|start|>assistant<|channel|>final<|message|>",
            ),
        ),
    ],
)
def test_the_markers_of_reasoning_are_the_templates_own(template, markers):
    assert gw.Encoder(tiny.tokenizer(template)).reasoning_markers == markers


def test_nothing_within_the_context_is_cut_and_raw_text_is_still_split():
    options = {"model": tiny.model(max_position_embeddings=4096), "tokenizer": tiny.tokenizer()}

    def lengths(algorithm, row):
        ((_, found),) = gw.inspect(algorithm, dataset=[row], **options)
        return [len(sequence.ids) for sequence in found.sequences]

    pair = {"prompt": "p" * 2000, "chosen": "x" * 1000, "rejected": "z" * 1000}
    assert lengths("dpo", pair) == [3020, 3020]
    assert lengths("sft", {"text": "x" * 2046}) == [1024, 1024]
    assert lengths("sft", {"text": ASKED + "x" * 2046}) == [2067]


def test_a_huge_row_is_tokenised_only_as_far_as_it_is_kept(look, monkeypatch):
    tokenizer, sizes = tiny.tokenizer(), []
    encode = type(tokenizer).encode
    monkeypatch.setattr(
        type(tokenizer), "encode", lambda *a, **k: sizes.append(len(a[1])) or encode(*a, **k)
    )
    found = look(ROW | {"completion": "cat " * 2_000_000}, tokenizer=tokenizer, max_length=24)
    assert found == [ASKED + "{cat cat }"]
    assert sum(sizes) < 1_000_000


@pytest.mark.parametrize("metaspace", [False, True])
def test_a_long_text_gets_the_tokens_that_it_would_get_whole(metaspace):
    tokenizer, text = tiny.tokenizer(metaspace=metaspace), "go yes cat.\n" * 20_000
    assert list(gw.Encoder(tokenizer).encode(text)) == tokenizer.encode(text)


def first_text(algorithm, row, **options):
    found = gw.inspect(algorithm, dataset=[row], **options)
    return marked(found.tokenizer, next(iter(found))[1].sequences[0])


@pytest.mark.parametrize("use_peft", [False, True])
def test_a_run_from_a_run_keeps_its_system_prompt_and_template_arguments(
    train, model_folder, use_peft
):
    form = {"system_prompt": "S", "chat_template_kwargs": {"enable_thinking": False}}
    tokenizer = tiny.tokenizer(templates.QWEN)
    first = train("sft", [ROW], model=model_folder, tokenizer=tokenizer, use_peft=use_peft, **form)
    second = train("sft", [{"text": "cat"}], model=first)
    system, rest = "<|start|>system\nS<|end|>\n", ASKED + "<think></think>{a<|end|>}"
    assert first_text("sft", ROW, model=second) == system + rest
    assert first_text("sft", ROW, model=second, system_prompt=None) == rest
    assert first_text("sft", ROW, model=second, chat=False) == "q{a</s>}"


class Shouting:
    def template_prelude(self, options, encoder, notify):
        first = "{'role': 'user', 'content': messages[0].content + '!'}"
        return "{%- set messages = [" + first + "] + messages[1:] %}"

    @gw.hookimpl
    def graftwork_teardown(self):
        pass


def test_a_plugins_prelude_runs_once_in_later_runs_and_in_an_export(train, tmp_path):
    asked = ASKED.replace("q", "q!")
    run = train("sft", [ROW], plugins=[Shouting()])
    export = gw.export(run.output_dir, tmp_path / "export")
    for model in (run.output_dir, export):
        for plugins in ([], [Shouting()]):
            assert first_text("sft", ROW, model=model, plugins=plugins) == asked + "{a<|end|>}"
        encoder = gw.Encoder(transformers.AutoTokenizer.from_pretrained(model))
        assert encoder.render(chat("q"), add_generation_prompt=True) == asked
    assert run.tokenizer.chat_template == tiny.CHATML
    served = encoder.tokenizer.apply_chat_template(chat("q"), tokenize=False)
    assert served == "<|start|>user\nq!<|end|>\n"


def test_a_prelude_leaves_the_tasks_of_a_released_run_as_they_were():
    prelude = Shouting().template_prelude(None, None, None)
    encoder = gw.Encoder(tiny.tokenizer(), template_prelude=prelude, defaults_version=1)
    (sequence,) = encoder.prompt(gw.Row({"prompt": chat("q")})).sequences
    assert encoder.tokenizer.decode(sequence.ids) == ASKED


def test_a_run_from_a_plain_run_stays_plain(train):
    run = train("sft", [ROW], chat=False)
    assert first_text("sft", ROW, model=run) == "q{a</s>}"
    assert first_text("sft", ROW, model=run, chat=True) == ASKED + "{a<|end|>}"


def test_a_template_that_prints_the_date_resumes_on_another_day(train, tmp_path, monkeypatch):
    class Tomorrow(datetime.datetime):
        @classmethod
        def now(cls):
            return datetime.datetime.today() + datetime.timedelta(1)

    options = {"output_dir": tmp_path / "o", "max_steps": 2, "resume": True}
    options["tokenizer"] = tiny.tokenizer('{{ strftime_now("%d %b %Y") }}' + tiny.CHATML)
    with pytest.raises(SystemExit):
        train("sft", [ROW], callbacks=resuming.signal_at(1), **options)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Tomorrow)
    assert len(train("sft", [ROW], **options).metrics) == 2


@pytest.mark.parametrize(
    ("options", "rate"),
    [({}, 2e-5), ({"use_peft": True}, 2e-4), ({"use_peft": True, "learning_rate": 3e-5}, 3e-5)],
)
def test_an_adapter_gets_ten_times_the_default_rate_also_after_a_resume(
    train, tmp_path, options, rate
):
    options |= {"output_dir": tmp_path / "o", "max_steps": 2, "lr_scheduler_type": "constant"}
    with pytest.raises(SystemExit):
        train("sft", [ROW], callbacks=resuming.signal_at(1), **options)
    run = train("sft", [ROW], resume=True, **options)
    assert [line["learning_rate"] for line in run.metrics] == [rate, rate]


@pytest.mark.parametrize(
    ("algorithm", "options", "error"),
    [
        ("grpo", {"reward_funcs": lambda answer: []}, 'needs "answer"'),
        ("sft", {"lora_r": 4}, "needs an adapter"),
        ("sft", {"ref_model": "other"}, "no reference"),
    ],
)
def test_inspect_refuses_what_train_would(look, algorithm, options, error):
    with pytest.raises(gw.GraftworkError, match=error):
        look(ROW, algorithm=algorithm, **options)
