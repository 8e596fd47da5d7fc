"""Loading from a stand-in for the Hugging Face hub, which runs on this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file, save

from jaxops.models import Dinov2, Dinov3, Sam2, Swin
from tests.support import assert_close

NAME = "someone/model"


class Hub(HTTPServer):
    """`branches` holds each one's files, and `refusal` a status with its headers."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.branches, self.refusal, self.fetched = {}, None, []


def sha(data):
    return hashlib.sha1(data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        if self.server.refusal:
            return *self.server.refusal, b""
        *_, revision, file = self.path.split("/")
        for branch, files in self.server.branches.items():
            if revision in (branch, commit := sha(branch.encode())):
                headers = {"X-Repo-Commit": commit}
                if file not in files:
                    return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
                return 200, headers | {"ETag": sha(files[file])}, files[file]
        return 404, {"X-Error-Code": "RevisionNotFound"}, b""

    def do_HEAD(self):
        status, headers, body = self.answer()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.server.fetched.append(self.path.rpartition("/")[2])
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("time.sleep", lambda _: None)  # The hub's client waits and tries again.
        yield server
        server.shutdown()


@pytest.fixture
def files(small_checkpoint):
    return {path.name: path.read_bytes() for path in small_checkpoint.iterdir()}


def test_a_revision_with_sharded_weights(hub, files, small_checkpoint, monkeypatch):
    tensors = load_file(small_checkpoint / "model.safetensors")
    places = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    shards = {
        file: save({name: x for name, x in tensors.items() if places[name] == file})
        for file in set(places.values())
    }
    index = {"model.safetensors.index.json": json.dumps({"weight_map": places}).encode()}
    config = {"config.json": files["config.json"]}
    hub.branches = {"main": config, "v2": config | index | shards}
    want = Sam2.from_pretrained(small_checkpoint)
    assert_close(Sam2.from_pretrained(NAME, revision="v2"), want, 0)
    with pytest.raises(FileNotFoundError, match=rf"{NAME} has no model\.safetensors"):
        Sam2.from_pretrained(NAME)
    with pytest.raises(OSError, match="Revision Not Found"):
        Sam2.from_pretrained(NAME, revision="v3")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_close(Sam2.from_pretrained(NAME, revision="v2"), want, 0)


@pytest.mark.parametrize(
    ("status", "headers", "cause"),
    [
        (401, {"X-Error-Code": "GatedRepo"}, "Cannot access gated repo"),
        (404, {"X-Error-Code": "RepoNotFound"}, "Repository Not Found"),
        (429, {}, "429 Too Many Requests"),
        (503, {}, "503 Service Unavailable"),
    ],
)
def test_an_error_keeps_its_cause(hub, status, headers, cause):
    hub.refusal = status, headers
    with pytest.raises(OSError, match=f"could not be fetched from the hub: .*{cause}") as error:
        Sam2.from_pretrained(NAME)
    assert "\n" not in str(error.value) and "connection" not in str(error.value)


@pytest.mark.parametrize(
    ("model", "config", "message"),
    [
        (Sam2, {"model_type": "swin"}, "not SAM 2"),
        (Sam2, {"model_type": "sam2_video", "num_maskmem": 5}, "num_maskmem to 5"),
        (Swin, {"model_type": "swin", "use_absolute_embeddings": True}, "use_absolute_embeddings"),
        (Swin, {"model_type": "swin", "window_size": "wide"}, "window_size to 'wide'"),
        (Dinov2, {"model_type": "dinov2", "hidden_act": "mish"}, "hidden_act to 'mish'"),
        (Dinov3, {"model_type": "dinov3_convnext"}, "not a DINOv3 ViT"),
        (Dinov3, {"model_type": "dinov3_vit", "num_attention_heads": 64}, "multiple of 4"),
        (Dinov2, {"model_type": "dinov2", "num_attention_heads": 7}, "7"),
    ],
)
def test_a_configuration_is_refused_before_the_weights_come(hub, files, model, config, message):
    hub.branches["main"] = files | {"config.json": json.dumps(config).encode()}
    with pytest.raises(ValueError, match=message):
        model.from_pretrained(NAME)
    assert "model.safetensors" not in hub.fetched
