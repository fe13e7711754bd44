"""From a config to a trained run: the parts, the loop, a step, and evaluation."""
