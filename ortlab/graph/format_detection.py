"""Identifies non-ONNX file formats by their magic bytes, for error messages."""

import re

LFS_POINTER_MAGIC = b"version https://git-lfs"
LFS_POINTER_MESSAGE = "it is a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`"

_EXPORT_HINT = "Export the model to ONNX first"
_TORCH_MESSAGE = "it is a PyTorch checkpoint. Export the model with torch.onnx.export"
_SIGNATURES = (
    (re.escape(LFS_POINTER_MAGIC), LFS_POINTER_MESSAGE),
    (rb"/annex/objects/", "it is a git-annex pointer. Fetch the file with `git annex get`"),
    (
        rb"....ORTM",
        "it is in ONNX Runtime's own .ort format. Open the .onnx file that it was made from",
    ),
    (rb"PK\x03\x04.{26}[^\0]*(data\.pkl|/data/|\.format_version|/byteorder)", _TORCH_MESSAGE),
    (rb"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46", _TORCH_MESSAGE),
    (
        rb"\x80[\x02-\x05][\x95c}\](]",
        f"it is a Python pickle, such as a checkpoint. {_EXPORT_HINT}",
    ),
    (rb"PK\x03\x04", "it is a ZIP archive. Unpack it, or export the model in it to ONNX"),
    (rb"\x1f\x8b\x08|\xfd7zXZ|\x28\xb5\x2f\xfd|BZh\d1AY", "it is compressed. Unpack it first"),
    (rb".{257}ustar[\0 ]", "it is a tar archive. Unpack it first"),
    (rb'....\0\0\0\0\{"', f"it is a safetensors file: weights without a graph. {_EXPORT_HINT}"),
    (rb"GGUF", f"it is a GGUF file. {_EXPORT_HINT}"),
    (rb"....TFL3", f"it is a TensorFlow Lite model. {_EXPORT_HINT}"),
    (rb"\x89HDF", f"it is an HDF5 file, such as a Keras model. {_EXPORT_HINT}"),
    (rb"\x93NUMPY", "it is a NumPy array"),
    (
        rb"\s*(?i:<!doctype html|<html|<\?xml)",
        "it is a web page or XML. If it was downloaded, use the link to the raw file",
    ),
    (rb"\xff\xfe|\xfe\xff", "it is UTF-16 text. Save it as UTF-8"),
)


def identify_non_model(header: bytes) -> str | None:
    """Describe the file that starts with `header`, if it is known not to be a model."""
    if not header:
        return "it is empty"
    return next((text for magic, text in _SIGNATURES if re.match(magic, header, re.DOTALL)), None)
