from binac_fast.rewards.math.answers import find_answers, find_boxes  # noqa: F401
