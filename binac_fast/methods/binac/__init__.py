"""Bi-NAC. Its settings are in `config`, which loads without torch, and its algorithm is in `method`."""
