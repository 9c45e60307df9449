"""TRL's trainers and transformers' `generate`, timed step by step."""

import time
from itertools import pairwise

import datasets
import peft
import torch
import transformers
import trl
from workloads import GENERATIONS, LORA, prompt_ids, variety


def train(work, rows, steps, job, output, micro, **settings):
    ends = []

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            ends.append(now())

        on_step_end = on_train_begin

    passes = work.sequences // micro
    if settings.get("packing"):  # a row is then a block of several: keep the tokens of a step
        passes = max(round(job["tokens_per_row"] * work.batch / settings["max_length"]), 1)
    if work.completion:
        settings |= {
            "num_generations": GENERATIONS,
            "max_completion_length": work.completion,
            "shuffle_dataset": False,
        }
    else:
        settings["train_sampling_strategy"] = "sequential"
    config = getattr(trl, f"{work.algorithm.upper()}Config")(
        output_dir=output,
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=passes,
        max_steps=steps,
        bf16=job["precision"] == "bf16",
        use_cpu=job["device"] == "cpu",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **{"gradient_checkpointing": False, **settings},
    )
    trainer = getattr(trl, f"{work.algorithm.upper()}Trainer")(
        model=job["model"],
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", **LORA) if work.lora else None,
        callbacks=[Clock()],
        **({"reward_funcs": [variety]} if work.completion else {}),
    )
    trainer.train()
    lines = trainer.state.log_history[:steps]
    tokens = pairwise([0, *(line["num_tokens"] for line in lines)])
    return [
        {"seconds": end - start, "tokens": after - before, "loss": line["loss"]}
        for (start, end), (before, after), line in zip(pairwise(ends), tokens, lines, strict=True)
    ]


def sample(work, rows, steps, job, tokenizer, bf16_weights=False, **settings):
    dtype = torch.bfloat16 if bf16_weights else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype)
    model, lines = model.to(job["device"]), []
    model.generation_config.eos_token_id = None
    mixed = job["precision"] == "bf16" and not bf16_weights
    for step in range(steps):
        prompts = [prompt_ids(tokenizer, row["prompt"]) for row in rows[step::steps][: work.batch]]
        inputs = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
        # On a GPU, a static cache is compiled for its length.
        length, start = work.completion if step or job["device"] != "cpu" else 8, now()
        with torch.autocast(job["device"], torch.bfloat16, enabled=mixed):
            output = model.generate(
                **inputs.to(job["device"]),
                do_sample=True,
                top_k=0,
                top_p=1.0,
                temperature=1.0,
                repetition_penalty=1.0,
                num_return_sequences=GENERATIONS,
                max_new_tokens=length,
                **settings,
            )
        tokens = output[:, inputs["input_ids"].shape[1] :].numel()
        lines.append({"seconds": now() - start, "tokens": tokens})
    return lines


def now():
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()
