"""One base model with its adapters: sampling with continuous batching, scoring, and gradients."""
