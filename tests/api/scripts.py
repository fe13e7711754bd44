"""What a notebook would hold."""

from tests.commands import small, varied

SYSTEM = {"role": "system", "content": "Be brief."}


def rows(count=12, first=0):
    return [{"prompt": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(first, first + count)]


def settings(model, out, **changes):
    """A small GRPO run on objects."""
    base = {name: value for name, value in small(model, out).items() if name != "max_feedback_tokens"}
    return base | {"method": "grpo", "group_size": 3, "data": rows(), "reward": varied, "quiet": True} | changes


def weights(run, adapter="actor"):
    return (run.path / "adapters" / adapter / "adapter_model.safetensors").read_bytes()
