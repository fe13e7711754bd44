import pytest
import torch

from binac_fast import UserError, load_peft
from binac_fast.runs.export import export_adapter
from tests.tiny import CONVERSATIONS, make_engine


def test_copies_of_a_prompt_do_not_lose_their_adapter_in_silence(tiny_model, tmp_path):
    engine = make_engine(tiny_model(), "reply", dtype="float32")
    export_adapter(tmp_path, engine.adapters["actor"], "reply", engine.chat, "base")
    model, ids = load_peft(tiny_model(), tmp_path), torch.tensor([engine.chat.encode(CONVERSATIONS[2]).ids])
    options = {"do_sample": True, "max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    with pytest.raises(UserError, match="num_return_sequences"):
        model.generate(input_ids=ids, num_return_sequences=3, **options)
    alone, repeated = (model.generate(input_ids=ids.repeat(n, 1), **options).logits[0] for n in (1, 3))
    torch.testing.assert_close(repeated, alone.expand(3, -1), rtol=0, atol=1e-4)
