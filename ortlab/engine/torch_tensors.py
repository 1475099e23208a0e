"""Conversion between arrays and PyTorch tensors. Importing this module imports torch."""

from typing import Any

import numpy as np
import torch

from ortlab.errors import SignatureError
from ortlab.schema.element_types import ELEMENT_TYPES, ElementType, get_element_type

_DTYPES = {e: getattr(torch, e.dtype.name) for e in ELEMENT_TYPES if e.bits >= 8}
ELEMENTS = {dtype: element for element, dtype in _DTYPES.items()}


def to_array(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """Reinterprets the data as integers, since `Tensor.numpy` does not support bfloat16."""
    dtype = ELEMENTS[tensor.dtype].dtype
    resolved = tensor.detach().cpu().resolve_conj().resolve_neg()
    return resolved.view(getattr(torch, f"int{dtype.itemsize * 8}")).numpy().view(dtype)


def to_tensor(array: np.ndarray[Any, Any], device: torch.device | None) -> torch.Tensor:
    dtype = get_torch_dtype(get_element_type(array.dtype))
    writable = np.require(array, requirements="W")  # PyTorch has no read-only tensors.
    return torch.from_numpy(writable.view(f"i{array.itemsize}")).view(dtype).to(device)


def get_torch_dtype(element: ElementType | None) -> torch.dtype:
    if element not in _DTYPES:
        raise SignatureError(f"PyTorch cannot hold an output of {element or 'mixed'} type")
    return _DTYPES[element]
