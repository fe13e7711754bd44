"""Using a trained run: on a batch of prompts, on a file, behind an HTTP endpoint, or as a folder for the Hub."""
