import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from binac_fast.engine.budgets import GIB, RESERVE, plan_budgets
from binac_fast.errors import UserError
from binac_fast.model import families, loading
from binac_fast.model.families import describe
from binac_fast.model.loading import Pretrained, locate
from binac_fast.model.runtime import Runtime
from tests.tiny import CONVERSATIONS, load_base, make_engine, relative_error, sample, twin_logp

CPU = Runtime.on("cpu", dtype="float32")


@pytest.fixture
def copied(tiny_model, tmp_path):
    def copy(family="llama", **changes):
        folder = shutil.copytree(tiny_model(family), tmp_path / "model")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))
        return folder

    return copy


def test_a_folder_outranks_an_alias_only_if_it_holds_weights(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gemma-2b").mkdir()
    assert locate("gemma-2b") == "google/gemma-2b"
    shutil.copytree(tiny_model(), "gemma-2b", dirs_exist_ok=True)
    assert locate("gemma-2b") == str(tmp_path / "gemma-2b")


def test_aliases():
    assert locate("gemma-2b") == "google/gemma-2b"
    assert locate("smollm2-135m") == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert (locate("qwen3.5-0.8b"), locate("gemma-4-E2B-it")) == ("Qwen/Qwen3.5-0.8B", "google/gemma-4-E2B-it")
    assert locate("Llama-3.2-1B") == "meta-llama/Llama-3.2-1B-Instruct"
    with pytest.raises(UserError, match=r"'gemma2b' is no folder, Hub id or alias.*gemma-2b"):
        locate("gemma2b")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "architecture 'gpt2' is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "relu"}, "activation 'relu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "RoPE type 'dynamic'"),
        ({"is_causal": False}, "is_causal"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}, "per_layer_config"),
        ({"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}, "layer_types"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ({"attention_bias": True}, r"lack .*_proj\.bias"),
        ({"intermediate_size": 100}, r"gate_proj.weight has shape \(96, 64\)"),
        ({"num_hidden_layers": 3}, "weights lack model.layers.2"),
    ],
)
def test_what_the_packed_decoder_cannot_run_is_refused_by_name(copied, changes, message):
    with pytest.raises(UserError, match=message):
        Pretrained(str(copied(**changes)), "packed").decoder(CPU)


def test_a_setting_that_the_packed_decoder_does_not_know_takes_the_general_one(copied, monkeypatch):
    folder = copied(pretraining_tp=2, a_key_that_transformers_ignores=True)
    Pretrained(str(folder))
    monkeypatch.setattr(families.FAMILIES["llama"], "settings", ())
    with pytest.raises(UserError, match="sets pretraining_tp"):
        Pretrained(str(folder), "packed")
    assert "general" in (choice := Pretrained(str(folder)).choice) and "sets pretraining_tp" in choice


def test_a_bias_that_the_config_does_not_declare_is_refused(copied):
    with pytest.raises(UserError, match=r"hold .*_proj\.bias"):
        Pretrained(str(copied("qwen2", model_type="llama", layer_types=None))).decoder(CPU)


@pytest.mark.parametrize("head", ["own", "equal", "only"])
def test_a_tied_models_stored_head_is_read_as_transformers_reads_it(copied, head):
    path = copied("qwen2") / "model.safetensors"
    tensors = load_file(path)
    embedding = tensors.pop(loading.EMBEDDING) if head == "only" else tensors[loading.EMBEDDING]
    tensors[loading.HEAD] = embedding.flip(0) if head == "own" else embedding.clone()
    save_file(tensors, path, {"format": "pt"})
    engine = make_engine(path.parent, "all", dtype="float32")
    (reply,) = sample(engine, CONVERSATIONS[:1], None, 8, 1.0)
    assert relative_error(reply.logp, twin_logp(load_base(path.parent), reply)) < 1e-5
    assert engine.decoder.spec.tied == (head != "own")


def test_missing_and_damaged_weights_are_named(copied):
    weights = copied() / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(UserError, match=r"cannot read .*model\.safetensors"):
        Pretrained(str(weights.parent)).decoder(CPU)
    weights.unlink()
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        Pretrained(str(weights.parent)).decoder(CPU)


def test_gemmas_gelu_means_the_tanh_form(copied):
    assert Pretrained(str(copied("gemma", hidden_act="gelu"))).spec.activation == "gelu_tanh"


def test_a_transformers_gemma_that_runs_the_exact_gelu_is_given_the_tanh_form(tiny_model):
    model, ids = load_base(tiny_model("gemma")), torch.arange(9)[None]
    expected = model(ids).logits
    model.config.hidden_act = "gelu"  # as transformers 5.17 leaves it
    for layer in model.model.layers:
        layer.mlp.act_fn = torch.nn.GELU()
    assert not torch.equal(model(ids).logits, expected)
    families.match_activation(model)
    assert torch.equal(model(ids).logits, expected)


def test_sharded_bf16_weights_widen_exactly(copied):
    folder = copied("gemma2")
    model = load_base(folder).bfloat16()
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="60KB")
    assert (folder / "model.safetensors.index.json").exists()
    (reply,) = sample(make_engine(folder, "all", dtype="float32"), CONVERSATIONS[:1], None, 8, 1.0)
    assert relative_error(reply.logp, twin_logp(load_base(folder), reply)) < 1e-5


def test_weights_that_are_not_finite_stop_the_sampler(copied):
    path = copied() / "model.safetensors"
    tensors = load_file(path)
    tensors["model.norm.weight"][0] = torch.nan
    save_file(tensors, path)
    with pytest.raises(UserError, match="not finite"):
        sample(make_engine(path.parent, "all"), CONVERSATIONS, "actor", 3, 1.0)


def test_published_configs_are_understood(public_data):
    specs = {folder.name: Pretrained(str(folder)).spec for folder in (public_data / "model_configs").iterdir()}
    assert specs["gemma-2b"].weight_bytes(CPU) / 4 == pytest.approx(2.506e9, rel=1e-3)
    assert specs["gemma-2-2b-it"].windows[:3] == (4096, None, 4096)
    assert (specs["gemma-2-2b-it"].attention_softcap, specs["gemma-2-2b-it"].logit_softcap) == (50, 30)
    assert len(set(specs["gemma-3-1b-it"].ropes)) == 2


def test_newer_published_configs_take_their_decoders(public_data):
    names = "Qwen3.5-4B", "gemma-4-E2B-it", "Qwen3-30B-A3B"
    qwen, gemma, experts = models = [Pretrained(str(public_data / "newer_configs" / name)) for name in names]
    assert [model.kind for model in models] == ["packed", "general", "general"]
    assert (len(qwen.spec.recurrent), len(qwen.spec.attentions), qwen.spec.rotary_size) == (24, 8, 64)
    assert {(shape.head_size, shape.window, shape.scale) for shape in gemma.spec.attentions} == {
        (256, 512, 1),
        (512, None, 1),
    }
    pools = [site.pool for site in gemma.spec.survey.sites.values()]
    assert pools == [*range(15), *[13, 13, 13, 13, 14] * 4] and gemma.spec.logit_softcap == 30
    assert experts.spec.parameters == pytest.approx(30.53e9, rel=1e-3)
    assert list(experts.spec.layer_packings[0]) == [f"self_attn.{name}_proj" for name in "qkvo"]


def test_budgets_follow_the_free_memory_and_refuse_what_cannot_fit():
    from transformers import GemmaConfig

    sizes = {"hidden_size": 2048, "intermediate_size": 16384, "num_attention_heads": 8, "num_key_value_heads": 1}
    spec, gpu = describe(GemmaConfig(num_hidden_layers=18, **sizes)), Runtime.on("cuda")
    roomy, card, small = (plan_budgets(spec, gpu, free * GIB, 2400) for free in (70, 17, 5))
    assert roomy.micro_batch_tokens >= card.micro_batch_tokens > 2400 > small.micro_batch_tokens
    assert 0.8 * 256 * 2400 < roomy.cache_tokens <= 256 * 2400  # a full batch, and no more
    assert card.cache_tokens * 18 * 2 * 256 * 2 <= (17 * GIB - RESERVE) / 3
    with pytest.raises(UserError, match="cannot hold a KV cache"):
        plan_budgets(spec, gpu, GIB, 8000)
    with pytest.raises(UserError, match="--cache-tokens 100 is less than the longest conversation"):
        plan_budgets(spec, gpu, 70 * GIB, 2400, cache_tokens=100)
