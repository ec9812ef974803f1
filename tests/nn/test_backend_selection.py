from unittest import mock

import pytest
import torch
from models import TINY

from lcerank.errors import InputError
from lcerank.nn.backends.selection import resolve_device, select_backend
from lcerank.nn.checkpoint import read_model_metadata


@pytest.fixture
def config():
    return read_model_metadata(TINY).config


@pytest.fixture
def mock_cuda():
    """Two GPUs, with CUDA not yet initialised."""
    with mock.patch("torch.cuda") as cuda:
        cuda.device_count.return_value, cuda.is_initialized.return_value = 2, False
        yield cuda


def test_select_backend_makes_no_cuda_call_for_cpu(config, mock_cuda):
    backend = select_backend(config, "cpu")

    assert backend.device == torch.device("cpu")
    assert mock_cuda.mock_calls == []


@pytest.mark.parametrize(("name", "expected"), [("auto", "cuda:0"), ("cuda", "cuda:0"), ("cuda:1", "cuda:1")])
def test_resolve_device_does_not_initialise_cuda(mock_cuda, name, expected):
    assert resolve_device(name) == torch.device(expected)
    mock_cuda.current_device.assert_not_called()


def test_resolve_device_uses_the_current_device_once_cuda_is_initialised(mock_cuda):
    mock_cuda.is_initialized.return_value, mock_cuda.current_device.return_value = True, 1

    assert resolve_device("auto") == torch.device("cuda:1")


def test_resolve_device_lists_available_devices_for_an_unknown_name(mock_cuda):
    with pytest.raises(InputError, match=r"Device 'cuda:2' is not available\. Choose from auto, cuda:0, cuda:1, .*cpu"):
        resolve_device("cuda:2")
