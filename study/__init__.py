"""Does learned feedback earn its cost? Forms of Bi-NAC against GRPO and SDPO, at equal tokens and equal time."""
