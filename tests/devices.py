"""`make gpu-check` runs the tests that need a GPU, with `-k cuda`. Any other selection hides the GPUs."""

import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
