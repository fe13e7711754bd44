"""The types that most people train, on the general decoder. `make sweep` runs every type."""

import pytest
from transformers import CONFIG_MAPPING

from tests.sweep.compare import compare
from tests.sweep.models import save_tiny
from tests.sweep.settings import VARIANTS

COMMON = [
    "gemma4-towers",
    "gemma4-moe",
    "qwen3_moe",
    "qwen3_5_moe",
    "gpt_oss",
    "olmo2",
    "olmo3-yarn",
    "ministral3",
    "ministral3-wrapped",
    "glm4",
    "glm4v",
    "glm4_moe_lite",
    "gpt2",
]


@pytest.mark.parametrize("name", COMMON)
def test_a_type_matches_transformers_and_peft(name, tmp_path):
    if VARIANTS.get(name, [name])[0] not in CONFIG_MAPPING:
        pytest.skip("needs a newer transformers")
    outcome = compare(save_tiny(tmp_path, name))
    assert not outcome.refusal and not outcome.limit
    assert outcome.matches, outcome.faults
    assert [module for module in outcome.frozen if ".router." not in module] == []
