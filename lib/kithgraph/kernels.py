"""The decorator that compiles a kernel with numba and caches its machine code.

numba would give every function, including each callee and NumPy overload, its own wrappers and
machine code, although callers link only its LLVM IR. Here only a kernel that Python calls has them.
"""

import contextlib
import functools
import gc
import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast, overload

import llvmlite.binding as llvm
import numba
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher, cpu_target

from kithgraph.kernel_cache import KernelCache

F = TypeVar("F", bound=Callable[..., Any])

log = logging.getLogger(__name__)

_OPTIONS = {"nopython": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


@overload
def kernel(function: F, /) -> F: ...
@overload
def kernel(**options: Any) -> Callable[[F], F]: ...
def kernel(function: F | None = None, /, **options: Any) -> F | Callable[[F], F]:
    """Compile `function` with numba on first call, without the GIL, and cache it if possible."""

    def create_dispatcher(function: F) -> F:
        """Return the dispatcher of `function`, with numba's `options`."""
        if numba.config.DISABLE_JIT:
            return function
        return cast(F, _KernelDispatcher(function, {}, _OPTIONS | options))

    return create_dispatcher if function is None else create_dispatcher(function)


class _KernelDispatcher(CPUDispatcher):  # type: ignore[misc]
    """A kernel as Python calls it. Other kernels call `_callee`, which has no wrapper or cache.

    A process therefore holds at most one cache lock, and takes it after numba's compiler lock, so
    no two processes or threads can deadlock.
    """

    def __init__(self, function: Any, local_types: dict[str, Any], options: dict[str, Any]) -> None:
        super().__init__(function, local_types, options)
        self._kernel_cache = KernelCache(function)

    @functools.cached_property
    def _callee(self) -> Any:
        return CPUDispatcher(self.py_func, {}, self.targetoptions | {"no_cpython_wrapper": True})

    @property
    def _numba_type_(self) -> Any:
        return numba.types.Dispatcher(self._callee)

    def compile(self, signature: tuple[Any, ...]) -> Any:
        """Return the entry point for the argument types `signature`, compiling it on a miss."""
        with global_compiler_lock:
            if signature not in self.overloads and not self._load_overload(signature):
                _log_compilation_once()
                with self._kernel_cache.lock():
                    if not self._load_overload(signature):  # The lock's last holder may have it.
                        with _reduce_compile_work():
                            super().compile(signature)
                        self._kernel_cache.save(signature, self.overloads[signature])
            return self.overloads[signature].entry_point

    def _load_overload(self, signature: tuple[Any, ...]) -> bool:
        """Add the cached code for `signature` to this dispatcher, and return whether it exists."""
        if result := self._kernel_cache.load(signature):
            self.add_overload(result)
        return result is not None


@functools.cache
def _log_compilation_once() -> None:
    log.info("Compiling kernels. They are cached, so later runs start faster")


@contextlib.contextmanager
def _reduce_compile_work() -> Iterator[None]:
    """Use `_LazyCodeLibrary` in the block, and pause the garbage collector's scans of its IR."""
    codegen = cpu_target.target_context.codegen()
    cpu_target.target_context.refresh()  # numba's runtime library needs its machine code.
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, codegen, "_library_class", codegen._library_class)
        codegen._library_class = _LazyCodeLibrary
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield


class _LazyCodeLibrary(JITCodeLibrary):  # type: ignore[misc]
    """A function's optimised IR, which becomes machine code only when its address is requested."""

    _has_machine_code = False

    def add_ir_module(self, ir_module: Any) -> None:
        """Add `ir_module`, unless it is the C wrapper of one of numba's own overloads."""
        if ir_module.name != "cfunc_wrapper":
            super().add_ir_module(ir_module)

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> Any:
        """Return the address of the function `name`, or 0 if this library does not define it."""
        self._ensure_finalized()
        if not any(function.name == name for function in self.get_defined_functions()):
            self._define_environments()
            return 0
        if not self._has_machine_code:
            self._has_machine_code = True
            super()._finalize_final_module()
        return super().get_pointer_to_function(name)

    def _define_environments(self) -> None:
        """Allocate the global variables in which numba stores each function's environment."""
        definitions = [
            f'@"{variable.name}" = common global i64 0'
            for variable in self._final_module.global_variables
            if variable.linkage == llvm.Linkage.common
        ]
        self._codegen._add_module(llvm.parse_assembly("\n".join(definitions)))
