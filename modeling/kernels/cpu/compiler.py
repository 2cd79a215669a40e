"""Compiles a traced kernel for this processor, keeps its machine code on disk, and runs it on torch's own threads."""

import ctypes
import functools
import hashlib
import inspect
import os
import struct
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import llvmlite
import llvmlite.binding as llvm
import torch

from modeling.kernels.cpu.language import Pointer, Target, Trace, Value, tracing

Int: TypeAlias = Annotated[Value, "q"]
Float: TypeAlias = Annotated[Value, "d"]
Address: TypeAlias = Int
"""A tensor's `data_ptr()`, or 0 for None."""
Launch: TypeAlias = Callable[..., None]
"""Takes the number of threads, and then a kernel's arguments, with those of a NamedTuple spread out."""

PARALLEL_WORK = 1 << 16
"""Fewer multiplications than this take less time than it does to wake the other threads."""
_OPENMP = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num")
_MODULE = """
define internal void @body(ptr %shared) #0 {{
  {stack}
  %arguments = load ptr, ptr %shared
  %counters = getelementptr i64, ptr %shared, i64 8
  {code}
  ret void
}}
define void @launch(ptr %arguments) #0 {{
  %shared = alloca [16 x i64], align 64
  store [16 x i64] zeroinitializer, ptr %shared
  store ptr %arguments, ptr %shared
  %threads = load i32, ptr %arguments
  call void @GOMP_parallel(ptr @body, ptr %shared, i32 %threads, i32 0)
  ret void
}}
declare void @GOMP_parallel(ptr, ptr, i32, i32)
{declarations}
attributes #0 = {{ nounwind "min-legal-vector-width"="512" "probe-stack"="inline-asm" }}
"""
_lock = threading.Lock()
_engines: list[llvm.ExecutionEngine] = []
"""They own the memory that the code lies in."""


def _flags() -> dict[str, bool]:
    return llvm.get_host_cpu_features()


@functools.cache
def host_target() -> Target:
    """It follows torch's choice of instructions, and so `ATEN_CPU_CAPABILITY`."""
    avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return Target(avx512, avx512 and _flags()["avx512bf16"])


@functools.cache
def has_amx() -> bool:
    return host_target().bfloat16 and _flags()["amx-bf16"]


@functools.cache
def link_openmp() -> None:
    """Let kernels call the OpenMP runtime that torch has loaded, so that there is one pool of threads."""
    libraries = ctypes.CDLL(torch._C.__file__)
    for name in _OPENMP:
        llvm.add_symbol(name, ctypes.cast(getattr(libraries, name), ctypes.c_void_p).value)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()


def _machine(target: Target) -> llvm.TargetMachine:
    level = "x86-64-v4" if target.avx512 else "x86-64-v3"
    features = "+avx512bf16" if target.bfloat16 else ""
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(level, features, jit=True)


def _fields(annotation: Any) -> Iterator[str]:
    """The `struct` codes of an argument."""
    if hasattr(annotation, "_fields"):
        yield from (code for field in annotation.__annotations__.values() for code in _fields(field))
    else:
        yield annotation.__metadata__[0]


def _argument(annotation: Any, offsets: Iterator[int]) -> Any:
    if hasattr(annotation, "_fields"):
        return annotation(*(_argument(field, offsets) for field in annotation.__annotations__.values()))
    bits = Pointer(Value("%arguments", "ptr"), torch.int64)[next(offsets)]
    return bits if annotation is Int else bits.view("double").to("float")


def _compile(body: Callable[..., None], annotations: list[Any], target: Target) -> bytes:
    token = tracing.set(trace := Trace(target))
    try:
        offsets = iter(range(1, 1 << 10))
        body(*(_argument(annotation, offsets) for annotation in annotations))
    finally:
        tracing.reset(token)
    parts = {name: "\n".join(getattr(trace, name)) for name in ("stack", "code", "declarations")}
    module, machine = llvm.parse_assembly(_MODULE.format(**parts)), _machine(target)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


@functools.cache
def _sources_digest() -> str:
    """Of all that kernels are traced from, which includes the definitions' constants."""
    kernels = Path(__file__).parents[1]
    sources = sorted([*kernels.glob("cpu/*.py"), *kernels.glob("reference/*.py")])
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def _cached(key: str, build: Callable[[], bytes]) -> bytes:
    """Machine code from the user's cache folder. A file that is damaged, or cannot be written, costs a compilation."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "modeling", "cpu-kernels")
    file = folder / hashlib.sha256(f"{key} {llvmlite.__version__} {_sources_digest()}".encode()).hexdigest()
    with suppress(OSError):
        content = file.read_bytes()
        if hashlib.sha256(content[32:]).digest() == content[:32]:
            return content[32:]
    code = build()
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
            draft.write(hashlib.sha256(code).digest() + code)
        os.replace(draft.name, file)
    return code


def kernel(function: Callable[..., None]) -> Callable[..., Launch]:
    """`kernel(function)(*constants)(threads, *arguments)` runs `function(*constants, *arguments)` on each thread.

    The constants are the positional-only parameters, and each set of them is compiled once. The other parameters are
    annotated as `Int`, `Float`, `Address`, or a NamedTuple of those.
    """
    parameters = inspect.signature(function).parameters.values()
    annotations = [parameter.annotation for parameter in parameters if parameter.kind != parameter.POSITIONAL_ONLY]
    pack = struct.Struct("q" + "".join(code for annotation in annotations for code in _fields(annotation))).pack

    @functools.cache
    def specialise(*constants: Hashable) -> Launch:
        target, body = host_target(), functools.partial(function, *constants)
        with _lock:
            link_openmp()
            key = f"{function.__module__}.{function.__name__}{constants} {target}"
            code = _cached(key, lambda: _compile(body, annotations, target))
            _engines.append(engine := llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target)))
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            run = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(engine.get_function_address("launch"))

        def launch(*arguments: float) -> None:
            run(packed := pack(*arguments))
            if _thread.launches is not None:
                _thread.launches.append(functools.partial(run, packed))

        return launch

    return specialise


def threads_for(work: int) -> int:
    """All or one: OpenMP would end threads for a team of any other size, and start them again for the next."""
    return torch.get_num_threads() if work >= PARALLEL_WORK else 1


class _Thread(threading.local):
    workspace: torch.Tensor | None = None
    size = address = 0
    launches: list[Callable[[], Any]] | None = None


_thread = _Thread()


def workspace(floats: int) -> int:
    """The address of memory that is the calling thread's until it asks again."""
    if floats > _thread.size:
        _thread.workspace = memory = torch.empty(floats, dtype=torch.float32, device="cpu")
        _thread.size, _thread.address = floats, memory.data_ptr()
    return _thread.address


@contextmanager
def recording(launches: list[Callable[[], Any]]) -> Iterator[None]:
    """Append to `launches` what repeats each launch of this thread. They get new workspaces, so any thread may."""
    before = dict(vars(_thread))
    try:
        _thread.launches, _thread.size = launches, 0
        yield
    finally:
        vars(_thread).clear()
        vars(_thread).update(before)
