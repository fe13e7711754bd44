"""What would give other numbers than transformers does is refused by name."""

import pytest
import torch
from peft import IA3Config, MontecloraConfig, PrefixTuningConfig, PromptTuningConfig, VeloraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from binac_fast import UserError, shared_logprobs
from tests.reuse.oracle import assert_exact, load, random_batch
from tests.sweep import models

IDS = torch.tensor([[7, 8, 9], [7, 8, 10]])
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}


def refused(model, cause, *arguments, **keywords):
    with pytest.raises(UserError, match=cause):
        shared_logprobs(model, *(arguments or [IDS]), **keywords)


def configured(folder, **changes):
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder, **changes))


def test_what_the_general_decoder_refuses():
    refused(models.tiny_model("bloom"), "bloom model is not supported: .*attention interface")
    refused(models.tiny_model("jamba"), "JambaMambaMixer layers carry a state")
    refused(models.tiny_model("bart"), "reads a token's place in the batch")


def test_what_is_no_causal_lm(tiny_model):
    refused(torch.nn.Linear(2, 2), "not a Linear")
    classifier = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(tiny_model()))
    refused(classifier, "own LlamaForCausalLM, not .*LlamaForSequenceClassification")


def test_settings_under_which_a_prefix_depends_on_the_rest(tiny_model):
    both = {"sliding_attention": {"rope_type": "default", "rope_theta": 100.0}, "full_attention": DYNAMIC}
    for family, rope in (("llama", DYNAMIC), ("gemma3_text", both)):
        model = configured(tiny_model(family), rope_parameters=rope, max_position_embeddings=64)
        refused(model, "65 tokens, and dynamic RoPE", torch.ones(1, 65, dtype=torch.int64))
    longrope, ids = models.tiny_model("phi3-longrope"), torch.ones(1, 65, dtype=torch.int64)
    refused(longrope, "65 tokens, and LongRoPE", ids, None, (torch.arange(65) < 9)[None])
    assert_exact(longrope, random_batch(0))
    refused(configured(tiny_model("gemma3_text"), use_bidirectional_attention=True), "bidirectional")
    model = load(tiny_model())
    model.config.is_causal = False
    refused(model, "bidirectional")


def test_noise_is_refused_only_in_training(tiny_model):
    noisy = load(tiny_model())
    noisy.model.embed_tokens.neftune_noise_alpha = 5
    refused(noisy.train(), "embed_tokens has neftune_noise_alpha=5")
    refused(configured(tiny_model(), attention_dropout=0.1).train(), "self_attn has attention_dropout=0.1")
    refused(models.tiny_model("mixtral", router_jitter_noise=0.1).train(), "has jitter_noise=0.1")
    model = load(tiny_model(), True, lora_dropout=0.1)
    refused(model.train(), r"lora_dropout\.default has p=0.1")
    assert_exact(model.eval(), random_batch(0))


def test_other_adapters(tiny_model):
    refused(load(tiny_model(), True, alora_invocation_tokens=[8]), "Activated LoRA")
    refused(load(tiny_model(), True, velora_config=VeloraConfig()), "velora_config")
    refused(load(tiny_model(), True, monteclora_config=MontecloraConfig()), "monteclora_config")
    prompts = [kind(task_type="CAUSAL_LM", num_virtual_tokens=2) for kind in (PromptTuningConfig, PrefixTuningConfig)]
    for config in (*prompts, IA3Config(task_type="CAUSAL_LM")):
        refused(get_peft_model(load(tiny_model()), config), f"only LoRA .* not {type(config).__name__}")


def test_other_heads(tiny_model):
    refused(load(tiny_model(), True, target_modules=["lm_head"]), "plain nn.Linear")
    refused(load(tiny_model(), True, modules_to_save=["lm_head"]), "plain nn.Linear")


@pytest.mark.parametrize("change", [lambda x: x / 2, lambda x: x.div_(2), lambda x: x[..., :1]])
def test_logits_that_are_changed_after_the_head(tiny_model, change):
    model = load(tiny_model())
    shared_logprobs(model, IDS)
    model.lm_head.register_forward_hook(lambda head, hidden, logits: change(logits))
    refused(model, "its code or a hook changes them")


def test_logits_that_are_changed_after_the_model(tiny_model):
    model = load(tiny_model())
    model.register_forward_hook(lambda lm, inputs, output: type(output)(logits=output.logits / 2))
    refused(model, "its code or a hook changes them")


def test_a_layer_that_ignores_the_attention_interface(tiny_model):
    fresh, used = load(tiny_model()), load(tiny_model())
    shared_logprobs(used, IDS)
    for model, cause in ((fresh, "mixes tokens outside attention"), (used, "attention interface")):
        model.model.layers[1].self_attn.forward = lambda hidden_states, **_: (hidden_states.cumsum(1), None)
        refused(model, cause)


def test_bad_arguments(tiny_model):
    model = load(tiny_model())
    refused(model, r"input_ids must be .* not torch.int64 \[3\]", IDS[0])
    refused(model, "input_ids must be .* not torch.float32", IDS.float())
    refused(model, "input_ids must be .* not a list", IDS.tolist())
    refused(model, "holds -7 outside the padding", -IDS)
    refused(model, "holds 1007 outside the padding", IDS + 1000)
    refused(model, r"loss_mask must be .* \[2, 3\], not torch.int64 \[2, 2\]", IDS, None, IDS[:, 1:])
    refused(model, "attention_mask must hold only 0 and 1, not 2", IDS, torch.tensor([[1, 1, 2]] * 2))
    refused(model, "temperature must be positive", temperature=0)


def test_gemma_2_under_an_attention_that_drops_its_softcap(tiny_model):
    model = load(tiny_model("gemma2"))
    model.config._attn_implementation = "sdpa"
    refused(model, 'softcap; load it with attn_implementation="eager"')
