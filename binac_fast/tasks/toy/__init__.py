"""Generated tasks and games, which need no data and which a small model can learn on a CPU."""
