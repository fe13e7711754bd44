"""What the CUDA path launches, moves and multiplies at a model's full size, counted without a GPU or weights."""
