"""The language of the CPU kernels: values whose operators write LLVM IR.

A kernel is traced once. Python's own `for` and `if` therefore unroll and specialise, while `loop` and `when` run in the
compiled code. What changes inside those is a `Variable`. Vectors have 16 lanes, which LLVM splits for AVX2.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Self, TypeAlias

import torch

LANES = 16
_ELEMENTS = {
    torch.float32: "float",
    torch.float16: "half",
    torch.bfloat16: "i16",
    torch.uint8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
}
_BITS = {"double": 64, "float": 32, "half": 16, "bfloat": 16, "i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64}


class Target(NamedTuple):
    """What a processor has beyond AVX2."""

    avx512: bool
    bfloat16: bool
    """The dot product of bfloat16 pairs, and the conversion to them."""


class Trace:
    """The body of the function that is being traced."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.stack: list[str] = []
        self.code: list[str] = []
        self.declarations: dict[str, None] = {}
        self.shared_loops = 0
        self._names = 0

    def name(self) -> str:
        self._names += 1
        return f"v{self._names}"


tracing: ContextVar[Trace] = ContextVar("tracing")
Operand: TypeAlias = "Value | int | float"


def _type(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def emit(instruction: str, element: str = "void", lanes: int = 0) -> "Value":
    trace = tracing.get()
    name = f"%{trace.name()}"
    trace.code.append(instruction if element == "void" else f"{name} = {instruction}")
    return Value(name, element, lanes)


def call(function: str, *arguments: "Value", returns: str = "void", lanes: int = 0) -> "Value":
    """Call an intrinsic of LLVM, or a function of the C library or of OpenMP."""
    head = f"{_type(returns, lanes)} @{function}"
    tracing.get().declarations[f"declare {head}({', '.join(argument.type for argument in arguments)})"] = None
    return emit(f"call {head}({', '.join(map(str, arguments))})", returns, lanes)


def constant(number: float | Sequence[float], element: str) -> "Value":
    if isinstance(number, Sequence):
        return Value(f"<{', '.join(str(constant(lane, element)) for lane in number)}>", element, len(number))
    if element == "float":  # LLVM spells a float as the bits of the equal double.
        return Value("0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", number))).hex(), element)
    return Value(str(int(number)), element)


def _alike(*operands: Operand) -> list["Value"]:
    """The operands in one type. Numbers become constants, and scalars fill the lanes of a vector."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    default = "float" if any(isinstance(operand, float) for operand in operands) else "i64"
    widest = max(values, key=lambda value: value.lanes, default=Value("", default))
    typed = (x.to(widest.element) if isinstance(x, Value) else constant(x, widest.element) for x in operands)
    return [value.broadcast(widest.lanes) for value in typed]


def _operator(integer: str, real: str = "", reflected: bool = False) -> Any:
    def apply(self: "Value", other: Operand) -> "Value":
        left, right = _alike(other, self) if reflected else _alike(self, other)
        instruction = real if left.element == "float" else integer
        return emit(f"{instruction} {left}, {right.name}", "i1" if "cmp" in instruction else left.element, left.lanes)

    return apply


class Value:
    """A scalar, or with `lanes` a vector. Integer division truncates, and `>>` fills with zeros."""

    def __init__(self, name: str, element: str, lanes: int = 0) -> None:
        self._name, self.element, self.lanes = name, element, lanes

    @property
    def name(self) -> str:
        return self._name

    @property
    def type(self) -> str:
        return _type(self.element, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("This value is known only when the kernel runs. Use `when` or `where`.")

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _operator("sdiv"), _operator("srem")
    __xor__, __rrshift__ = _operator("xor"), _operator("lshr", reflected=True)
    unsigned_divide = _operator("udiv")
    __and__, __or__, __lshift__, __rshift__ = _operator("and"), _operator("or"), _operator("shl"), _operator("lshr")
    __lt__, __le__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sle", "fcmp ole")
    __gt__, __ge__ = _operator("icmp sgt", "fcmp ogt"), _operator("icmp sge", "fcmp oge")
    __eq__, __ne__ = _operator("icmp eq", "fcmp oeq"), _operator("icmp ne", "fcmp une")

    def __neg__(self) -> "Value":
        return self * -1

    def to(self, element: str, signed: bool = True) -> "Value":
        """The same numbers in another type."""
        if element == self.element:
            return self
        grows = _BITS[element] > _BITS[self.element]
        match self.element.startswith("i"), element.startswith("i"):
            case True, True:
                conversion = ("sext" if signed else "zext") if grows else "trunc"
            case False, False:
                conversion = "fpext" if grows else "fptrunc"
            case from_integer, _:
                conversion = "sitofp" if from_integer else "fptosi"
        return emit(f"{conversion} {self} to {_type(element, self.lanes)}", element, self.lanes)

    def view(self, element: str) -> "Value":
        """The same bits in another type."""
        lanes = self.lanes * _BITS[self.element] // _BITS[element]
        return emit(f"bitcast {self} to {_type(element, lanes)}", element, lanes)

    def broadcast(self, lanes: int = LANES) -> "Value":
        if self.lanes == lanes:
            return self
        single = emit(f"insertelement <1 x {self.element}> poison, {self}, i32 0", self.element, 1)
        return single.shuffle([0] * lanes)

    def shuffle(self, order: Sequence[int], other: "Value | None" = None) -> "Value":
        """The lanes at `order`, where those of `other` follow this vector's."""
        pair = f"{self}, {self if other is None else other}"
        return emit(f"shufflevector {pair}, {constant(order, 'i32')}", self.element, len(order))

    def lane(self, index: int) -> "Value":
        return emit(f"extractelement {self}, i32 {index}", self.element)


class Variable(Value):
    """A value that `set` and `+=` change, so that it can leave a `loop` or a `when`."""

    def __init__(self, initial: Operand) -> None:
        (value,), trace = _alike(initial), tracing.get()
        super().__init__(f"%{trace.name()}", value.element, value.lanes)
        trace.stack.append(f"{self._name} = alloca {self.type}")
        self.set(value)

    @property
    def name(self) -> str:
        return self.get().name

    def get(self) -> Value:
        """What it holds at this point."""
        return emit(f"load {self.type}, ptr {self._name}", self.element, self.lanes)

    def set(self, value: Operand) -> None:
        emit(f"store {_alike(self, value)[1]}, ptr {self._name}")

    def __iadd__(self, other: Operand) -> Self:  # type: ignore[misc]
        self.set(self + other)
        return self


def full(number: float) -> Value:
    return constant([number] * LANES, "float")


def lane_indices() -> Value:
    return constant(range(LANES), "i32")


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    first, second = (x.broadcast(x.lanes or condition.lanes) for x in _alike(chosen, otherwise))
    return emit(f"select {condition}, {first}, {second}", first.element, first.lanes)


def minimum(first: Operand, second: Operand) -> Value:
    """A NaN in `first` stays, here and in `maximum`."""
    left, right = _alike(first, second)
    return where(right < left, right, left)


def maximum(first: Operand, second: Operand) -> Value:
    left, right = _alike(first, second)
    return where(right > left, right, left)


def intrinsic(name: str, *operands: Operand) -> Value:
    """One of LLVM's functions of float32 values, such as "sqrt"."""
    values = _alike(*operands)
    lanes = values[0].lanes
    return call(f"llvm.{name}.{f'v{lanes}' if lanes else ''}f32", *values, returns="float", lanes=lanes)


def fma(first: Operand, second: Operand, addend: Operand) -> Value:
    return intrinsic("fma", first, second, addend)


def _widened(stored: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.bfloat16:
        return (stored.to("i32", signed=False) << 16).view("float")
    if dtype.is_floating_point:
        return stored.to("float")
    return stored.to("i32" if stored.lanes else "i64", signed=dtype.is_signed)


def _narrowed(value: Value, dtype: torch.dtype) -> Value:
    if dtype != torch.bfloat16:
        return value.to(_ELEMENTS[dtype])
    if tracing.get().target.bfloat16 and value.lanes == LANES:
        return call("llvm.x86.avx512bf16.cvtneps2bf16.512", value, returns="bfloat", lanes=LANES).view("i16")
    bits = value.view("i32")
    return where(value == value, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0).to("i16")


def rounded(value: Value, dtype: torch.dtype) -> Value:
    """The nearest float32 that `dtype` can hold."""
    return _widened(_narrowed(value, dtype), dtype)


class Pointer:
    """An address of `dtype` values. Every floating-point dtype is read as float32, and written from it."""

    def __init__(self, address: Value, dtype: torch.dtype = torch.float32) -> None:
        self.address = address if address.element == "ptr" else emit(f"inttoptr {address} to ptr", "ptr")
        self.dtype, self._element = dtype, _ELEMENTS[dtype]

    def __add__(self, offset: Operand) -> "Pointer":
        return Pointer(emit(f"getelementptr {self._element}, {self.address}, {_alike(offset)[0]}", "ptr"), self.dtype)

    def view(self, dtype: torch.dtype) -> "Pointer":
        return Pointer(self.address, dtype)

    def __getitem__(self, index: Operand) -> Value:
        return _widened(emit(f"load {self._element}, {(self + index).address}, align 1", self._element), self.dtype)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        emit(f"store {_narrowed(_alike(value)[0], self.dtype)}, {(self + index).address}, align 1")

    def load(self, offset: Operand = 0, count: Value | None = None) -> Value:
        """A vector. With a `count`, no more values than that are read, and the other lanes are 0."""
        address, vector = (self + offset).address, _type(self._element, LANES)
        if count is None:
            return _widened(emit(f"load {vector}, {address}, align 1", self._element, LANES), self.dtype)
        operands = address, constant(1, "i32"), lane_indices() < count, Value("zeroinitializer", self._element, LANES)
        return _widened(call(self._masked("load"), *operands, returns=self._element, lanes=LANES), self.dtype)

    def repeated(self, size: int) -> Value:
        """So many bytes, 8 or 16, over and over in a vector of int64."""
        return emit(f"load <{size // 8} x i64>, {self.address}, align 1", "i64", size // 8).shuffle(
            [lane % (size // 8) for lane in range(8)]
        )

    def store(self, offset: Operand, vector: Value, count: Value | None = None) -> None:
        stored, address = _narrowed(vector, self.dtype), (self + offset).address
        if count is None:
            emit(f"store {stored}, {address}, align 1")
        else:
            call(self._masked("store"), stored, address, constant(1, "i32"), lane_indices() < count)

    def _masked(self, access: str) -> str:
        return f"llvm.masked.{access}.v{LANES}{'i' if self._element[0] == 'i' else 'f'}{_BITS[self._element]}.p0"

    def prefetch(self, offset: Operand, level: int = 2) -> None:
        """Ask for a line to be brought into the cache of that level. The address need not be valid."""
        call("llvm.prefetch.p0", (self + offset).address, *(constant(flag, "i32") for flag in (0, 4 - level, 1)))


def local_array(size: int, dtype: torch.dtype = torch.float32) -> Pointer:
    """Unwritten memory on the thread's stack."""
    trace = tracing.get()
    name = f"%{trace.name()}"
    trace.stack.append(f"{name} = alloca [{size} x {_ELEMENTS[dtype]}], align 64")
    return Pointer(Value(name, "ptr"), dtype)


@contextmanager
def when(condition: Value, repeat_from: str | None = None) -> Iterator[None]:
    trace = tracing.get()
    body, after = trace.name(), trace.name()
    emit(f"br {condition}, label %{body}, label %{after}\n{body}:")
    yield
    emit(f"br label %{repeat_from or after}\n{after}:")


def _label() -> str:
    label = tracing.get().name()
    emit(f"br label %{label}\n{label}:")
    return label


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    """`range` in the compiled code, for a positive step."""
    counter, head = Variable(start), _label()
    with when(counter < stop, repeat_from=head):
        yield counter.get()
        counter += step


def shared_loop(count: Operand) -> Iterator[Value]:
    """`range(count)`, of which each thread takes the next index whenever it is free."""
    trace = tracing.get()
    counter = Pointer(Value("%counters", "ptr"), torch.int64) + trace.shared_loops
    trace.shared_loops += 1
    head = _label()
    index = emit(f"atomicrmw add {counter.address}, i64 1 monotonic", "i64")
    with when(index < count, repeat_from=head):
        yield index


def barrier() -> None:
    """Wait until all threads are here."""
    call("GOMP_barrier")


def thread_index() -> Value:
    return call("omp_get_thread_num", returns="i32").to("i64")
