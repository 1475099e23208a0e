"""Generates `api.md` from the public docstrings. Run it with `make docs`."""

import doctest
import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ortlab

OUTPUT_PATH = Path(__file__).with_name("api.md")

# Public members of the classes that have internal ones too, and of those that functions return.
_MEMBERS = {
    "ortlab:Op": "kernel native compile shape use kernels node check benchmark tune",
    "ortlab:Session": "run profile get_inputs get_outputs get_providers",
    "ortlab:Region": "from_nodes",
    "ortlab.schema.tensors:TensorType": "var of at_least mixed on_host",
    "ortlab.kernels.python_kernel:PythonKernel": "vectorised llvm_ir assembly",
    "ortlab.profiling.profile:Profile": "node spans batches hints by_source diff sweep save",
    "ortlab.profiling.benchmark:Benchmark": "",
    "ortlab.profiling.tune:Tuning": "",
    "ortlab.verify.compare:Comparison": "first first_nan values",
    "ortlab.export.library:Library": "",
    "ortlab.torch.report:ExportReport": "",
    "ortlab.widgets.graph.view:GraphView": "region color_by show_profile save",
}
_SUBMODULE_FUNCTIONS = [
    "ortlab.models:faults",
    "ortlab.torch:function",
    "ortlab.torch:replacing",
    "ortlab.torch:export_model",
    "ortlab.torch:allow_operators",
]
_SECTION_HEADING = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Example):\n", re.MULTILINE)


def get_public_objects() -> Iterator[tuple[str, Any]]:
    """Yields each documented object with its display name, each class before its members."""
    exported = {name: getattr(ortlab, name) for name in ortlab.__all__}
    functions = [f"ortlab:{name}" for name, value in exported.items() if inspect.isfunction(value)]
    classes = [f"ortlab:{name}" for name, value in exported.items() if inspect.isclass(value)]
    for path in dict.fromkeys([*functions, *_SUBMODULE_FUNCTIONS, *_MEMBERS, *classes]):
        value = pkgutil.resolve_name(path)
        is_importable = path in (*functions, *_SUBMODULE_FUNCTIONS, *classes)
        yield path.replace(":", ".") if is_importable else value.__name__, value
        for member in _MEMBERS.get(path, "").split():
            yield f"{value.__name__}.{member}", getattr(value, member)


def parse_docstring(value: Any) -> dict[str, str]:
    """Returns the sections of a Google-style docstring. The summary has the key ""."""
    parts = ["", *_SECTION_HEADING.split(inspect.getdoc(value) or "")]
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return {heading: textwrap.dedent(text).strip() for heading, text in pairs}


def extract_example(section: str) -> str:
    """Returns the source of a doctest, without its prompts and output."""
    return "".join(example.source for example in doctest.DocTestParser().get_examples(section))


def format_signature(name: str, value: Any) -> str:
    """Returns the call syntax without annotations, or only `name` if users do not call it."""
    is_constructor = name in ("ortlab.Session", "ortlab.Region")
    if not inspect.isfunction(value) and not inspect.ismethod(value) and not is_constructor:
        return name
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def format_section(heading: str, text: str) -> str:
    if not heading:
        return text
    if heading == "Example":
        return f"```python\n{extract_example(text)}```"
    text = re.sub(r"\n +", " ", text)
    if heading in ("Returns", "Yields"):
        return f"**{heading}:** {text}"
    return f"**{heading}:**\n\n" + re.sub(r"(?m)^([^:\n]+):", r"- `\1`:", text)


def generate_reference() -> str:
    blocks = [
        "# API reference",
        "Generated from the docstrings by `make docs`. [Signatures](signatures.md#types) lists the "
        "tensor types.\nThe examples assume `import numpy as np, onnx, ortlab` and "
        "`from ortlab import Float`.",
    ]
    for name, value in get_public_objects():
        level = "##" if name.startswith("ortlab.") or inspect.isclass(value) else "###"
        blocks.append(f"{level} `{format_signature(name, value)}`")
        blocks.extend(format_section(*section) for section in parse_docstring(value).items())
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_reference(), encoding="utf-8")
