"""Grade-school word problems. They are posed and graded as MATH's are."""

from dataclasses import replace
from functools import partial

from binac_fast.rewards import math_reward
from binac_fast.tasks import math
from binac_fast.tasks.layout import load_layout

LAYOUT = replace(math.LAYOUT, train="openai/gsm8k:main:train", test="openai/gsm8k:main:test")
load = partial(load_layout, LAYOUT, reward=math_reward)
pose = math.pose
