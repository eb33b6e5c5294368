import dataclasses

import pytest
import torch

import logicc

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def limits():
    """`logicc.limits`, put back after the test."""
    before = dataclasses.asdict(logicc.limits)
    yield logicc.limits
    vars(logicc.limits).update(before)
