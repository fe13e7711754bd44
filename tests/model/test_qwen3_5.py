"""Dense Qwen3.5 on the packed decoder. tests/engine compares its log-probs and gradients with transformers + PEFT."""

import pytest
import torch

from binac_fast import load_peft
from binac_fast.errors import UserError
from binac_fast.model.families import ModelSpec
from binac_fast.model.loading import Pretrained
from binac_fast.model.lora import Adapter
from binac_fast.model.runtime import Runtime
from binac_fast.runs.export import StoredAdapter, export_adapter
from binac_kernels import pack_forest
from tests.model.test_families import base_error, changed
from tests.tiny import CONVERSATIONS, make_engine, relative_error, sample, save_model

MIB = 1 << 20


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize(("family", "scope"), [("qwen3_5", "all"), ("qwen3_5_text", "reply")])
@torch.no_grad()
def test_an_exported_adapter_gives_the_same_greedy_replies_in_peft(tiny_model, tmp_path, family, scope):
    engine = make_engine(tiny_model(family), scope, dtype="float32")
    export_adapter(tmp_path, engine.adapters["actor"], scope, engine.chat, "base")
    twin = load_peft(tiny_model(family), tmp_path)
    for reply in sample(engine, CONVERSATIONS[2:4], "actor", 20, 0.0):
        ids = torch.tensor([[*reply.context.ids, *reply.ids]])
        assert twin(input_ids=ids).logits[0, len(reply.context.ids) - 1 : -1].argmax(1).tolist() == list(reply.ids)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_text"])
@torch.no_grad()
def test_its_adapter_opens_under_the_general_decoder(tiny_model, tmp_path, family):
    engine, runtime = make_engine(tiny_model(family), "all", dtype="float32"), Runtime.on("cpu", dtype="float32")
    export_adapter(tmp_path, engine.adapters["actor"], "all", engine.chat, "base")
    general = Pretrained(str(tiny_model(family)), "general").decoder(runtime)
    StoredAdapter(tmp_path).load_into(opened := Adapter(general.spec, runtime, rank=4, alpha=6))
    forest = pack_forest([range(10, 40), [*range(10, 30), 7, 8]])
    nodes = torch.arange(len(forest))

    def hidden(decoder, adapter):
        return decoder.hidden_states(forest, nodes >= 0, nodes, decoder.kv_pools(1), adapter, nodes)

    ours = hidden(engine.decoder, engine.adapters["actor"])
    assert relative_error(hidden(general, opened), ours) < 1e-5 < 0.05 < relative_error(hidden(general, None), ours)


def test_the_adapter_of_a_multimodal_checkpoint_has_the_names_that_vllm_reads(tiny_model):
    """vLLM loads an adapter with the text-only model's names too, and silently applies none of it."""
    names = make_engine(tiny_model("qwen3_5"), "all").adapters["actor"].tensors()
    assert all(name.startswith("base_model.model.model.language_model.layers.") for name in names)


@pytest.mark.parametrize(
    "changes",
    [
        {"attention_bias": True, "linear_conv_kernel_dim": 2, "linear_num_value_heads": 2},
        {"rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 1.0}, "tie_word_embeddings": True},
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}},
    ],
)
def test_other_forms_of_its_config(tmp_path, changes):
    folder = save_model(tmp_path, "qwen3_5_text", **changes)
    assert isinstance(Pretrained(str(folder)).spec, ModelSpec) and base_error(folder) < 1e-5


@pytest.mark.parametrize(
    "changes",
    [{"hidden_act": "gelu_pytorch_tanh"}, {"layer_types": ["linear_attention"] * 3}, {"linear_conv_kernel_dim": 1}],
)
def test_what_the_packed_layers_would_compute_wrongly_is_refused_by_name(tiny_model, tmp_path, changes):
    with pytest.raises(UserError, match=next(iter(changes))):
        Pretrained(str(changed(tiny_model("qwen3_5_text"), tmp_path, **changes)), "packed")


@pytest.mark.parametrize(("name", "layers", "state_mib"), [("Qwen3.5-0.8B", 24, 18), ("Qwen3.5-4B", 32, 48)])
def test_the_published_configs(public_data, name, layers, state_mib):
    spec = Pretrained(str(public_data / "newer_configs" / name), "packed").spec
    assert spec.attention_layers == list(range(3, layers, 4)) and spec.rotary_size == 64 and spec.tied
    assert state_mib < spec.state_bytes(Runtime.on("cpu", dtype="bfloat16")) / MIB < 1.04 * state_mib
