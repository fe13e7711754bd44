import json
from copy import deepcopy

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from binac_fast import UserError, load_peft
from binac_fast.model.lora import Adapter
from binac_fast.runs.export import StoredAdapter, export_adapter
from binac_fast.types import Example, Update
from tests.tiny import CONVERSATIONS, FAMILIES, load_base, make_engine, relative_error, sample, twin_logp


def exported(model, scope, folder):
    engine = make_engine(model, scope, dtype="float32")
    export_adapter(folder, engine.adapters["actor"], scope, engine.chat, str(model))
    return engine


@pytest.mark.parametrize("scope", ["reply", "all"])
@pytest.mark.parametrize("family", [*FAMILIES, "gemma3", "mistral", "phi3"])
def test_an_export_prompted_from_text_gives_our_greedy_replies(tiny_model, tmp_path, family, scope):
    engine = exported(tiny_model(family), scope, tmp_path)
    model, tokenizer = (
        load_peft(load_base(tiny_model(family)), tmp_path),
        AutoTokenizer.from_pretrained(tiny_model(family)),
    )
    tokenizer.chat_template = (tmp_path / "chat_template.jinja").read_text()
    prompting = json.loads((tmp_path / "binac.json").read_text())
    for reply in sample(engine, CONVERSATIONS[2:4], "actor", 10, 0.0):
        inputs = tokenizer.apply_chat_template(
            reply.messages, add_generation_prompt=True, return_tensors="pt", **prompting["template_arguments"]
        )
        output = model.generate(**inputs, max_new_tokens=10, do_sample=False, eos_token_id=prompting["stop_ids"])
        assert output[0].tolist() == [*reply.context.ids, *reply.ids]
        assert relative_error(reply.logp, twin_logp(model, reply)) < 1e-4


def with_load_adapter(base, folder):
    model = load_base(base)
    model.load_adapter(str(folder))
    return model


LOADERS = {
    "load_adapter": with_load_adapter,
    "AutoModel": lambda base, folder: AutoModelForCausalLM.from_pretrained(str(folder)),
    "PeftModel": lambda base, folder: PeftModel.from_pretrained(load_base(base), str(folder)),
    "AutoPeftModel": lambda base, folder: AutoPeftModelForCausalLM.from_pretrained(str(folder)),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_other_loaders_give_our_logits_or_raise(tiny_model, tmp_path, loader):
    (reply,) = sample(exported(tiny_model(), "all", tmp_path / "all"), CONVERSATIONS[:1], "actor", 6, 1.0)
    assert relative_error(reply.logp, twin_logp(LOADERS[loader](tiny_model(), tmp_path / "all"), reply)) < 1e-4
    exported(tiny_model(), "reply", tmp_path / "reply")
    with pytest.raises((OSError, ValueError)):
        LOADERS[loader](tiny_model(), tmp_path / "reply")


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_a_missing_tensor_is_an_error_and_no_warning(tiny_model, tmp_path):
    engine = exported(tiny_model(), "reply", tmp_path)
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    del tensors["base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"]
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(UserError, match=r"layers\.1\.mlp\.up_proj\.lora_B"):
        load_peft(tiny_model(), tmp_path)
    with pytest.raises(UserError, match=r"lacks .*layers\.1\.mlp\.up_proj\.lora_B"):
        StoredAdapter(tmp_path).load_into(engine.adapters["actor"])


@pytest.mark.parametrize("rank_stabilised", [False, True])
def test_an_adapter_that_peft_saved_is_read(tiny_model, tmp_path, rank_stabilised):
    torch.manual_seed(0)
    config = LoraConfig(r=3, target_modules=["q_proj", "v_proj"], init_lora_weights=False, use_rslora=rank_stabilised)
    twin = get_peft_model(load_base(tiny_model()), config)
    twin.save_pretrained(tmp_path)
    engine, stored = make_engine(tiny_model(), "all", dtype="float32"), StoredAdapter(tmp_path)
    engine.adapters["actor"] = Adapter(engine.decoder.spec, engine.decoder.runtime, stored.rank, stored.alpha)
    stored.load_into(engine.adapters["actor"])
    (reply,) = sample(engine, CONVERSATIONS[:1], "actor", 6, 1.0)
    assert relative_error(reply.logp, twin_logp(twin, reply)) < 1e-4


def test_another_kind_of_lora_is_refused_by_name(tiny_model, tmp_path):
    get_peft_model(load_base(tiny_model()), LoraConfig(r=4, lora_alpha=6, use_dora=True)).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="sets use_dora"):
        StoredAdapter(tmp_path).load_into(make_engine(tiny_model(), "all").adapters["actor"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"init_lora_weights": "astra"}, "init_lora_weights to 'astra'"),
        ({"init_lora_weights": "OLoRA"}, "init_lora_weights to 'OLoRA'"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({"kasa_config": {"beta": 1}}, "kasa_config"),
        ({"use_a_later_variant": True}, "use_a_later_variant"),
    ],
)
def test_only_settings_known_to_be_plain_are_read(tiny_model, tmp_path, changes, message):
    engine, path = exported(tiny_model(), "all", tmp_path), tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(UserError, match=message):
        StoredAdapter(tmp_path).load_into(engine.adapters["actor"])


@pytest.mark.parametrize("start", ["gaussian", "orthogonal", "mica", "nora"])
def test_the_allowed_starts_leave_the_base_model_alone(tiny_model, tmp_path, start):
    if start not in str(LoraConfig.__annotations__["init_lora_weights"]):
        pytest.skip("this PEFT lacks it")
    config = LoraConfig(r=4, lora_alpha=6, target_modules=["q_proj", "v_proj"], init_lora_weights=start)
    twin, engine = get_peft_model(load_base(tiny_model()), config), make_engine(tiny_model(), "all", dtype="float32")
    for parameter in twin.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    twin.save_pretrained(tmp_path)
    StoredAdapter(tmp_path).load_into(engine.adapters["actor"])
    (reply,) = sample(engine, CONVERSATIONS[:1], "actor", 6, 1.0)
    assert relative_error(reply.logp, twin_logp(twin, reply)) < 1e-4


@pytest.mark.parametrize("name", ["default", "actor"])
def test_an_activated_adapter_that_is_saved_again_never_runs_as_the_base_model(tiny_model, tmp_path, name):
    (reply,) = sample(exported(tiny_model(), "reply", tmp_path / "ours"), CONVERSATIONS[:1], "actor", 6, 1.0)
    deepcopy(load_peft(tiny_model(), tmp_path / "ours", adapter_name=name)).save_pretrained(tmp_path / "again")
    again = tmp_path / "again" / name.replace("default", "")
    assert relative_error(reply.logp, twin_logp(load_peft(tiny_model(), again), reply)) < 1e-4
    for loader in LOADERS.values():
        with pytest.raises((OSError, ValueError)):
            loader(tiny_model(), again)


@pytest.mark.parametrize("layers", [None, [1]])
def test_an_adapter_on_some_projections_trains_and_exports_only_those(tiny_model, tmp_path, layers):
    targets = {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": layers}
    twin = get_peft_model(load_base(tiny_model()), LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **targets))
    twin.save_pretrained(tmp_path / "start")
    engine = make_engine(tiny_model(), "all", dtype="float32")
    adapter = engine.adapters["actor"]
    StoredAdapter(tmp_path / "start").load_into(adapter)
    (reply,) = sample(engine, CONVERSATIONS[:1], "actor", 6, 1.0)
    engine.backward(Update("actor", [Example(reply, 1.0)], 1))
    trained = {name for name, grad in adapter.tensors(grad=True).items() if grad.any()}
    assert trained == set(load_file(tmp_path / "start" / "adapter_model.safetensors"))
    export_adapter(tmp_path / "end", adapter, "all", engine.chat, str(tiny_model()))
    assert set(load_file(tmp_path / "end" / "adapter_model.safetensors")) == trained
    assert relative_error(reply.logp, twin_logp(load_peft(tiny_model(), tmp_path / "end"), reply)) < 1e-4
