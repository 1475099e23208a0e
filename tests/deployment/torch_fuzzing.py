"""Calls each allowed operator with seeded, mostly invalid arguments, as a crafted model could.

    python -m tests.deployment.torch_fuzzing CALL_COUNT [OVERLOAD ...]

Prints each call that ends its process, and nothing if there is none.
"""

import contextlib
import mmap
import os
import random
import resource
import signal
import sys
import warnings

import torch

from ortlab.engine.torch_allowlist import ALLOWED_OVERLOADS
from ortlab.engine.torch_operators import PLACEMENT_PARAMETERS, call_validated, get_operator
from ortlab.errors import ModelError

EXTREME_INTEGERS = [-1, -2, 0, 5, 99, -99, 2**31 - 1, -(2**31), 2**32, 2**62, 2**63 - 1, -(2**63)]
EXTREME_FLOATS = [0.0, -1.0, 3e38, -3e38, 1e-40, float("inf"), -float("inf"), float("nan")]
STRINGS = {
    "reduce": ["sum", "prod", "mean", "amax", "amin", "add", "multiply"],
    "driver": ["gels", "gelsy", "gelsd", "gelss"],
    "mode": ["r", "reduced", "complete"],
    "UPLO": ["L", "U"],
    "side": ["left", "right"],
    "norm": ["ortho", "forward"],
    "approximate": ["tanh", "none"],
}
INDEX_TYPES = {"index": torch.int64, "sorter": torch.int64, "mask": torch.bool}
INDEX_TYPES |= dict.fromkeys(("pivots", "LU_pivots"), torch.int32)
DTYPES = [torch.float32] * 6 + [torch.float64, torch.complex64, torch.int64, torch.uint8]
MAX_CRASHES = 3


class ArgumentGenerator:
    """Tensors of one call tend to have related shapes, so that some calls pass the first checks."""

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.size, self.dtype = rng.choice([1, 2, 3, 3, 9]), rng.choice(DTYPES)
        self.rank, self.length = rng.choice([0, 1, 1, 2, 2, 3, 3, 4, 4, 5]), rng.choice([1, 2, 3])
        self.mutation_rate = rng.choice([0.05, 0.15, 0.4])

    def is_mutated(self):
        return self.random.random() < self.mutation_rate

    def create_tensor(self, name):
        rng = self.random
        rank = max(self.rank - rng.choice([0, 0, 0, 1]), 0)
        rank = rng.choice([0, 1, 1, 2, 3]) if self.is_mutated() or name == "bias" else rank
        shape = [
            rng.choice([0, 0, 1, 2, 5]) if self.is_mutated() else self.size for _ in range(rank)
        ]
        if name == "grid" and not self.is_mutated():
            shape = [*[self.size] * (self.rank - 1), max(self.rank - 2, 0)]
        dtype = rng.choice(DTYPES) if self.is_mutated() else INDEX_TYPES.get(name, self.dtype)
        is_float = dtype.is_floating_point or dtype.is_complex
        tensor = torch.randn(shape, dtype=dtype) if is_float else torch.ones(shape, dtype=dtype)
        if rng.random() < 0.4:
            value = torch.tensor(rng.choice(EXTREME_FLOATS if is_float else EXTREME_INTEGERS))
            tensor.view(-1)[:: rng.choice([1, 2, 7])] = value.to(dtype)
        return tensor

    def create_value(self, name, type_name):
        rng = self.random
        if type_name.startswith("Optional["):
            return self.create_value(name, type_name[9:-1]) if rng.random() < 0.6 else None
        if type_name.startswith("List["):
            length = rng.randrange(5) if self.is_mutated() else self.length
            return [self.create_value(name, type_name[5:-1]) for _ in range(length)]
        if type_name == "Tensor":
            return self.create_tensor(name)
        if type_name == "bool":
            return rng.random() < 0.5
        if type_name == "str":
            return "" if self.is_mutated() else rng.choice(STRINGS.get(name, [""]))
        if type_name == "ScalarType":
            return rng.choice(DTYPES)
        if type_name == "float" or (type_name == "number" and rng.random() < 0.5):
            return rng.choice(EXTREME_FLOATS if self.is_mutated() else [0.5, 1.0, 2.0])
        return rng.choice(EXTREME_INTEGERS if self.is_mutated() else [0, 1, 1, 1, 2])


def create_arguments(operator, index):
    generator = ArgumentGenerator(f"{operator} {index}")
    torch.default_generator.manual_seed(index)
    return {
        argument.name: generator.create_value(argument.name, str(argument.real_type))
        for argument in operator._schema.arguments
        if argument.name not in {*PLACEMENT_PARAMETERS, "generator"}
    }


def run_calls(operator, indices, progress):
    """Run in a child process. Huge sizes fail to allocate, and long loops end with SIGVTALRM."""
    with open("/proc/self/statm") as file:
        limit = int(file.read().split()[0]) * mmap.PAGESIZE + 2**29
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for index in indices:
        progress[:8] = index.to_bytes(8)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.3)
        arguments = create_arguments(operator, index)
        with contextlib.suppress(Exception):
            call_validated(operator, arguments)


def find_crashes(operator, call_count):
    start, progress, crashes = 0, mmap.mmap(-1, 8), []
    for _ in range(MAX_CRASHES):
        if not (pid := os.fork()):
            run_calls(operator, range(start, call_count), progress)
            os._exit(0)
        if not (code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])):
            break
        start = int.from_bytes(progress[:8]) + 1
        if code != -signal.SIGVTALRM:  # A standard ONNX model can also run for a long time.
            crashes.append(f"{operator} exits with {code}: {format_arguments(operator, start - 1)}")
    return crashes


def format_arguments(operator, index):
    return {
        name: f"{value.dtype}{list(value.shape)} {value.flatten()[:1].tolist()}"
        if torch.is_tensor(value)
        else value
        for name, value in create_arguments(operator, index).items()
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for name in sys.argv[2:] or sorted(ALLOWED_OVERLOADS):
        with contextlib.suppress(ModelError):  # Not in this version of PyTorch.
            operator = get_operator(name)
            is_pointwise = torch.Tag.pointwise in operator.tags
            for crash in find_crashes(operator, int(sys.argv[1]) // (10 if is_pointwise else 1)):
                print(crash, flush=True)
