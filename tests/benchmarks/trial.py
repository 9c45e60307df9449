"""One measurement of the speed benchmark, in a process of its own: a JSON job in, JSON out."""

import dataclasses
import json
import resource
import sys
import tempfile
import time

import torch
import transformers
from workloads import WORKS, rows


def machine(job):
    """The device, the precision, and the best rate of a large matrix product there."""
    from graftwork.model.hardware import choose_device, choose_precision

    device = choose_device()
    precision = choose_precision(job["precision"], device)
    size, products = 8192, [torch.nn.functional.linear]
    if device.type == "cpu":
        size = 2048
        if torch.backends.mkldnn.is_available():
            linear = torch.ops.mkldnn._linear_pointwise
            products.append(lambda left, right: linear(left, right, None, "none", [], ""))
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    left, right = torch.randn(2, size, size, dtype=dtype, device=device)

    def seconds(product):
        start = time.perf_counter()
        product(left, right)[0, 0].item()
        return time.perf_counter() - start

    best = min(seconds(product) for product in products for _ in range(12))
    return {"device": device.type, "precision": precision, "limit": 2 * size**3 / best}


def randomise(job):
    config = transformers.AutoConfig.from_pretrained(job["model"])
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(job["to"])
    transformers.AutoTokenizer.from_pretrained(job["model"]).save_pretrained(job["to"])


def measure(job):
    work = WORKS[job["work"]]
    work = dataclasses.replace(work, batch=work.batch * job["scale"])
    library, steps = __import__(job["library"]), job["steps"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    spare = 2 if job["settings"].get("packing") else 1
    data = rows(work, job["data"], tokenizer, steps * work.batch * spare)
    if work.algorithm == "sample":
        lines = library.sample(work, data, steps, job, tokenizer, **job["settings"])
    else:
        if job["settings"].get("packing"):
            chats = tokenizer.apply_chat_template([r["prompt"] + r["completion"] for r in data])
            job["tokens_per_row"] = sum(map(len, chats["input_ids"])) / len(data)
        with tempfile.TemporaryDirectory() as output:
            lines = library.train(work, data, steps, job, output, **job["settings"])
    if job["device"] == "cpu":
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    else:
        peak = torch.accelerator.max_memory_allocated()
    return {"steps": lines, "peak": peak}


if __name__ == "__main__":
    task = {"machine": machine, "randomise": randomise, "measure": measure}[sys.argv[1]]
    print("\n" + json.dumps(task(json.loads(sys.argv[2]))))
