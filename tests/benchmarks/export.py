"""The RAM, disk and time that `graftwork export` takes to merge an adapter. It needs Linux.

    python tests/benchmarks/export.py [0.6B | 1.5B | 8B]

The base has random weights in bf16, and the adapter has rank 16 on all linear layers. RAM is the
peak of anonymous memory, imports included: pages that are mapped from a file can be dropped.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import peft
import transformers
from random_models import write_model

FOUR_BITS = {"fingerprint": None, "four_bits": {"quant_type": "nf4", "nested": False}}


def write_adapter(base, folder):
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights="gaussian")
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.001)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(folder)


def measure(adapter, target):
    command = [sys.executable, "-m", "graftwork", "export", adapter, "--to", target]
    free, began, ram, disk = shutil.disk_usage(adapter).free, time.perf_counter(), 0, 0
    with subprocess.Popen([*command, "--dtype", "bf16"]) as child:
        while child.poll() is None:
            found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())
            ram = max(ram, 1024 * int(found[1]) if found else 0)
            disk = max(disk, free - shutil.disk_usage(adapter).free)
            time.sleep(0.02)
    if child.returncode:
        sys.exit(child.returncode)
    seconds = time.perf_counter() - began
    shutil.rmtree(target)
    return f"{ram / 1e9:.1f} GB of RAM, {disk / 1e9:.1f} GB of disk, {seconds:.0f} s"


if __name__ == "__main__":
    (size,) = sys.argv[1:] or ["1.5B"]
    with tempfile.TemporaryDirectory() as folder:
        base, adapter, target = (Path(folder, name) for name in ("base", "adapter", "merged"))
        write_model(size, base, is_toy=False)
        write_adapter(base, adapter)
        print(f"{size} LoRA: {measure(adapter, target)}", flush=True)
        (adapter / "adapter_origin.json").write_text(json.dumps(FOUR_BITS), encoding="utf-8")
        print(f"{size} QLoRA: {measure(adapter, target)}")
