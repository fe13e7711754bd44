"""The built-in methods' settings. They load without torch, numpy or the graders, so that --help is quick."""
