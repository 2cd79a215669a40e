"""Loading from a mock hub on loopback: private and gated repositories, outages, and what is downloaded."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from modeling import ModelingError
from tests.support.adapters import save_adapter
from tests.support.agreement import assert_close
from tests.support.quantised import FP8, configure
from tests.support.setups import load
from tests.support.tiny import tokens

COMMIT, TOKEN, PROMPT = "a" * 40, "hf_made_up", tokens(7, 0)


class Handler(BaseHTTPRequestHandler):
    """Serves the folders under `server.root`. `server.faults` maps "api" and "files" to what they answer instead."""

    def do_GET(self):
        hub, parts = self.server, self.path.partition("?")[0].strip("/").split("/")
        hub.requests.append(self.path)
        kind, parts = ("api", parts[2:]) if parts[0] == "api" else ("files", parts)
        folder, fault = hub.root.joinpath(*parts[:2]), hub.faults.get(kind)
        if fault == "stall":
            hub.closing.wait()
        elif fault == "gate":
            self.answer(403, code="GatedRepo")
        elif fault:
            self.answer(fault)
        elif self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.answer(401, code="RepoNotFound")
        elif parts[3:] and parts[3] not in (hub.branch, COMMIT):
            self.answer(404, code="RevisionNotFound")
        elif kind == "api":
            files = [{"rfilename": str(path.relative_to(folder))} for path in folder.rglob("*") if path.is_file()]
            self.answer(200, json.dumps({"id": "/".join(parts[:2]), "sha": COMMIT, "siblings": files}).encode())
        elif (path := folder.joinpath(*parts[4:])).is_file():
            self.answer(200, path.read_bytes())
        else:
            self.answer(404, code="EntryNotFound")

    do_HEAD = do_GET

    def answer(self, status, body=b"", code=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT}
        for name, value in (headers | {"X-Error-Code": code}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    """Holds the private model me/model. `hub.load` gives the token and a cache of its own."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.faults, server.requests, server.closing = tmp_path / "hub", {}, [], threading.Event()
    server.branch, server.options = "main", {"token": TOKEN, "cache_dir": tmp_path / "cache"}
    server.model = shutil.copytree(llama.folder, server.root / "me" / "model")
    server.load = lambda **options: load("me/model", **server.options | options)
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "default"))
    monkeypatch.setattr("huggingface_hub.utils._headers.get_token", lambda: None)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()
    assert not (tmp_path / "default").exists()


def assert_is(lm, tiny):
    assert_close(lm(torch.tensor([PROMPT])).logits[0], tiny.logits(PROMPT))


def add_tokenizer(folder):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a")))
    tokenizer.chat_template = {"default": "plain", "tool_use": "with tools"}
    tokenizer.save_pretrained(folder)
    return tokenizer.chat_template


def test_hub_options_reach_adapters_and_new_weights(hub, llama):
    adapted = save_adapter(llama.folder, hub.root / "me" / "adapter")
    for options in ({}, {"local_files_only": True}):
        hub.requests.clear()
        with hub.load(**options) as lm:
            lm.update_weights("me/model")
            with pytest.warns(UserWarning, match="was trained on"):
                lm.load_adapter("me/adapter")
            assert_is(lm, adapted)
        assert bool(hub.requests) != bool(options)


def test_adapters_drafters_and_new_weights_have_revisions_of_their_own(hub, llama):
    adapted, hub.branch = save_adapter(llama.folder, hub.root / "me" / "adapters" / "best"), "v2"
    with pytest.raises(ModelingError, match="Revision Not Found"):
        load(llama.folder, speculate="me/model", **hub.options)
    with load(llama.folder, speculate="me/model", draft_revision="v2", draft_tokens=2, **hub.options) as lm:
        lm.complete([PROMPT], max_new_tokens=6, ignore_eos=True)
        assert lm.stats.accepted_tokens
        with pytest.raises(ModelingError, match="Revision Not Found"):
            lm.update_weights("me/model")
        lm.update_weights("me/model", revision="v2")
        lm.load_adapter("me/adapters", revision="v2", subfolder="best")
        assert_is(lm, adapted)
        with pytest.raises(ModelingError, match="not to tensors"):
            lm.update_weights(lm.model.state_dict(), revision="v2")
    with pytest.raises(ModelingError, match="draft_revision needs"):
        load(llama.folder, speculate="suffix", draft_revision="v2")


def test_a_revision_has_its_extra_chat_templates_and_may_have_a_stale_index(hub, llama):
    templates, hub.branch = add_tokenizer(hub.model), "v2"
    (hub.model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "gone.safetensors"}}))
    with hub.load(revision="v2") as lm:
        assert lm.tokenizer.chat_template == templates
        assert_is(lm, llama)
    with pytest.raises(ModelingError, match="Revision Not Found"):
        hub.load()


def test_an_index_may_list_further_shards_beside_model_safetensors(hub, llama):
    tensors = load_file(llama.folder / "model.safetensors")
    weight_map = dict.fromkeys(tensors, "model.safetensors") | {"lm_head.weight": "model_head.safetensors"}
    save_file({"lm_head.weight": tensors.pop("lm_head.weight")}, hub.model / "model_head.safetensors")
    save_file(tensors, hub.model / "model.safetensors")
    (hub.model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_is(hub.load(), llama)


@pytest.mark.parametrize("faults", [{"files": "gate"}, {"api": 503, "files": 503}, {"api": "stall"}], ids=str)
def test_a_cached_model_loads_without_the_hub(faults, hub, llama, monkeypatch):
    hub.load().close()
    hub.faults = faults
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.3)
    with hub.load() as lm:
        assert_is(lm, llama)


@pytest.mark.parametrize("cached", ["README.md", "config.json"])
@pytest.mark.parametrize(("faults", "cause"), [({"files": "gate"}, "gated"), ({"api": 503, "files": 503}, "503")])
def test_a_partial_cache_does_not_hide_the_cause(faults, cause, cached, hub):
    (hub.model / "README.md").write_text("A model.")
    hf_hub_download("me/model", cached, **hub.options)
    hub.faults = faults
    with pytest.raises(ModelingError, match=cause):
        hub.load()


def test_a_cache_without_the_tokenizer_does_not_hide_the_cause(hub):
    for file in ("config.json", "model.safetensors"):
        hf_hub_download("me/model", file, **hub.options)
    hub.faults = {"files": "gate"}
    with pytest.warns(UserWarning, match="has no tokenizer.*gated"):
        hub.load().close()


def test_files_are_asked_for_by_name_when_only_the_listing_fails(hub, llama):
    add_tokenizer(hub.model)
    hub.faults = {"api": 503}
    with pytest.warns(UserWarning, match="additional_chat_templates"), hub.load() as lm:
        assert lm.tokenizer is not None
        assert_is(lm, llama)


@pytest.mark.parametrize(
    "settings",
    [
        FP8 | {"moe_quant_algo": "NVFP4"},
        {"quant_algo": "FP8", "config_groups": {"a": {"moe_quant_algo": "NVFP4"}}},
        {"quant_algo": "FP8", "config_groups": {"a": {"weights": {"moe_quant_algo": "NVFP4"}}}},
    ],
)
def test_an_unknown_quantisation_key_is_refused_before_the_weights_are_downloaded(settings, hub):
    configure(hub.model, quantization_config=settings)
    with pytest.raises(ModelingError, match="moe_quant_algo"):
        hub.load()
    assert not any("safetensors" in request for request in hub.requests)


def test_a_plain_model_may_have_a_leftover_declaration_of_modelopt(hub, llama):
    (hub.model / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    with hub.load() as lm:
        assert "quantised" not in lm.explain()
        assert_is(lm, llama)


def test_an_unknown_algorithm_of_modelopt_is_refused_before_the_weights_are_downloaded(hub):
    (hub.model / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W4A8_AWQ"}}))
    shard = (hub.model / "model.safetensors").rename(hub.model / "model-00001-of-00001.safetensors").name
    (hub.model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a.weight_scale": shard}}))
    with pytest.raises(ModelingError, match=r"hf_quant_config\.json.*W4A8_AWQ"):
        hub.load()
    assert not any(shard in request for request in hub.requests)
