"""Clients of other programs: vLLM, and any server that speaks OpenAI's protocol."""
