"""Runs the real engine at full size on fake tensors, with its CUDA branches forced, and follows the
bytes of live tensors. Nothing is computed, so it needs neither a GPU nor the memory."""

import contextlib
import gc
import inspect
import warnings
import weakref
from collections import deque
from types import SimpleNamespace
from unittest import mock

import attrs
import bitsandbytes as bnb
import numpy as np
import peft
import torch
import torch.distributed as dist
import transformers
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.initialization import no_init_weights

import graftwork as gw
from graftwork.api.scores import Reading
from graftwork.api.settings import CoreOptions
from graftwork.learner import fsdp
from graftwork.learner.engine import Engine
from graftwork.learner.fsdp import Sharded, Shards
from graftwork.learner.local import LocalLearner
from graftwork.model import adapters, copies, network, quantised, targets, varlen
from graftwork.model.copies import snapshot
from graftwork.model.hardware import DTYPES, autocast
from graftwork.model.run_models import changing_weights, place
from graftwork.model.savings import Savings
from graftwork.model.scorer import Scorer
from graftwork.processes.group import Processes
from graftwork.sampling import decoding, draws, kv_cache

DEVICE = torch.device("cpu")


class Meter(TorchDispatchMode):
    """Counts the storages that operations make, until they are freed or resized."""

    def __init__(self):
        super().__init__()
        self.sizes, self.live, self.peak, self.host, self.on_device = {}, 0, 0, 0, True

    def note(self, storage):
        if id(storage) not in self.sizes:
            weakref.finalize(storage, self.forget, id(storage))
        self.live += storage.nbytes() - self.sizes.get(id(storage), 0)
        self.sizes[id(storage)], self.peak = storage.nbytes(), max(self.peak, self.live)

    def forget(self, key):
        self.live -= self.sizes.pop(key)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # it comes back as operations on its share
        result = function(*args, **(kwargs or {}))
        is_view = any(value.alias_info for value in function._schema.returns)
        for tensor in tree_leaves(result) if self.on_device and not is_view else ():
            if isinstance(tensor, FakeTensor) and tensor.device.type != "meta":
                self.note(tensor.untyped_storage())
        return result

    @contextlib.contextmanager
    def elsewhere(self):
        before, self.on_device = self.on_device, False
        yield
        self.on_device = before

    def on_host(self, device):
        def pack(tensor):
            self.host += tensor.nbytes
            with self.elsewhere():
                return tensor.detach().clone()

        return torch.autograd.graph.saved_tensors_hooks(pack, torch.clone)


@attrs.frozen
class Alike(Processes):
    def gather(self, value):
        return [value] * self.count


def quantise(model):
    """What `load_in_4bit` leaves, without the values."""
    for layer in [m for m in model.modules() if isinstance(m, peft.tuners.lora.Linear)]:
        shape = layer.base_layer.weight.shape
        with torch.device("meta"):
            packed = torch.nn.Linear(shape[1], shape[0], bias=False)
        packed.__class__, packed.compute_type_is_set = bnb.nn.Linear4bit, True
        packed.weight = torch.nn.Parameter(
            torch.empty(shape.numel() // 2, 1, dtype=torch.uint8), False
        )
        packed.scales = torch.nn.Parameter(
            torch.empty(shape.numel() // 16, dtype=torch.uint8), False
        )
        state = {"shape": shape, "blocksize": 64, "quant_type": "nf4", "code": torch.empty(16)}
        packed.quant_state = bnb.functional.QuantState(torch.empty(0), **state)
        layer.base_layer, layer.__class__ = packed, peft.tuners.lora.bnb.Linear4bit


def load(folder, options, has_reference):
    config = transformers.AutoConfig.from_pretrained(folder)
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.tie_weights()
    if options.get("use_peft"):
        lora = peft.LoraConfig(r=16)
        targets.target_linear_layers(model, lora)
        model = adapters.attach(model, lora)
    if options.get("load_in_4bit"):
        quantise(model)
    reference = {"reference": snapshot(model).requires_grad_(False)} if has_reference else {}
    return {"policy": model, **reference}


@contextlib.contextmanager
def as_on_cuda(meter, precision):
    resize, is_enabled = torch.UntypedStorage.resize_, torch.is_autocast_enabled

    def resized(storage, size):  # which is how FSDP frees
        resize(storage, size)
        meter.note(storage)

    def moved(module, convert, recurse=True):
        """torch would swap fake parameters, which it cannot while they are watched."""
        for part in module.modules():
            for name, weight in part._parameters.items():
                if weight is not None and weight.is_meta:
                    new = converted.get(weight)
                    new = (
                        torch.nn.Parameter(convert(weight), weight.requires_grad)
                        if new is None
                        else new
                    )
                    part._parameters[name] = converted[weight] = new
        return module

    converted = {}
    with (
        mock.patch.object(FakeTensor, "is_cpu", False, create=True),
        mock.patch.object(torch.UntypedStorage, "resize_", resized),
        mock.patch.object(torch.nn.Module, "_apply", moved),
        mock.patch.object(torch, "is_autocast_enabled", side_effect=lambda *_: is_enabled("cpu")),
        mock.patch.object(varlen, "is_available", return_value=precision == "bf16"),
        mock.patch.object(varlen, "self_test_failure", return_value=None),
        mock.patch.object(kv_cache, "uses_bag_attention", return_value=False),
        mock.patch.object(
            copies, "alias", side_effect=lambda p: torch.nn.Parameter(p.data, p.requires_grad)
        ),
        mock.patch.object(
            fsdp, "init_device_mesh", unset_fake_temporarily()(fsdp.init_device_mesh)
        ),
        warnings.catch_warnings(action="ignore"),
        mock.patch.object(network, "on_host", meter.on_host),
    ):
        yield


def build(models, plan, meter, count):
    settings, choices = CoreOptions(), dict(plan.choices)
    savings = Savings(**{name: choices[name] for name in attrs.fields_dict(Savings)})
    changing, processes = changing_weights(models, settings), Alike(0, count)
    if choices["strategy"] == "fsdp":
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=count)
        shards = Shards(models, changing, plan.precision, DEVICE, processes)
        shards(lambda: None)
        models = shards.twins
    else:
        place(models, changing, DEVICE)
        for weight in (weight for model in models.values() for weight in model.parameters()):
            meter.note(weight.untyped_storage())
    networks = {"policy": network.Network(models["policy"])}
    networks |= {
        n: network.Network(m, like=networks["policy"]) for n, m in models.items() if n != "policy"
    }
    scorer = Scorer(
        networks, precision=plan.precision, temperature=1, savings=savings, processes=processes
    )
    is_sharded = choices["strategy"] == "fsdp"
    engine = Sharded(scorer, shards, gives_policy_back=False) if is_sharded else Engine(scorer)
    return engine, LocalLearner(engine, settings, None, 0.0)


def add_optimizer(engine, optim):
    """With its state, and with the gradients of an earlier pass."""
    trained = [p for p in engine.parameters["policy"].values() if p.requires_grad]
    for weight in trained:
        weight.grad = torch.zeros_like(weight)
    with unset_fake_temporarily():
        optimizer = bnb.optim.AdamW8bit(trained) if optim else torch.optim.AdamW(trained)
    for index, weight in enumerate(trained):
        if optim:
            optimizer.init_state(optimizer.param_groups[0], weight, 0, index)
        else:
            optimizer.state[weight] = {name: torch.zeros_like(weight) for name in "mv"}
    engine.optimizer = optimizer


def sample(engine, plan, meter, prompts, tokens):
    rows, sampling = plan.choices["sampler_rows"], draws.Sampling(stop_ids=frozenset())
    requests = [
        draws.Request(prompt, tokens, np.random.default_rng(0)) for prompt in prompts[:rows]
    ]

    def extend(self, requests, logits):
        draws._draw(self.probabilities(logits), torch.empty(len(requests), 1))
        for request in requests:
            request.ids += [9] * (1 if request.ids else tokens - 2)  # on to its last token

    with (
        mock.patch.object(draws.Sampling, "extend", extend),
        mock.patch.object(
            decoding, "free_memory", side_effect=lambda _: plan.device_memory - meter.live
        ),
        engine.gathered() as policy,
        torch.no_grad(),
        autocast(DEVICE, plan.precision),
    ):
        options = {"max_rows": rows, "budget": engine.scorer.budget, "precision": plan.precision}
        decoder, waiting = decoding.TreeDecoder(policy, sampling, **options), deque(requests)
        decoder.step(waiting)
        assert len(decoder.rows) == rows
        decoder.step(waiting)


def trace(folder, options, plan, sequences, *, has_reference=False, prompts=()):
    """The peak bytes on a device, and those offloaded, for one pass and any sampling."""
    meter, count = Meter(), options.get("num_processes", 1)
    with as_on_cuda(meter, plan.precision), FakeTensorMode(allow_non_fake_inputs=True):
        models = load(folder, options, has_reference)
        with meter:
            engine, learner = build(models, plan, meter, count)
            del models
            add_optimizer(engine, options.get("optim"))
            readings = [Reading("logprobs", (name,)) for name in engine.scorer.networks]
            readings.append(Reading("entropy", ("policy",)))
            gc.collect()
            sequences = [gw.Sequence(ids, flags) for ids, flags in sequences]
            learner.forward_backward(
                [sequences], readings, readings[:1], lambda _, found: found[readings[0]].sum(), 1
            )
            if prompts:
                engine.update(apply=False)
                sample(engine, plan, meter, prompts, options["max_completion_length"])
    return meter.peak, meter.host


def trace_trl(folder, options, precision, tokens):
    """The same for SFTTrainer's forward pass on one row, with its default checkpointing, and with
    the base of an adapter loaded in 16 bits. The trainer itself reads values, so it cannot run."""
    from trl.trainer.utils import add_fused_lm_head

    meter = Meter()
    with as_on_cuda(meter, precision), FakeTensorMode(allow_non_fake_inputs=True):
        model = load(folder, options, False)["policy"].train()
        base = adapters.unwrapped(model)
        base.gradient_checkpointing_enable({"use_reentrant": False})
        add_fused_lm_head(base, outputs=("log_probs", "entropy", "is_top1"))
        # On fake tensors, transformers cannot see that an unpadded row needs no mask.
        no_mask = mock.patch.object(
            inspect.getmodule(base), "create_causal_mask", return_value=None
        )
        trained = DTYPES["bf16" if options.get("load_in_4bit") and precision == "bf16" else "fp32"]
        with meter, no_mask, mock.patch.object(bnb.nn.Linear4bit, "forward", quantised.linear):
            for weight in model.parameters():
                if weight.is_floating_point():
                    weight.data = weight.data.to(
                        trained if weight.requires_grad else DTYPES[precision]
                    )
                meter.note(weight.untyped_storage())
            engine = SimpleNamespace(parameters={"policy": dict(model.named_parameters())})
            add_optimizer(engine, options.get("optim"))
            ids = torch.zeros(1, tokens, dtype=torch.long)
            gc.collect()
            meter.peak = meter.live
            with torch.autocast("cpu", DTYPES[precision]):
                loss = model(input_ids=ids, labels=ids, fused_lm_head=True).log_probs.sum()
            loss.backward()
    return meter.peak
