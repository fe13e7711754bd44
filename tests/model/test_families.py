"""What is special to one family. test_against_transformers.py compares each one's log-probs and gradients."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

import binac_fast
from binac_fast.cli import main
from binac_fast.errors import UserError
from binac_fast.model.families import FAMILIES
from binac_fast.model.loading import Pretrained
from binac_fast.runs.export import StoredAdapter
from binac_fast.types import Completion
from tests import tiny
from tests.commands import small
from tests.engine.test_against_transformers import check_bf16
from tests.tiny import CONVERSATIONS, load_base, make_engine, relative_error, sample, score, twin_logp

IDS = torch.arange(20, 40)[None]


def changed(folder, copy, text=None, **changes):
    config = json.loads((shutil.copytree(folder, copy, dirs_exist_ok=True) / "config.json").read_text()) | changes
    if text:
        config["text_config"] |= text
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def base_error(folder):
    (reply,) = sample(make_engine(folder, "all", dtype="float32"), CONVERSATIONS[:1], None, 8, 1.0)
    return relative_error(reply.logp, twin_logp(load_base(folder), reply))


@pytest.mark.parametrize("scope", ["reply", "all"])
@pytest.mark.parametrize("family", tiny.VARIANTS)
def test_bf16_on_a_cpu(tiny_model, family, scope):
    """The limits are those for bf16 on a GPU."""
    engine = make_engine(tiny_model(family), scope, dtype="bfloat16")
    check_bf16(tiny_model(family), engine)


def test_every_family_has_a_tiny_model():
    assert FAMILIES.keys() == (tiny.FAMILIES | tiny.VARIANTS).keys()


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mistral", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("mistral", {"model_type": "ministral3"}, "architecture 'ministral3'"),
        ("smollm3", {"use_sliding_window": False}, "needs use_sliding_window"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers lists 1 of its 2"),
        ("granite", {"residual_multiplier": 0}, "residual_multiplier to 0"),
        ("granite", {"rope_parameters": tiny.LONG_ROPE | {"short_factor": [1] * 8}}, "RoPE type 'longrope'"),
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ("phi3", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 0.2}, "partial_rotary_factor": 0.2}, "factor of 0.2"),
        ("gemma3", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("gemma3", {"text": {"use_bidirectional_attention": True}}, "use_bidirectional_attention"),
        ("gemma3", {"text": {"final_logit_softcapping": 3.0}}, "final_logit_softcapping"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(tiny_model, tmp_path, family, changes, message):
    with pytest.raises(UserError, match=message):
        Pretrained(str(changed(tiny_model(family), tmp_path, **changes)), "packed")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("ministral", {"model_type": "mistral"}),  # with layer_types, transformers takes it for a Ministral
        ("mistral", {"sliding_window": None}),
        ("phi3", {"rope_parameters": None, "partial_rotary_factor": 1.0, "sliding_window": None}),  # Phi-4
        ("phi3", {"rope_parameters": None, "partial_rotary_factor": 0.5}),
    ],
)
def test_other_forms_of_a_config(tiny_model, tmp_path, family, changes):
    assert base_error(changed(tiny_model(family), tmp_path, **changes)) < 1e-5


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("published", [True, False])
def test_gemma_3s_tower_is_found_under_its_old_and_new_names(tiny_model, tmp_path, published, tied):
    folder = changed(tiny_model("gemma3"), tmp_path, tie_word_embeddings=tied)
    tensors = {name: tensor.clone() for name, tensor in load_base(tiny_model("gemma3")).state_dict().items()}
    head = tensors.pop("lm_head.weight")
    tensors |= {} if tied else {"language_model." * published + "lm_head.weight": head.flip(0)}
    if published:
        old = (
            name.replace("model.language_model.", "language_model.model.").removeprefix("model.") for name in tensors
        )
        tensors = dict(zip(old, tensors.values(), strict=True))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert base_error(folder) < 1e-5


def test_long_rope_is_exact_up_to_its_switch_and_refused_beyond(tiny_model, tmp_path):
    folder = changed(tiny_model("phi3"), tmp_path / "model", original_max_position_embeddings=40)
    engine = make_engine(folder, "all", dtype="float32")
    context = engine.chat.encode(CONVERSATIONS[0])
    room = 40 - len(context.ids)
    full, over = (Completion([], context, list(range(10, 10 + n)), "", None) for n in (room, room + 1))
    assert relative_error(score(engine, [full], None)[0], twin_logp(load_base(folder), full)) < 1e-5
    with pytest.raises(UserError, match=r"LongRoPE is supported up to .* 40"):
        score(engine, [over], None)
    with pytest.raises(UserError, match="40 positions"):
        sample(engine, CONVERSATIONS[:1], None, room + 1, 1.0)
    with pytest.raises(UserError, match=r"LongRoPE is supported up to .* 40"):
        binac_fast.train(**small(folder, tmp_path / "run", max_new_tokens=40))


def peft_start(folder, targets, output, train_vision=False):
    torch.manual_seed(0)
    model = get_peft_model(load_base(folder), LoraConfig(r=4, lora_alpha=6, target_modules=targets))
    for name, parameter in model.named_parameters():
        if "lora_B" in name and (train_vision or "vision" not in name):
            parameter.data.normal_(std=0.1)
    model.save_pretrained(output)
    return model


def test_an_adapter_that_changes_the_vision_tower_is_refused(tiny_model, tmp_path):
    peft_start(tiny_model("gemma3"), ["q_proj"], tmp_path, train_vision=True)
    with pytest.raises(UserError, match="vision_tower"):
        StoredAdapter(tmp_path).load_into(make_engine(tiny_model("gemma3"), "all").adapters["actor"])


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS).logits


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize(
    ("family", "targets"),
    [("gemma3", ["q_proj", "up_proj"]), ("phi3", ["qkv_proj"]), ("qwen3_5", ["in_proj_qkv", "q_proj"])],
)
def test_from_pefts_adapter_through_a_run_to_a_whole_merged_model(tiny_model, tmp_path, family, targets):
    base = changed(tiny_model(family), tmp_path / "base")
    (base / "preprocessor_config.json").write_text("{}")
    start = peft_start(base, targets, tmp_path / "start")
    settings = {"method": "grpo", "adapter_scope": "all", "lora_alpha": 6, "steps": 1, "eval_size": 0, "lr": 0.01}
    settings |= {"init_adapter": str(tmp_path / "start"), "target_modules": targets}
    run = binac_fast.train(quiet=True, **small(base, tmp_path / "run", **settings)).path

    trained = PeftModel.from_pretrained(load_base(base), run / "adapters/actor")
    before, after = (load_file(f / "adapter_model.safetensors") for f in (tmp_path / "start", run / "adapters/actor"))
    assert after.keys() == {name for name in before if "vision" not in name}
    assert all(0 < (after[name] - before[name]).abs().max() < 0.011 for name in after)  # one step of Adam
    assert relative_error(logits(trained), logits(start)) > 1e-3

    assert main(["export", str(run), "--output", str(tmp_path / "merged")]) == 0
    merged, original = load_base(tmp_path / "merged"), load_base(base).state_dict()
    assert relative_error(logits(merged), logits(trained)) < 1e-5
    moved = {name.split(".")[-2] for name, tensor in merged.state_dict().items() if not tensor.equal(original[name])}
    assert moved == set(targets)
    assert (tmp_path / "merged/preprocessor_config.json").exists() == (family in tiny.WRAPPERS)
    assert not hasattr(AutoConfig.from_pretrained(tmp_path / "merged"), "auto_map")
    assert base_error(tmp_path / "merged") < 1e-5
