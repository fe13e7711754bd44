from binac_fast.runs.disk import *  # noqa: F403
