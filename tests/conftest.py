import os
from unittest import mock

import pytest
import torch.distributed as dist
from pytorch_lightning.utilities import rank_zero_only

pytest_plugins = ["lightning_zero.testing.plugin", "pytester"]


@pytest.fixture(autouse=True)
def restore_process_state():
    """A Trainer leaves its seed, rank and process group behind, where the next test would find them."""
    had_process_group = dist.is_initialized()
    with mock.patch.dict(os.environ), mock.patch.object(rank_zero_only, "rank", rank_zero_only.rank):
        yield
    if dist.is_initialized() and not had_process_group:
        dist.destroy_process_group()
