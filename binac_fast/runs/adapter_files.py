"""The names of an adapter folder's files."""

from binac_fast.model.lora import Scope

WEIGHTS = "adapter_model.safetensors"
# transformers would run an Activated LoRA as the bare base model. Under another name, its loaders raise instead.
CONFIGS: dict[Scope, str] = {"all": "adapter_config.json", "reply": "alora_config.json"}
