"""The `op` decorator and the `Op` class."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, overload

import onnx

from ortlab import registry
from ortlab.api.pickle_version import VersionCheck, reject_unversioned_pickle
from ortlab.compiler.block_options import ReduceOption, TileOption, parse_block_options
from ortlab.compiler.calling_convention import CallingConvention
from ortlab.console import print_error, print_output
from ortlab.engine import single_op
from ortlab.errors import CompileError, OrtlabError, SignatureError
from ortlab.kernels.base import Kernel
from ortlab.kernels.numpy_kernel import empty_body
from ortlab.kernels.python_kernel import PythonKernel
from ortlab.registry.definition import Names
from ortlab.schema.parse import Pairs, parse_signature

if TYPE_CHECKING:
    from ortlab.profiling.benchmark import Benchmark
    from ortlab.profiling.tune import Tuning
else:
    __getattr__ = partial(reject_unversioned_pickle, __name__)

Function = Callable[..., Any]
Sizes = Sequence[int] | Mapping[str, Sequence[int]] | None

LANGUAGES = "c", "c++", "cuda"


class Op:
    """A custom op, created by `ortlab.op`. It always follows the op's latest definition.

    Calling it runs the op in ONNX Runtime: inputs are positional or keyword arguments, and
    attributes are keyword arguments. The result is an array, or a tuple for several outputs.

    Example:
        >>> @ortlab.op
        ... def Scale(x: Float[...], *, factor: float = 2.0) -> Float[...]:
        ...     return x * factor
        >>> Scale(np.float32([1, 2]), factor=3.0)
        array([3., 6.], dtype=float32)
    """

    def __init__(self, definition: registry.OpDefinition, function: Function) -> None:
        self.definition = definition
        self.__name__ = definition.name
        self.__doc__ = inspect.getdoc(function) or Op.__doc__
        self.__signature__ = inspect.signature(function)

    def __repr__(self) -> str:
        definition = self.definition
        current = definition.binding.get_current_kernels()
        names = [name + " (current)" * (kernel in current) for name, kernel in self.kernels.items()]
        return f"{definition}{definition.signature}\nkernels: {', '.join(names) or 'none'}"

    def __reduce__(self) -> tuple[Any, ...]:
        from ortlab.api.pickling import serialize_op

        arguments = VersionCheck(), serialize_op(self.definition)
        return _unpickle_op, arguments, {"__doc__": self.__doc__}

    def __call__(self, /, *inputs: Any, **attributes: Any) -> Any:
        return single_op.call_op(self.definition, inputs, attributes)

    @property
    def kernels(self) -> Mapping[str, Kernel]:
        """The kernels by name. A compiled kernel has `.source`, `.vectorised` and `.assembly`."""
        return MappingProxyType(self.definition.kernels)

    def use(self, name: str | Kernel) -> AbstractContextManager[Any]:
        """Make a kernel current, in every live session.

        Each device has its own current kernel. Selecting "numpy" deselects those of all devices.

        Args:
            name: A kernel of this op, or its name.

        Returns:
            A context manager. In a `with` statement, the previous selection is restored on exit.

        Raises:
            OrtlabError: The op has no such kernel.

        Example:
            >>> @ortlab.op
            ... def Double(x: Float[...]) -> Float[...]:
            ...     return 2 * x
            >>> with Double.use("numpy"):
            ...     y = Double([1.0])
        """
        binding = self.definition.binding
        selection = _KernelSelection(binding.save_selection())
        binding.select_kernel(self.definition.get_kernel(self._get_kernel_name(name)))
        return selection

    def remove_kernel(self, name: str | Kernel) -> None:
        """Remove a kernel, so that `check`, `benchmark` and `tune` no longer run it.

        If it is current, live sessions switch to the NumPy reference, or else to the last of the
        other kernels for its device. A tuning that uses it is discarded.

        Args:
            name: A kernel of this op, or its name.

        Raises:
            OrtlabError: The op has no such kernel, or `name` is the NumPy reference.

        Example:
            >>> @ortlab.op
            ... def Triple(x: Float[...]) -> Float[...]:
            ...     return 3 * x
            >>> @Triple.kernel
            ... def draft(x):
            ...     return x
            >>> Triple.remove_kernel("draft")
            >>> list(Triple.kernels)
            ['numpy']
        """
        self.definition.remove_kernel(self._get_kernel_name(name))

    def _get_kernel_name(self, kernel: str | Kernel) -> str:
        if not isinstance(kernel, Kernel):
            return kernel
        if self.kernels.get(kernel.name) is not kernel:
            raise OrtlabError(f"this `{kernel.name}` has been replaced, or is another op's kernel")
        return kernel.name

    @overload
    def kernel(self, function: Function, /) -> Kernel: ...

    @overload
    def kernel(
        self,
        /,
        *,
        over: str | Sequence[str] = ...,
        tile: TileOption = ...,
        reduce: ReduceOption = ...,
        mutates: str | Sequence[str] = ...,
        exact: bool = ...,
        boundscheck: bool = ...,
        setup: Function | None = ...,
    ) -> Callable[[Function], Kernel]: ...

    def kernel(
        self,
        function: Function | None = None,
        /,
        *,
        over: str | Sequence[str] = (),
        tile: TileOption = None,
        reduce: ReduceOption = None,
        mutates: str | Sequence[str] = (),
        exact: bool = False,
        boundscheck: bool = True,
        setup: Function | None = None,
    ) -> Any:
        """Decorator: compile a Python function to machine code, and make it the current kernel.

        Args:
            function: Called once per slice of the loop dimensions, with the inputs and then the
                outputs to fill. It returns the outputs that are scalars or have a `?` size.
                After `*` it may take attributes, sizes, `ctx` and `state`.
            over: Named dimensions to loop over as well, and so to distribute over threads.
            tile: Named dimensions to cut into blocks, each with its block size, or a tuple of
                candidate sizes for `tune`. After `*`, `m_start` is the block's offset in "m".
            reduce: "sum", "prod", "min" or "max", or a dict of them by output name. Such an output
                may lack a `tile` or `over` dimension, and the kernel accumulates into it.
            mutates: An `inplace` input that the kernel modifies, instead of filling its output.
            exact: If True, floating-point operations are not reordered, even in sums.
            boundscheck: If True, every index is checked.
            setup: A function of constant inputs and attributes, run once per node. Its result
                is the kernel's `state`.

        Returns:
            The kernel, or a decorator if `function` is omitted.

        Raises:
            SignatureError: The parameters of `function` do not match the op's signature.
            CompileError: `function` does not compile.

        Example:
            >>> @ortlab.op
            ... def Square(x: Float[...]) -> Float[...]:
            ...     return x * x
            >>> @Square.kernel
            ... def fast(x):
            ...     return x * x
        """

        def add_kernel(function: Function) -> Kernel:
            definition = self.definition
            with definition.prefix_errors(f", kernel `{getattr(function, '__name__', function)}`"):
                kernel = PythonKernel(
                    function,
                    definition.signature,
                    over=_to_name_tuple(over),
                    tile=tile,
                    reduce=reduce,
                    mutates=mutates,
                    has_shape_function=definition.shape_function is not None,
                    exact=exact,
                    boundscheck=boundscheck,
                    setup=setup,
                )
                definition.binding.add_kernel(kernel)
            return kernel

        return add_kernel if function is None else add_kernel(function)

    def native(
        self,
        source: str,
        name: str | None = None,
        lang: str = "c",
        flags: str | Sequence[str] = (),
        over: str | Sequence[str] = (),
        setup: Function | None = None,
        *,
        tile: TileOption = None,
        reduce: ReduceOption = None,
        mutates: str | Sequence[str] = (),
        first_line: int = 1,
    ) -> Kernel:
        """Compile a C, C++ or CUDA kernel, and make it current.

        In C or C++, the body is called once per slice. In scope are the inputs, outputs, sizes and
        attributes by name, `ctx`, the element type `x_t` of each tensor `x`, and `T`.

        In CUDA, the body runs on the host, receives whole tensors as device pointers, and launches
        its work on `stream`. For an elementwise op it may instead compute one element, as in C.

        Args:
            source: Source code that contains a `KERNEL { ... }` body.
            name: The kernel name. The default is `lang`.
            lang: "c", "c++" or "cuda".
            flags: Compiler and linker flags.
            over: Named dimensions to loop over as well, and so to distribute over threads.
            setup: A Python function of constant inputs and attributes, run once per node. Its
                result is the kernel's `state`.
            tile: As for `kernel`. A tiled tensor `x` has `x_shape` and `x_strides`, in elements.
            reduce: As for `kernel`.
            mutates: As for `kernel`.
            first_line: The line number of the first line of `source` in error messages.

        Returns:
            The kernel.

        Raises:
            SignatureError: The op's signature or `name` cannot be used for this kernel.
            CompileError: `source` does not compile, or no compiler is installed.

        Example:
            >>> @ortlab.op
            ... def Cube(x: Float[...]) -> Float[...]:
            ...     return x**3
            >>> kernel = Cube.native("KERNEL { *out = x * x * x; }")
        """
        from ortlab.kernels.cuda import CudaKernel
        from ortlab.kernels.native import NativeKernel

        definition, name = self.definition, name or lang
        if lang not in LANGUAGES:
            raise CompileError(f"the language must be one of {', '.join(LANGUAGES)}, not {lang!r}")
        kernel_class = CudaKernel if lang == "cuda" else NativeKernel
        over, has_shape_function = _to_name_tuple(over), definition.shape_function is not None
        with definition.prefix_errors(f", kernel `{name}`"):
            blocks = parse_block_options(definition.signature, over, tile, reduce, mutates)
            if blocks and lang == "cuda":
                raise SignatureError("a CUDA kernel takes no `tile=`, `reduce=` or `mutates=`")
            convention = CallingConvention(
                definition.signature, over, has_shape_function, blocks=blocks
            )
            kernel = kernel_class(source, convention, name, lang, flags, setup, first_line)
            definition.binding.add_kernel(kernel)
        if reason := kernel.device.get_unavailable_reason():
            print_error(f"Kernel `{name}` is compiled, but cannot run here: {reason}.")
        return kernel

    def compile(self, /, **attributes: Any) -> Kernel:
        """Compile the NumPy reference to a kernel named `compiled`, and make it current.

        Sizes and attributes stay symbolic. The kernel is first compared with the reference on
        two shapes.

        Args:
            **attributes: Attribute values for that comparison, if the reference requires them.

        Returns:
            The kernel. Its `.source` is an ordinary Python kernel, to read or copy.

        Raises:
            CompileError: The reference uses an unsupported operation, which the message names.

        Example:
            >>> @ortlab.op
            ... def Silu(x: Float[...]) -> Float[...]:
            ...     return x / (1 + np.exp(-x))
            >>> print(Silu.compile().source)
        """
        from ortlab.transforms.compile_reference import compile_reference

        try:
            kernel = compile_reference(self.definition, attributes)
        except CompileError as error:
            if not self.definition.reference:
                raise
            hint = "The NumPy body still runs. For speed, write the loop yourself with `.kernel`."
            raise CompileError(f"{error}\n{hint}") from None
        self.definition.binding.add_kernel(kernel)
        return kernel

    def shape(self, rule: Function) -> Function:
        """Decorator: set the function that computes output shapes the signature leaves open.

        Compiled kernels that are defined afterwards receive those outputs to fill.

        Args:
            rule: Takes the input shapes (None for an absent input) and, after `*`, any
                attributes. Returns the output's shape, or a tuple of shapes.

        Returns:
            `rule`, unchanged.

        Example:
            >>> @ortlab.op
            ... def Flip(x: Float) -> Float:
            ...     return x.T
            >>> @Flip.shape
            ... def flipped(x):
            ...     return x[::-1]
        """
        self.definition.set_shape_function(rule)
        return rule

    def node(self, inputs: Names, outputs: Names, **attributes: Any) -> onnx.NodeProto:
        """Create an ONNX node of this op.

        Args:
            inputs: The input tensor name or names. None or "" omits an optional input.
            outputs: The output tensor name or names.
            **attributes: Attribute values. `name=` names the node, unless the op has an
                attribute called `name`.

        Returns:
            The node.

        Raises:
            SignatureError: The arguments do not match the op's signature.

        Example:
            >>> @ortlab.op
            ... def Shift(x: Float[...], *, offset: float) -> Float[...]:
            ...     return x + offset
            >>> node = Shift.node("x", "y", offset=1.0, name="shift")
        """
        return self.definition.make_node(inputs, outputs, **attributes)

    def check(self, /, *inputs: Any, **attributes: Any) -> None:
        """Compare every kernel with the NumPy reference, on given and generated inputs.

        Prints one line if all kernels pass.

        Args:
            *inputs: Example inputs. They also set the range and the order of generated values.
            **attributes: Attribute values.

        Raises:
            CheckError: A kernel is incorrect. The message has the smallest failing case.

        Example:
            >>> @ortlab.op
            ... def Halve(x: ortlab.Float32[...]) -> ortlab.Float32[...]:
            ...     return x / 2
            >>> kernel = Halve.native("KERNEL { *out = x / 2; }")
            >>> Halve.check()
        """
        from ortlab.verify.check import check_op

        print_output(check_op(self.definition, inputs, attributes))

    def benchmark(
        self,
        /,
        *inputs: Any,
        sizes: Sizes = None,
        threads: int | Sequence[int] | None = None,
        against: Any = None,
        **attributes: Any,
    ) -> "Benchmark":
        """Time all kernels on the same inputs.

        Args:
            *inputs: Example inputs.
            sizes: Element counts to scale the inputs to, or values for a named size, such as
                `{"n": [64, 512]}`.
            threads: The thread count or counts.
            against: An ONNX model that takes the same inputs, or a dict of models by name.
            **attributes: Attribute values.

        Returns:
            The timings, which a notebook displays as a table and a plot.

        Raises:
            OrtlabError: An argument is invalid, or no kernel can run.

        Example:
            >>> @ortlab.op
            ... def Increment(x: Float[...]) -> Float[...]:
            ...     return x + 1
            >>> timings = Increment.benchmark(np.ones(1000, np.float32), threads=1)
        """
        from ortlab.profiling.benchmark import benchmark_kernels

        return benchmark_kernels(
            self.definition, inputs, attributes, sizes=sizes, threads=threads, against=against
        )

    def tune(self, /, *inputs: Any, sizes: Sizes = None, **attributes: Any) -> "Tuning":
        """Select the fastest correct kernel, tile and batch count for each input size.

        The selection lasts until a kernel is defined, or selected with `use`.

        Args:
            *inputs: Example inputs.
            sizes: Element counts to scale the inputs to, or values for a named size. The
                default is the inputs' size and several smaller ones.
            **attributes: Attribute values.

        Returns:
            The selection for each size, and the kernels that failed `check`.

        Raises:
            CheckError: No CPU kernel passes `check`.

        Example:
            >>> @ortlab.op
            ... def Decrement(x: ortlab.Float32[...]) -> ortlab.Float32[...]:
            ...     return x - 1
            >>> tuning = Decrement.tune(np.ones(1000, np.float32), sizes=[1000])
        """
        from ortlab.api.tuning import check_and_tune

        return check_and_tune(self.definition, inputs, attributes, sizes)


class _KernelSelection(AbstractContextManager[None]):
    """The result of `use`. A notebook displays nothing for it; a `with` block restores on exit."""

    def __init__(self, restore: Callable[[], None]) -> None:
        self._restore = restore

    def __exit__(self, *_: object) -> None:
        self._restore()

    def _ipython_display_(self) -> None:
        pass


def _unpickle_op(_: None, serialized_op: Any) -> Op:
    from ortlab.api.pickling import deserialize_op

    definition = deserialize_op(serialized_op)
    return Op(definition, definition.reference.function if definition.reference else empty_body)


def _to_name_tuple(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


@overload
def op(function: Function, /) -> Op: ...


@overload
def op(
    *,
    domain: str = ...,
    name: str | None = ...,
    version: int = ...,
    outputs: str | Sequence[str] | None = ...,
    inplace: Pairs = ...,
    alias: Pairs = ...,
) -> Callable[[Function], Op]: ...


def op(
    function: Function | None = None,
    /,
    *,
    domain: str = "ortlab",
    name: str | None = None,
    version: int = 1,
    outputs: str | Sequence[str] | None = None,
    inplace: Pairs = None,
    alias: Pairs = None,
) -> Any:
    """Decorator: define and register a custom op. Running it again updates live sessions.

    Args:
        function: Its positional parameters are tensors, annotated like `Float[..., "n"]`, and
            its keyword-only parameters are attributes. Its body is the op's NumPy kernel, and
            the reference for all other kernels; it may be `...`.
        domain: The ONNX domain.
        name: The op type. The default is the function's name.
        version: The first opset version of `domain` that has this definition.
        outputs: Names for the outputs, instead of `out` or `out0`, `out1`, ...
        inplace: An input whose memory an output may reuse: "x", or `{"x": "out1"}`.
        alias: An input of which an output is a read-only view, in the same notation.

    Returns:
        The op, or a decorator if `function` is omitted.

    Raises:
        SignatureError: The signature is invalid, or the name is that of a built-in op.

    Example:
        >>> @ortlab.op(domain="com.acme")
        ... def RmsNorm(x: Float[..., "n"], *, eps: float = 1e-6) -> Float[..., "n"]:
        ...     return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)
        >>> y = RmsNorm(np.float32([[3, 4]]))
    """
    if function is not None and not callable(function):
        raise SignatureError(f"`domain` is keyword-only: use @ortlab.op(domain={function!r})")
    scope = dict(sys._getframe(1).f_locals)

    def define_op(function: Function) -> Op:
        if not inspect.isfunction(function):
            raise SignatureError(f"an op is defined by a Python function, not {function!r}")
        op_name = function.__name__ if name is None else name
        try:
            signature = parse_signature(
                function, outputs=outputs, inplace=inplace, alias=alias, scope=scope
            )
            return Op(registry.define_op(function, signature, domain, op_name, version), function)
        except SignatureError as error:
            raise SignatureError(f"{op_name}: {error}") from None

    return define_op if function is None else define_op(function)
