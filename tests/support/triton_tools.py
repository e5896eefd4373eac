"""The package's Triton kernels without a GPU: run in Triton's interpreter, or compiled for a named target.

Inside either context, calls on CPU tensors go to the kernels. Neither sets TRITON_INTERPRET, which would hold for the
whole process.
"""

from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import driver, interpreter
from triton.runtime.jit import JITFunction

from harness import mamba3

# Each target, and the bytes of shared memory that a block may use. sm_80's code must also fit sm_86 and sm_89.
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 99 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024),
}


def _on_the_cpu():
    return patch.object(mamba3._runtime.jit, "unavailable", lambda device: None)


@contextmanager
def interpreted():
    """The interpreter keeps bfloat16 as raw bits, which its `dot` multiplies, and it rounds by truncation. Here both
    are as on a GPU. Other arithmetic on bfloat16 is still wrong, so a kernel widens what it loads."""
    builder = interpreter.InterpreterBuilder
    plain_cast, plain_dot = builder.cast_impl, builder.create_dot

    def cast(self, source, target):
        if (source.dtype.scalar, target.scalar) == (tl.float32, tl.bfloat16):
            bits = torch.from_numpy(np.array(source.data)).bfloat16().view(torch.uint16).numpy()
            return interpreter.TensorHandle(bits, tl.bfloat16)
        if (source.dtype.scalar, target.scalar) == (tl.bfloat16, tl.float32):
            return interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        return plain_cast(self, source, target)

    def dot(self, a, b, *rest):
        a, b = (cast(self, x, tl.float32) if x.dtype.scalar == tl.bfloat16 else x for x in (a, b))
        return plain_dot(self, a, b, *rest)

    def run(kernel, *arguments, **options):
        # Triton's own functions, such as tl.sum, reach the language through tl.core.
        scope = interpreter._patch_lang(tl.sum.fn)
        try:
            return interpreter.InterpretedFunction(kernel.fn).run(*arguments, **options)
        finally:
            scope.restore()

    def call(function, *arguments, **options):
        rewritten = interpreter.InterpretedFunction.rewritten_fn.get(function.fn)
        return (rewritten or interpreter.InterpretedFunction(function.fn).rewrite())(*arguments, **options)

    # The overflow checks report only in debug mode, but always take their time.
    unchecked = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    # It multiplies in float32 whatever the precision, but knows fewer of their names than the compilers do.
    unchecked = replace(unchecked, allowed_dot_input_precisions=(*unchecked.allowed_dot_input_precisions, "bf16x6"))
    with ExitStack() as stack:
        stack.enter_context(patch.object(interpreter.interpreter_builder, "options", unchecked))
        stack.enter_context(_on_the_cpu())
        stack.enter_context(patch.multiple(builder, cast_impl=cast, create_dot=dot))
        stack.enter_context(patch.multiple(JITFunction, run=run, __call__=call))
        stack.enter_context(np.errstate(all="ignore"))
        yield


@contextmanager
def compiled_for(name):
    """Each launch is compiled as it would be on that GPU, and not run. Yields the kernels, by name and then by hash."""
    target, _ = TARGETS[name]
    absent_gpu = SimpleNamespace(
        get_current_device=lambda: name, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )
    kernels, plain_run = defaultdict(dict), JITFunction.run

    def run(kernel, *arguments, **options):
        binary = plain_run(kernel, *arguments, **options | {"warmup": True})
        kernels[kernel.fn.__name__][binary.hash] = binary

    with _on_the_cpu(), patch.object(driver, "_active", absent_gpu), patch.object(JITFunction, "run", run):
        yield kernels


def assert_shared_memory_fits(kernels, name):
    needs = {kernel: max(x.metadata.shared for x in binaries.values()) for kernel, binaries in kernels.items()}
    assert needs and max(needs.values()) <= TARGETS[name][1], needs
