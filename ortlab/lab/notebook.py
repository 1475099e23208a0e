"""Generates a notebook for a model. Text from the model is embedded only through `repr`."""

import onnx

from ortlab.cli.feeds import guess_size
from ortlab.engine.missing_ops import find_missing
from ortlab.graph import get_initializers
from ortlab.schema.element_types import BY_CODE


def generate_cells(model: onnx.ModelProto, file_name: str) -> list[tuple[str, str]]:
    """Each cell's type and source, for a notebook in the model's directory."""
    load = f"import numpy as np\n\nimport ortlab\n\nmodel = ortlab.load({file_name!r})"
    stubs = [("code", str(stub)) for stub in find_missing(model)]
    stub_heading = "## Missing ops\n\nNothing implements these yet. Write a NumPy body for each."
    return [
        ("code", f"{load}\nortlab.show(model)"),
        *([("markdown", stub_heading), *stubs] if stubs else []),
        ("markdown", "## Profile\n\nThese feeds are made up. Put real ones in their place."),
        ("code", _generate_feeds(model.graph)),
        ("code", "session = ortlab.Session(model)\nsession.profile(feeds)"),
    ]


def _generate_feeds(graph: onnx.GraphProto) -> str:
    sizes: dict[str, int] = {}
    initializers = get_initializers(graph)
    inputs = (value for value in graph.input if value.name not in initializers)
    lines = [f"    {v.name!r}: {_generate_feed(v.type.tensor_type, sizes)}" for v in inputs]
    size_lines = [f"sizes = {sizes!r}"] if sizes else []
    return "\n".join(["random = np.random.default_rng(0)", *size_lines, "feeds = {", *lines, "}"])


def _generate_feed(tensor: onnx.TypeProto.Tensor, sizes: dict[str, int]) -> str:
    element = BY_CODE.get(tensor.elem_type)
    if element is None:
        return "...,  # Not a tensor of a known type."
    dims = []
    for axis, dim in enumerate(tensor.shape.dim):
        if name := dim.dim_param:
            sizes.setdefault(name, guess_size(name, axis))
            dims.append(f"sizes[{name!r}]")
        else:
            is_known = dim.HasField("dim_value") and dim.dim_value >= 0
            dims.append(str(dim.dim_value if is_known else guess_size("", axis)))
    shape, dtype = f"[{', '.join(dims)}]", repr(element.dtype.name)
    if element.kind == "float":
        return f"random.standard_normal({shape}).astype({dtype}),"
    return f"np.full({shape}, {'text' if element.kind == 'string' else 1!r}, {dtype}),"
