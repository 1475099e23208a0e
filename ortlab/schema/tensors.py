"""Type annotations of inputs and outputs, such as `Float[..., "n"]`."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

from ortlab.errors import SignatureError
from ortlab.schema.dims import Dim, parse_dim
from ortlab.schema.element_types import BY_NAME, ELEMENT_TYPES, ElementType

MAX_RANK = 32


@dataclass(frozen=True, repr=False)
class TensorType:
    """The type of an op's input or output: an element type or a family, and dimensions.

        Float[...]              # elementwise: ortlab loops over `...`
        Float[..., "n"]         # a kernel gets one row; "n" is the same size everywhere
        Int64["?k", 4]          # an output size that depends on the data
        Float32["n"] | None     # optional
        Float32                 # any shape; Float32[()] is a scalar

    Float, Int, Number and Tensor are families: all uses of one in a signature are the same type.
    """

    spelling: str
    elements: tuple[ElementType, ...]
    variable: str | None = None  # The type variable; ports that share it have one element type.
    type_attribute: str | None = None
    dims: tuple[Dim, ...] | None = None
    loops: bool = False
    optional: bool = False
    host: bool = False
    min_arity: int | None = None

    __iter__ = None  # Without this, a subscript would make the type look like a sequence.

    def __getitem__(self, subscript: Any) -> "TensorType":
        if self.dims is not None:
            raise SignatureError(f"{self} already has its dimensions")
        items = subscript if isinstance(subscript, tuple) else (subscript,)
        loops = bool(items) and items[0] is ...
        if ... in items[loops:]:
            raise SignatureError("`...` denotes the loop dimensions, and must come first")
        if len(items) > MAX_RANK:
            raise SignatureError(f"a tensor may have at most {MAX_RANK} dimensions")
        return replace(self, loops=loops, dims=tuple(map(parse_dim, items[loops:])))

    def __call__(self, *dims: Any) -> NoReturn:
        subscript = ", ".join("..." if dim is ... else repr(dim) for dim in dims)
        raise SignatureError(f"dimensions go in square brackets: {self}[{subscript or '...'}]")

    def __or__(self, other: None) -> "TensorType":
        if other is not None:
            raise SignatureError(
                f"{self} | {other}: only `| None` is allowed; for several types use a family, "
                "such as Float or Number"
            )
        return replace(self, optional=True)

    __ror__ = __or__

    def var(self, name: str) -> "TensorType":
        """Returns an independent type variable of this family, identified by `name`."""
        return replace(self, spelling=f'{self.spelling}.var("{name}")', variable=f"var {name}")

    def of(self, attribute: str) -> "TensorType":
        """Returns the type whose element type is the value of the `DType` attribute `attribute`."""
        spelling, variable = f'{self.spelling}.of("{attribute}")', f"of {attribute}"
        return replace(self, spelling=spelling, variable=variable, type_attribute=attribute)

    def mixed(self) -> "TensorType":
        """Returns a variadic type whose tensors may have different element types."""
        return replace(self, spelling=f"{self.spelling}.mixed()", variable=None)

    def at_least(self, count: int) -> "TensorType":
        """Returns a variadic type that requires at least `count` tensors."""
        if not isinstance(count, int) or count < 0:
            raise SignatureError(f"at_least takes a number of tensors, not {count!r}")
        return replace(self, spelling=f"{self.spelling}.at_least({count})", min_arity=count)

    def on_host(self) -> "TensorType":
        """Returns an input type that is in CPU memory under every execution provider."""
        return replace(self, spelling=f"{self.spelling}.on_host()", host=True)

    @property
    def is_mixed(self) -> bool:
        """Whether the tensors of a variadic parameter may have different element types."""
        return self.variable is None and len(self.elements) > 1

    def __repr__(self) -> str:
        text = self.spelling
        if self.dims is not None:
            text += f"[{', '.join(['...'] * self.loops + list(map(repr, self.dims))) or '()'}]"
        return f"{text} | None" if self.optional else text


def _make_concrete_type(name: str) -> TensorType:
    return TensorType(name, (BY_NAME[name],))


def _make_family(name: str, *members: ElementType) -> TensorType:
    return TensorType(name, members, variable=name)


Float = _make_family("Float", *(e for e in ELEMENT_TYPES if e.kind == "float" and e.bits >= 16))
Int = _make_family("Int", *(e for e in ELEMENT_TYPES if e.kind == "int" and e.bits >= 8))
Number = _make_family("Number", *Float.elements, *Int.elements)
Tensor = _make_family("Tensor", *ELEMENT_TYPES)

Float16 = _make_concrete_type("Float16")
BFloat16 = _make_concrete_type("BFloat16")
Float32 = _make_concrete_type("Float32")
Float64 = _make_concrete_type("Float64")
Int4 = _make_concrete_type("Int4")
Int8 = _make_concrete_type("Int8")
Int16 = _make_concrete_type("Int16")
Int32 = _make_concrete_type("Int32")
Int64 = _make_concrete_type("Int64")
UInt4 = _make_concrete_type("UInt4")
UInt8 = _make_concrete_type("UInt8")
UInt16 = _make_concrete_type("UInt16")
UInt32 = _make_concrete_type("UInt32")
UInt64 = _make_concrete_type("UInt64")
Bool = _make_concrete_type("Bool")
String = _make_concrete_type("String")
Float8E4M3FN = _make_concrete_type("Float8E4M3FN")
Float8E4M3FNUZ = _make_concrete_type("Float8E4M3FNUZ")
Float8E5M2 = _make_concrete_type("Float8E5M2")
Float8E5M2FNUZ = _make_concrete_type("Float8E5M2FNUZ")
Float4E2M1 = _make_concrete_type("Float4E2M1")

# Custom ops cannot take these types. They are defined so that using one raises a clear error.
Complex64 = TensorType("Complex64", ())
Complex128 = TensorType("Complex128", ())
Sparse = TensorType("Sparse", ())
