"""Build the C runtime, with cffi, as the extension module `ortlab.binding._runtime`.

The wheel's build hook runs this file on its own, so it imports nothing from ortlab.
"""

import re
import tempfile
from pathlib import Path

import cffi

BINDING_DIRECTORY = Path(__file__).parent
RUNTIME_DIRECTORY = BINDING_DIRECTORY / "runtime"
HEADERS = ("ort_abi.h", "kernel.h", "runtime.h", "python_host.h")
COMPILER_FLAGS = ["-O3", "-g0", "-flto", "-fno-plt", "-fvisibility=hidden", "-Wall", "-Wextra"]

# The members of `ortlab_host`, and the body of every NumPy kernel. Non-zero means failure.
CALLBACKS = """
extern "Python" {
  int on_register(OrtSessionOptions *);
  void on_infer_shapes(const ortlab_op *, OrtShapeInferContext *, ortlab_inference *);
  int on_create_node(ortlab_node *, const OrtKernelInfo *, ortlab_fault *);
  int on_create_plan(ortlab_call *);
  int on_allocate_outputs(ortlab_call *);
  int on_compute(uintptr_t, uint64_t, uintptr_t);
  void on_task(int64_t, void *);
  void on_log_message(const ortlab_call *, const char *);
  OrtStatus *on_create_status(const ortlab_node *, const ortlab_plan *, const ortlab_fault *);
  void on_destroy_node(const ortlab_node *);
  void on_interrupt(void);
}
"""


def build_runtime() -> Path:
    builder = cffi.FFI()
    for header in HEADERS:
        text = (RUNTIME_DIRECTORY / header).read_text()
        builder.cdef(re.sub(r"^#.*|ORTLAB_PUBLIC|ORTLAB_NORETURN", "", text, flags=re.MULTILINE))
    builder.cdef(CALLBACKS)
    builder.set_source(
        "ortlab.binding._runtime",
        '#include "python_host.h"',
        sources=[str(path) for path in sorted(RUNTIME_DIRECTORY.glob("*.c"))],
        include_dirs=[str(RUNTIME_DIRECTORY)],
        define_macros=[("_GNU_SOURCE", "1")],
        extra_compile_args=COMPILER_FLAGS,
        extra_link_args=["-O3", "-flto", "-pthread", "-Wl,-Bsymbolic"],
        libraries=["m"],
    )
    # Renamed into place: writing over a library that a process has loaded would crash it.
    with tempfile.TemporaryDirectory(dir=BINDING_DIRECTORY) as build_directory:
        library = Path(builder.compile(tmpdir=build_directory))
        return library.replace(BINDING_DIRECTORY / library.name)


if __name__ == "__main__":
    build_runtime()
