import pytest
import torch

from fusedgnn import companions


@pytest.fixture
def switched():
    torch.manual_seed(0)
    companions.enable()
    yield
    companions.disable()
