"""A stand-in for `sglang serve`, after the source of SGLang 1.0.1."""

import json
from pathlib import Path
from typing import ClassVar

from inference import RefusedError, StandIn, fields

_SAMPLING = {"temperature": 1.0, "top_k": -1, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_SAMPLING |= {"presence_penalty": 0.0, "frequency_penalty": 0.0, "max_new_tokens": 128}
_SAMPLING |= {"sampling_seed": None, "stop_token_ids": [], "ignore_eos": False}


def _error(message):
    return RefusedError(400, {"error": {"message": message}})


def _failure(message, key="error_message"):
    return RefusedError(400, {"success": False, key: message})


class Sglang(StandIn):
    GENERATE, LOAD_ADAPTER = "/generate", "/load_lora_adapter"
    FLAGS: ClassVar = {
        "original_logprob": False,
        "enable_lora": True,
        "max_lora_rank": 16,
        "lora_target_modules": None,
        "api_key": None,
        "admin_api_key": "warden",
        "context": 1024,
        "allow_auto_truncate": False,
        "preferred_sampling_params": None,
        "sees_files": True,
    }

    def key_of(self, route):
        if not route.endswith(("lora_adapter", "from_disk")):
            return self.flags["api_key"]
        if not self.flags["admin_api_key"]:
            raise RefusedError(403, {"error": "This endpoint requires admin API key"})
        return self.flags["admin_api_key"]

    def get_server_info(self, _):
        shown = ("enable_lora", "max_lora_rank", "preferred_sampling_params")
        return {"weight_version": "default"} | {name: self.flags[name] for name in shown}

    def get_model_info(self, _):
        return {"weight_version": self.label}

    def post_update_weights_from_disk(self, body):
        body = fields(body, model_path=..., weight_version=None, flush_cache=True)
        if not (self.flags["sees_files"] and self.read_model(body["model_path"])):
            raise _failure("Failed to get weights iterator.", "message")
        self.label = body["weight_version"] or self.label
        if body["flush_cache"] and not self.reset_cache():
            raise _failure("Weights were updated, but the cache was not flushed", "message")
        return {"success": True, "message": "Succeeded.", "num_paused_requests": 0}

    def post_load_lora_adapter(self, body):
        name, path = fields(body, lora_name=..., lora_path=...).values()
        if not self.flags["enable_lora"]:
            raise _failure("LoRA is not enabled. Please set `--enable-lora` to enable LoRA.")
        if name in self.adapters:
            raise _failure(f"Failed to load LoRA adapter {name} because it is already loaded")
        if not (self.flags["sees_files"] and Path(path).is_dir()):
            raise _failure(f"Repo id must be in the form 'namespace/repo_name': '{path}'")
        config = json.loads(Path(path, "adapter_config.json").read_text())
        if config["use_dora"]:
            raise _failure("LoRA serving currently doesn't support DoRA adapters")
        served = self.flags["lora_target_modules"] or config["target_modules"]
        if config["r"] > self.flags["max_lora_rank"] or {*config["target_modules"]} - {*served}:
            raise _failure(f"{name} is incompatible with the current LoRA memory pool")
        self.read_adapter(name, path, use_rslora=False, alpha_pattern={})  # it never reads these
        return {"success": True, "error_message": "", "loaded_adapters": list(self.adapters)}

    def post_unload_lora_adapter(self, body):
        name = fields(body, lora_name=...)["lora_name"]
        if self.adapters.pop(name, None) is None:
            raise _failure(f"LoRA with name {name} does not exist.")
        return {"success": True, "error_message": "", "loaded_adapters": list(self.adapters)}

    def post_generate(self, body):
        optional = ["lora_path", "cache_salt", "top_logprobs_num"]
        optional += ["return_logprob", "return_sampling_mask"]
        asked = fields(body, input_ids=..., sampling_params={}, **dict.fromkeys(optional))
        sampling = fields(asked["sampling_params"], **_SAMPLING)
        prompt, most, adapter = asked["input_ids"], sampling["max_new_tokens"], asked["lora_path"]
        if sampling["top_k"] == 0:
            raise _error("top_k must be -1 (disable) or at least 1, got 0.")
        if asked["return_sampling_mask"] and sampling["top_k"] < 1:
            raise _error("return_sampling_mask requires top_k=1 or finite top_k")
        if adapter and adapter not in self.adapters:
            raise _error(f"Got LoRA adapter that has never been loaded: {adapter}")
        if len(prompt) + most > (context := self.flags["context"]):
            if not self.flags["allow_auto_truncate"]:
                raise _error("Requested token count exceeds the model's maximum context length.")
            prompt = prompt[: context - 1]
            most = context - len(prompt)
        stops = () if sampling["ignore_eos"] else {*sampling["stop_token_ids"], *self.own_stops}
        seed = sampling["sampling_seed"]
        drawn = self.decode(adapter, asked["cache_salt"], prompt, most, stops, seed, sampling)
        ids, raw, tempered, kept = zip(*drawn, strict=True)
        given = raw if self.flags["original_logprob"] or sampling["top_k"] == 1 else tempered
        reason = "abort" if self.aborting else "stop" if ids[-1] in stops else "length"
        meta = {"finish_reason": {"type": reason}, "prompt_tokens": len(prompt)}
        meta["weight_version"] = self.label
        meta["weight_versions"] = [{"version": self.label, "start": 0, "end": len(ids)}]
        if asked["return_logprob"]:
            meta["output_token_logprobs"] = [
                [float(given[at][token]), token, None] for at, token in enumerate(ids)
            ]
        if count := asked["top_logprobs_num"]:
            meta["output_top_logprobs"] = [
                [[float(row[token]), token, None] for token in row.topk(count).indices.tolist()]
                for row in given
            ]
        if asked["return_sampling_mask"]:
            meta["output_token_sampling_logprobs"] = [
                float(kept[at][token]) for at, token in enumerate(ids)
            ]
        return {"text": "", "output_ids": ids, "meta_info": meta}
