"""ortlab's ops in PyTorch: callable eagerly, and exported by `torch.onnx.export` as their nodes.

For example:

    svd = ortlab.torch.function(Svd)                       # to call in `forward`
    with ortlab.torch.replacing({torch.linalg.svd: Svd}):  # or without editing the model
        torch.onnx.export(model, (x,), "model.onnx")
    ortlab.torch.export_model(model, (x,), "model.onnx")   # or with automatic nodes
"""

try:
    from ortlab.torch.calls import function
    from ortlab.torch.consent import allow_operators
    from ortlab.torch.exporter import export_model
    from ortlab.torch.replacements import replacing
except ImportError as error:
    raise ImportError(f'{error}; run `pip install "torch>=2.13,<2.15" onnxscript`') from error

__all__ = ["allow_operators", "export_model", "function", "replacing"]
