import math
import re

import pytest
import torch
from torch import ones

from binac_kernels import cpu


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def linear(x=None, **arguments):
    return cpu.linear(ones(2, 3) if x is None else x, cpu.pack_weight(ones(4, 3)), **arguments)


def lora():
    return cpu.pack_lora(ones(2, 3), ones(4, 2), (4,), 1)


def attend(**changes):
    caches = {"k_cache": ones(5, 2, 8), "v_cache": ones(5, 2, 8)}
    arguments = {"q": ones(1, 4, 8), "table": ints([[0, 4]]), "lengths": ints([2]), "scale": 1.0}
    return cpu.decode_attention(**caches | arguments | changes)


def layer(shapes=((16, 3), (3, 8), (10, 3), (3, 5)), **changes):
    weights, norms = [cpu.pack_weight(ones(shape)) for shape in shapes], (ones(3), None)
    arguments = {"biases": [None] * 4, "qk_norms": None, "attention_norms": norms, "mlp_norms": norms}
    options = {"heads": 2, "kv_heads": 1, "kind": "silu", "eps": 1e-6, "offset": 0.0, "scale": 1.0}
    return cpu.pack_layer(weights, **arguments | options | changes)


def decode(**changes):
    layers = {
        "layers": [layer()],
        "loras": [[[]] * 4],
        "angles": [(ones(1, 2),) * 2],
        "pools": [tuple(ones(2, 5, 1, 4))],
    }
    rows = {"choices": ints([-1]), "stream": ones(1, 3), "x": ones(1, 3), "slots": ints([4]), "lengths": ints([2])}
    return cpu.decode_layers(**layers | rows | {"table": ints([[0, 4]])} | changes)


def square_in_place():
    x = ones(3, 3)
    cpu.matmul(x, x, x)


def linear_on_freed_storage():
    x = ones(2, 3)
    x.untyped_storage().resize_(0)
    linear(x)


CASES = [
    ("no instruction set named sse9", lambda: cpu.use_instruction_set("sse9")),
    ("weight must be torch.float32, not torch.float16", lambda: cpu.pack_weight(ones(2, 2).half())),
    ("weight must have shape [*, *], not [4]", lambda: cpu.pack_weight(ones(4))),
    ("weight must not be empty", lambda: cpu.pack_weight(ones(4, 0))),
    ("a must have shape [4, *], not [2, 3]", lambda: cpu.pack_lora(ones(2, 3), ones(4, 2), (2, 2), 1)),
    ("splits must not be empty", lambda: cpu.pack_lora(ones(2, 3), ones(4, 2), (), 1)),
    ("add up to the rows of b", lambda: cpu.pack_lora(ones(2, 3), ones(4, 2), (3,), 1)),
    ("splits must be positive", lambda: cpu.pack_lora(ones(4, 3), ones(4, 2), (-1, 5), 1)),
    ("input and output sizes", lambda: linear(lora=cpu.pack_lora(ones(2, 3), ones(5, 2), (5,), 1))),
    ("input and output sizes", lambda: linear(lora=cpu.pack_lora(ones(2, 4), ones(4, 2), (4,), 1))),
    ("lora must be packed in bfloat16", lambda: linear(ones(2, 3).bfloat16(), lora=lora())),
    ("several adapters need choices", lambda: linear(lora=[lora(), lora()])),
    ("lora must not hold None", lambda: linear(lora=[None], choices=ints([0, 0]))),
    ("choices must be -1 or the index", lambda: linear(lora=[lora()], choices=ints([0, 1]))),
    ("choices must be -1 or the index", lambda: linear(lora=[lora()], choices=ints([-2, 0]))),
    ("choices must have shape [2]", lambda: linear(lora=[lora()], choices=ints([0]))),
    ("dtype must be torch.float32 or torch.bfloat16", lambda: linear(dtype=torch.float16)),
    ("out must be torch.float32", lambda: cpu.matmul(ones(2, 3), ones(3, 4), ones(2, 4).bfloat16())),
    ("v_cache must be torch.float32", lambda: attend(v_cache=ones(5, 2, 8).bfloat16())),
    ("temperature must have shape [1]", lambda: cpu.sample(ones(1, 3), ones(1), ones(2))),
    ("temperature must be finite", lambda: cpu.sample(ones(1, 3), ones(1), ones(1) * math.nan)),
    ("x must have shape [*, 3], not [2, 4]", lambda: linear(ones(2, 4))),
    ("x must be a tensor, not list", lambda: linear([[1.0, 2.0, 3.0]])),
    ("x must be on the CPU, not meta", lambda: linear(ones(2, 3, device="meta"))),
    ("x must have storage", linear_on_freed_storage),
    ("bias must have shape [4], not [3]", lambda: linear(bias=ones(3))),
    ("b must have shape [3, *], not [2, 3]", lambda: cpu.matmul(ones(2, 3), ones(2, 3))),
    ("out must have shape [2, 4]", lambda: cpu.matmul(ones(2, 3), ones(3, 4), ones(4, 2))),
    ("accumulate needs out", lambda: cpu.matmul(ones(2, 3), ones(3, 4), accumulate=True)),
    ("separate rows or columns", lambda: cpu.matmul(ones(2, 3), ones(3, 4), ones(4).expand(2, 4))),
    ("out must not overlap", square_in_place),
    ("slot outside the cache", lambda: attend(table=ints([[0, 5]]))),
    ("slot outside the cache", lambda: attend(table=ints([[-1, 0]]))),
    ("lengths must lie between", lambda: attend(lengths=ints([3]))),
    ("lengths must lie between", lambda: attend(lengths=ints([-1]))),
    ("table_rows names a row outside", lambda: attend(table_rows=ints([1]))),
    ("table_rows names a row outside", lambda: attend(table_rows=ints([-1]))),
    ("lengths must have shape [1]", lambda: attend(lengths=ints([1, 1]))),
    ("table must be torch.int32", lambda: attend(table=torch.tensor([[0, 1]]))),
    ("v_cache must have shape [5, 2, 8]", lambda: attend(v_cache=ones(4, 2, 8))),
    ("k_cache must have shape [*, *, 6]", lambda: attend(q=ones(1, 4, 6))),
    ("multiple of the cache's heads", lambda: attend(q=ones(1, 3, 8))),
    ("window must be positive", lambda: attend(window=0)),
    ("softcap must be positive", lambda: attend(softcap=0.0)),
    ("logits must have a column", lambda: cpu.sample(ones(1, 0), ones(1), 1)),
    ("uniform must have shape [2]", lambda: cpu.sample(ones(2, 3), ones(1), 1)),
    ("uniform must lie between", lambda: cpu.sample(ones(1, 3), ones(1) * math.nan, 1)),
    ("temperature must be finite and not negative", lambda: cpu.sample(ones(1, 3), ones(1), -1)),
    ("head size must be even", lambda: cpu.rotary(ones(2, 1, 3), ones(2, 1), ones(2, 1))),
    ("sin must have shape [2, 2]", lambda: cpu.rotary(ones(2, 1, 4), ones(2, 2), ones(1, 2))),
    ("x must have a dimension", lambda: cpu.rms_norm(ones(()), ones(1), 1e-6, 0)),
    ("weight must have shape [3]", lambda: cpu.rms_norm(ones(2, 3), ones(2), 1e-6, 0)),
    ("grad must have shape [2, 3]", lambda: cpu.rms_norm_backward(ones(1, 3), ones(2, 3), ones(3), 1e-6, 0)),
    ("stream must be torch.float32", lambda: cpu.add_norm(ones(2, 3).bfloat16(), ones(2, 3), ones(3), 1e-6, 0)),
    ("update must have shape [2, 3]", lambda: cpu.add_norm(ones(2, 3), ones(1, 3), ones(3), 1e-6, 0)),
    ("the sizes of one layer", lambda: layer(((16, 3), (3, 8), (10, 3), (3, 4)))),
    ("the sizes of one layer", lambda: layer(kv_heads=2)),
    ("heads must be a multiple", lambda: layer(kv_heads=0)),
    ("a norm must have shape [4], not [3]", lambda: layer(qk_norms=(ones(4), ones(3)))),
    ("each residual sum needs a norm", lambda: layer(mlp_norms=(None, None))),
    ("bias must have shape [10]", lambda: layer(biases=[None, None, ones(5), None])),
    ("layers must hold a layer", lambda: decode(layers=[])),
    ("an entry for each layer", lambda: decode(pools=[])),
    ("slots names a slot outside", lambda: decode(slots=ints([5]))),
    ("table names a slot outside", lambda: decode(table=ints([[5, 4]]))),
    ("choices must be -1 or the index", lambda: decode(choices=ints([0]))),
    ("the same number of loras", lambda: decode(loras=[[[], [lora()], [], []]])),
    ("input and output sizes", lambda: decode(loras=[[[lora()]] * 4])),
    ("angles must have shape [1, 2]", lambda: decode(angles=[(ones(1, 2), ones(1, 1))])),
    ("a pool must be torch.bfloat16", lambda: decode(x=ones(1, 3).bfloat16())),
    ("a pool's last dimension", lambda: decode(pools=[tuple(ones(2, 5, 1, 8)[..., ::2])])),
    ("even width", lambda: cpu.gated(ones(2, 3), "silu")),
    ("silu or gelu_tanh, not relu", lambda: cpu.gated(ones(2, 4), "relu")),
    ("grad must have shape [2, 2]", lambda: cpu.gated_backward(ones(2, 4), ones(2, 4), "silu")),
]


@pytest.mark.parametrize(("message", "call"), CASES, ids=[message for message, _ in CASES])
def test_bad_input_is_named(message, call):
    with pytest.raises(ValueError, match=re.escape(message)):
        call()


@pytest.mark.skipif(len(cpu.instruction_sets()) < 2, reason="needs two instruction sets")
def test_layouts_of_two_instruction_sets_do_not_mix():
    cpu.use_instruction_set("portable")
    weight, other = cpu.pack_weight(ones(40, 3)), lora()
    cpu.use_instruction_set(cpu.instruction_sets()[0])
    assert torch.equal(cpu.linear(ones(2, 3), weight), torch.full((2, 40), 3.0))
    with pytest.raises(ValueError, match="one instruction set"):
        linear(lora=other)


def test_results_ignore_the_default_device():
    x = ones(2, 2)
    with torch.device("meta"):
        assert cpu.matmul(x, x).tolist() == [[2, 2], [2, 2]]
