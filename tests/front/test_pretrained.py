"""Models of transformers on the command line, from saved configs."""

import json
import sys
from pathlib import Path

import pytest
import torch

from fxfuse.cli import main
from fxfuse.cli.inputs import make_inputs, parse_input
from fxfuse.cli.pretrained import build_pretrained, pretrained_source
from fxfuse.cli.pretrained_inputs import complete_inputs

hub = pytest.importorskip("huggingface_hub")
pytest.importorskip("transformers")

TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = {"model_type": "llama", **TINY, "vocab_size": 128_000, "max_position_embeddings": 8192}
BERT = {"model_type": "bert", **TINY, "vocab_size": 9, "max_position_embeddings": 16}
WHISPER = {
    "model_type": "whisper", "d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 9,
    "encoder_ffn_dim": 4, "decoder_ffn_dim": 4, "max_source_positions": 8, "max_target_positions": 6,
    "pad_token_id": 0,
}  # fmt: skip


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))


def saved(settings):
    config = Path("my model", "config.json")
    config.parent.mkdir()
    config.write_text(settings if isinstance(settings, str) else json.dumps(settings))
    return config


def test_one_line_explains_a_training_step_of_a_model_on_the_hub(capsys, monkeypatch):
    files = {("org/name", "config.json"): saved(LLAMA | {"torch_dtype": "bfloat16"})}
    monkeypatch.setattr(hub, "hf_hub_download", lambda *wanted: files[wanted])
    assert main(["explain", "hf:org/name", "--backward", "--discard", "logits", "--format", "json"]) == 0
    out, err = capsys.readouterr()
    report = json.loads(out)
    assert "LlamaForCausalLM in bf16" in err and '"labels=int64[1,4096]"' in err
    assert "stream" in [x["kind"] for x in report["rewrites"]] and report["stopped_at"] is None


@pytest.mark.parametrize(
    ("settings", "typed", "expected"),
    [
        (BERT, [], "input_ids=int64[8,16] labels=int64[8,16]"),
        (BERT | {"architectures": ["BertForSequenceClassification"]}, ["int64[2,5]"], "labels=int64[2]"),
        (BERT | {"architectures": ["BertForQuestionAnswering"]}, [], "end_positions=int64[8]"),
        (BERT | {"model_type": "roberta", "max_position_embeddings": 130}, [], "input_ids=int64[8,128]"),
        (LLAMA | {"vocab_size": 9}, ["attention_mask=int64[2,3]"], "labels=int64[2,3] use_cache=False"),
        ({"model_type": "vit", **TINY, "image_size": 32}, [], "pixel_values=fp32[8,3,32,32] labels=int64[8]"),
        (WHISPER, [], "input_features=fp32[8,80,16] decoder_input_ids=int64[8,6] labels=int64[8,6]"),
    ],
)
def test_the_inputs_and_labels_suit_the_model(settings, typed, expected):
    cpu = torch.device("cpu")
    model = build_pretrained(saved(settings), None, cpu)
    inputs = complete_inputs(model, [parse_input(x) for x in typed], backward=True)
    assert expected in " ".join(f"{name}={value}" for name, value in inputs.items())
    assert model(**make_inputs(inputs.items(), cpu)[1]).loss.requires_grad


def test_a_model_is_built_on_meta_in_the_given_dtype_and_fetches_no_kernel():
    config = saved(LLAMA | {"dtype": "bfloat16", "attn_implementation": "some-org/some-kernel"})
    model = build_pretrained(config, torch.float16, torch.device("meta"))
    assert {(x.dtype, x.is_meta) for x in model.parameters()} == {(torch.float16, True)}
    assert model.config._attn_implementation == "sdpa"


def test_a_model_as_people_name_it():
    config = saved(LLAMA)
    on_hub = ["hf:org/Name", " HF: org/Name/ ", "hf://org/Name", "https://huggingface.co/org/Name/tree/main"]
    assert set(map(pretrained_source, on_hub)) == {"org/Name"}
    assert set(map(pretrained_source, ["my model", "./my model/", str(config), "hf:my model"])) == {config}
    assert pretrained_source("hf:build") == "build"
    Path("hf.py").touch()
    assert pretrained_source("hf:build") is None and pretrained_source("model.py:json") is None


REMOTE = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}, "architectures": ["OwnModel"]}


@pytest.mark.parametrize(
    ("settings", "words", "cause"),
    [
        ({"model_type": "own", **REMOTE}, ["my model"], "remote code"),
        (LLAMA | REMOTE, ["my model"], "remote code"),
        ({"model_type": "own"}, ["my model"], "does not know the model_type 'own'"),
        ([], ["my model"], "no model_type"),
        ("{oops", ["my model"], "not valid JSON"),
        (LLAMA, ["."], "no file 'config.json'"),
        (LLAMA, ["my model", "-i", "3"], "input_ids must be a tensor"),
        (LLAMA, ["my model", "-i", "int64[1,2]", "-i", "input_ids=int64[1,2]"], "input_ids twice"),
        (LLAMA, ["my model", "-o", "my model/config.json"], "overwrite the model"),
        (LLAMA, ["hf:org/name"], "check the network"),
        (LLAMA, ["hf:a/b/c"], "write hf:ORG/NAME"),
        (LLAMA, ["org/name"], "hf:ORG/NAME"),
    ],
)
def test_a_mistake_gives_one_line_that_names_the_cause(capsys, settings, words, cause):
    saved(settings).with_name("own.py").write_text("open('ran', 'w')")
    assert main(["explain", *words]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not Path("ran").exists()


@pytest.mark.parametrize(
    ("kind", "cause"), [("RepositoryNotFound", "not on the Hub"), ("GatedRepo", "gated")]
)
def test_a_refusal_of_the_hub_is_put_plainly(capsys, monkeypatch, kind, cause):
    def refuse(*_):
        error = getattr(hub.errors, f"{kind}Error")
        raise error.__new__(error)  # its constructor wants a response

    monkeypatch.setattr(hub, "hf_hub_download", refuse)
    assert main(["explain", "hf:org/name"]) == 1
    assert cause in capsys.readouterr().err


def test_without_transformers_it_says_what_to_install(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["explain", "hf:org/name"]) == 1
    assert "pip install transformers" in capsys.readouterr().err
