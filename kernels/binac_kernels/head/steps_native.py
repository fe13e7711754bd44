"""The steps of the sweep on a CPU, the first in C++. Their arguments are those of `steps_torch`."""

import binac_kernels._native as native
from binac_kernels.head.steps_torch import finish as finish

absorb = native.absorb
