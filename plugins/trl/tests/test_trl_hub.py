"""`push_to_hub`, through the real client, against a stand-in for the Hub on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
import tiny
import torch
import transformers

import graftwork as gw


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files = self.server.folder.iterdir()
        self.answer([{"type": "file", "path": f.name, "size": 1, "oid": "0"} for f in files])

    def do_POST(self):
        body, reply = self.rfile.read(int(self.headers["Content-Length"])), {}
        home = f"http://127.0.0.1:{self.server.server_port}/someone/mine"
        if self.headers["Authorization"] != "Bearer secret":
            return self.answer({}, 401)
        if "/preupload/" in self.path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            reply = {"files": [{"path": f["path"], **plain} for f in json.loads(body)["files"]]}
        for entry in map(json.loads, body.splitlines() if "/commit/" in self.path else ()):
            file = self.server.folder / entry["value"].get("path", "")
            if entry["key"] == "file":
                file.write_bytes(base64.b64decode(entry["value"]["content"]))
            elif entry["key"] == "deletedFile":
                file.unlink()
        return self.answer(
            {"url": home, "commitUrl": f"{home}/commit/0", "commitOid": "0", **reply}
        )

    def answer(self, reply, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), Hub)
    server.folder = tmp_path / "hub"
    server.folder.mkdir()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server.folder
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("during_training", [False, True])
def test_the_model_arrives_and_an_earlier_one_leaves(trainer, hub, during_training):
    if "sft" not in {plugin.name for plugin in gw.plugins()}:
        pytest.skip("needs sft")
    (hub / "adapter_config.json").write_text("{}")
    config = {"max_steps": 1, "hub_token": "secret", "push_to_hub": during_training}
    made = trainer("SFT", [{"prompt": "q", "completion": "yes"}], config)
    made.train()
    with pytest.raises(gw.TrainingError, match="The model is in"):
        made.push_to_hub(token="wrong")
    made.push_to_hub(dataset_name="rows")
    assert made.hub_model_id == "someone/mine"
    assert not (hub / "adapter_config.json").exists()
    pushed = transformers.AutoModelForCausalLM.from_pretrained(hub)
    assert torch.equal(tiny.weights(pushed), tiny.weights(made.model))
