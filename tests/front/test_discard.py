"""The option `discard`, and logits that are returned."""

import collections
import dataclasses
import pickle
import types

import pytest
import torch

import fxfuse
from fxfuse.device.meters import peak_bytes
from tests.integration.compare import watching_compiles
from tests.passes.harness import assert_close

Pair = collections.namedtuple("Pair", "loss logits")
Frozen = dataclasses.make_dataclass("Frozen", Pair._fields, frozen=True)
CONTAINERS = {
    "dict": dict,
    "ordered": collections.OrderedDict,
    "subclass": type("Outputs", (dict,), {}),
    "named": Pair,
    "dataclass": Frozen,
    "object": types.SimpleNamespace,
    "tuple": lambda **outputs: tuple(outputs.values()),
}


def giving(container):
    def model(x, y):
        logits = x @ y.T
        return container(loss=logits.logsumexp(-1).mean(), logits=logits)

    return model


def values(outputs):
    return list(
        outputs if isinstance(outputs, tuple) else (getattr(outputs, "__dict__", None) or outputs).values()
    )


@pytest.mark.parametrize("given", [("logits",), " Logits ", 1, [-1], "1"])
@pytest.mark.parametrize("name", CONTAINERS)
def test_an_output_comes_back_as_none(name, given):
    model, inputs = giving(CONTAINERS[name]), (torch.randn(9, 2), torch.randn(11, 2))
    fast = fxfuse.optimize(model, lower="eager", discard=given)
    if name == "tuple" and "ogits" in str(given):
        with pytest.raises(ValueError, match="whose outputs have no names"):
            fast(*inputs)
        return
    got, want = fast(*inputs), model(*inputs)
    assert type(got) is type(want) and values(got)[1] is None
    assert_close(values(got)[0], values(want)[0])


@pytest.mark.parametrize("name", ["dict", "named", "dataclass", "tuple"])
def test_what_is_discarded_is_not_built(name):
    inputs = torch.empty(2, 8192, 64, device="meta").unbind()
    report = fxfuse.explain(giving(CONTAINERS[name]), inputs, discard=1, target="cpu")
    assert [x.kind for x in report.rewrites] == ["stream"] and not report.graph_breaks
    assert max(step.bytes for step in report.graphs[0].after.steps if step.role != "input") < 2**20


def test_bad_names_and_ways_in():
    model, inputs = giving(dict), (torch.randn(9, 2), torch.randn(11, 2))
    with pytest.raises(ValueError, match=r"discard names 'logit', but .* has 'loss', 'logits'"):
        fxfuse.optimize(model, lower="eager", discard="logit")(*inputs)
    with pytest.raises(ValueError, match="position 2"):
        fxfuse.optimize(model, lower="eager", discard=2)(*inputs)
    with pytest.raises(ValueError, match="returns a Tensor"):
        fxfuse.optimize(torch.sin, lower="eager", discard="logits")(inputs[0])
    for bad in (True, [1.5], [""]):
        with pytest.raises(ValueError, match="names or positions"):
            fxfuse.optimize(model, discard=bad)
    with pytest.raises(ValueError, match=r"give discard to fxfuse\.optimize"):
        fxfuse.Backend(discard="logits")


def test_a_dict_that_the_model_keeps_is_not_changed():
    kept = {"logits": torch.ones(2)}
    assert fxfuse.optimize(lambda x: kept, lower="eager", discard="logits")(torch.ones(1)) == {"logits": None}
    assert kept["logits"] is not None


WORDS, LENGTH = 4096, 2048
LOGITS_BYTES = WORDS * LENGTH * 4


def language_model(words=WORDS, **settings):
    transformers = pytest.importorskip("transformers")
    config = transformers.Gemma3TextConfig(
        vocab_size=words, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1,
        num_key_value_heads=1, head_dim=16, use_cache=False, **settings,
    )  # fmt: skip
    return transformers.Gemma3ForCausalLM(config)


def test_a_model_of_transformers_keeps_its_output_class_through_a_pickle():
    model, ids = language_model(211), torch.randint(211, (2, 9))
    fast = pickle.loads(pickle.dumps(fxfuse.optimize(model, lower="eager", force=True, discard=("logits",))))
    with watching_compiles() as compiles:
        got, want = fast(ids, labels=ids), model(ids, labels=ids)
    assert (
        type(got) is type(want) and got.logits is got["logits"] is got[1] is None and "stream" in compiles[0]
    )
    assert_close(got.loss, want.loss)


@pytest.mark.slow
def test_returned_logits_are_built_once_and_keep_their_gradient():
    model, ids = language_model(final_logit_softcapping=30.0), torch.randint(WORDS, (32, LENGTH // 32))
    fast, weights = fxfuse.optimize(model, memory_budget="4MiB"), list(model.parameters())

    def step(net, also_logits=False):
        out = net(ids, labels=ids)
        loss = out.loss + out.logits[:, 0].square().mean() if also_logits else out.loss
        return out.loss, out.logits, *torch.autograd.grad(loss, weights)

    for also_logits in (False, True):
        for mine, theirs in zip(step(fast, also_logits), step(model, also_logits), strict=True):
            assert_close(mine, theirs, 1e-3)
    assert peak_bytes(lambda: step(fast), torch.device("cpu")) < 1.4 * LOGITS_BYTES
    fast(ids, labels=ids).logits.div_(2)  # it is the caller's to write


@pytest.mark.slow
def test_a_trainer_with_lora(tmp_path):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(WORDS, (128, 64))]

    def trained(wrap):
        torch.manual_seed(0)
        lora = peft.LoraConfig(
            target_modules=["q_proj", "lm_head"], task_type="CAUSAL_LM", init_lora_weights=False
        )
        model = peft.get_peft_model(language_model(tie_word_embeddings=False), lora)
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=32, per_device_eval_batch_size=32, max_steps=2, optim="sgd",
            gradient_accumulation_steps=2, learning_rate=1.0, use_cpu=True, report_to=[], disable_tqdm=True,
        )  # fmt: skip
        trainer = transformers.Trainer(wrap(model), arguments, train_dataset=data, eval_dataset=data[:32])
        trainer.train()
        peak = peak_bytes(
            lambda: trainer.model(**transformers.default_data_collator(data[:32])).loss.backward(),
            torch.device("cpu"),
        )
        return peak, [
            torch.tensor(trainer.evaluate()["eval_loss"]),
            *(x for x in model.parameters() if x.requires_grad),
        ]

    _, want = trained(lambda model: model)
    peak, got = trained(
        lambda model: fxfuse.optimize(model, lower="eager", discard=("logits",), memory_budget="2MiB")
    )
    torch.testing.assert_close(got, want)
    assert peak < LOGITS_BYTES / 2


def test_a_dataclass_is_not_built_again():
    @dataclasses.dataclass
    class Outputs:
        logits: torch.Tensor
        top: torch.Tensor = dataclasses.field(init=False)

        def __post_init__(self):
            self.top = self.logits.max()

    got = fxfuse.optimize(lambda x: Outputs(x + 1), lower="eager", discard="logits")(torch.ones(2))
    assert got.logits is None and got.top == 2
