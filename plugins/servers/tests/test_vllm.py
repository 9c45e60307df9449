import math

import pytest
import tiny
from inference_contract import SamplerContract
from inference_fixtures import PROMPT
from inference_runs import RunContract
from inference_vllm import Vllm

import graftwork as gw
from graftwork_servers import _vllm

PROCESSED = {"logprobs_mode": "processed_logprobs"}


class TestVllm(SamplerContract, RunContract):
    plugin, name, stand_in = _vllm, "vllm", Vllm
    tempered, longer = PROCESSED, "--max-model-len"

    def test_truncated_sampling_gives_one_kind_of_logprob_and_calls_the_other_unknown(
        self, serve, connect, draw, versions
    ):
        logits = tiny.logits(versions["model"][0][1], PROMPT)[-1]
        raw = draw(connect(serve(), top_k=3, stale_samples=True), 1)
        processed = draw(connect(serve(**PROCESSED), top_k=3), 1)
        (token,), best = raw.sampled_ids, logits.topk(3)
        assert token in best.indices
        tiny.close(raw.full_logprobs[0], logits.log_softmax(-1)[token])
        tiny.close(processed.logprobs[0], logits[token] - best.values.logsumexp(-1))
        assert math.isnan(raw.logprobs[0])
        assert math.isnan(processed.full_logprobs[0])

    @pytest.mark.parametrize(
        ("flags", "settings", "remedy"),
        [
            ({}, {"temperature": 0.7}, "--logprobs-mode processed_logprobs"),
            ({"logprobs_mode": "raw_logits"}, {}, "--logprobs-mode processed_logprobs"),
            (PROCESSED, {"top_p": 0.9, "stale_samples": True}, "--logprobs-mode raw_logprobs"),
            (PROCESSED, {"top_k": 5, "stale_samples": True, "temperature": 0.7}, "Remove top_k"),
            (PROCESSED, {"temperature": 0.001}, "from 0.01 to 2"),
            ({"dev_mode": False}, {}, "VLLM_SERVER_DEV_MODE=1"),
            ({"runtime_lora": False}, {}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ],
    )
    def test_a_server_that_cannot_give_what_the_run_needs_is_refused(
        self, flags, settings, remedy, serve, connect
    ):
        with pytest.raises(gw.OptionError, match=remedy):
            connect(serve(**flags), "adapter", **settings)

    def test_the_servers_own_length_limit_cuts_no_turn(self, serve, connect, draw, versions):
        turn = draw(connect(serve(override_max_new_tokens=2)), 5)
        assert len(turn.sampled_ids) == 5
        tiny.close(turn.logprobs, tiny.logprobs(versions["model"][0][1], PROMPT, turn.sampled_ids))

    def test_a_restart_in_the_middle_of_a_load_is_noticed(self, serve, connect):
        server = serve()
        server.faults["/reset_prefix_cache"] = [server.restart]
        with pytest.raises(gw.TrainingError, match="has restarted"):
            connect(server)
