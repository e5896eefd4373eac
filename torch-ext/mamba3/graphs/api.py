"""`capture`, and how it attaches to a function, a method, a module class and a module."""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any, TypeVar, cast

from torch.nn import Module

from .full import FullRunner
from .manager import GraphManager
from .options import Options, check_names, checked
from .piecewise import PiecewiseRunner
from .runner import Runner, runs_as_it_is

Target = TypeVar("Target", bound=Callable[..., Any])

_RUNNERS = "_graph_runners"


def capture(
    mode: str = "full",
    *,
    dynamic_arg_dims: Mapping[str, int | Sequence[int]] | None = None,
    splitting_ops: Sequence[str] | None = None,
    manager: GraphManager | None = None,
) -> Callable[[Target], Target]:
    """Returns a decorator that runs a module class, a module or a function as CUDA graphs.

    The first call with a signature runs for real and is then recorded; later ones replay. With gradients on, without
    a GPU, or inside another capture, the call runs eagerly. A module or a class is changed in place and returned.

    `mode` "full" captures the whole call. "piecewise" traces it with `torch.compile`, runs `splitting_ops` eagerly
    (names such as "mylib::op", or those in `FAKE_OPS`), and captures each piece between them. `dynamic_arg_dims` gives,
    by argument name, the axis or axes whose size varies; all sizes share one set of buffers. `manager` counts and
    bounds the graphs, and None is `default_manager()`.

    An operator's name may include an overload, as in "mylib::op.overload". An argument's dynamic axes apply to every
    tensor inside it. Tensors must be plain and strided.

    A signature is each tensor's shape, strides, dtype and overlap with the others, each scalar's value, the stream, and
    torch's autocast, inference, TF32, determinism, default dtype and attention settings. An argument that is a
    `Parameter`, or shares the storage of a parameter, buffer or closed-over tensor, is read in place. A call also runs
    eagerly under a `torch.func` transform or a dispatch mode, and with a warning if no tensor shows its device. A
    function that has lost 16 graphs before their first replay gets a warning with the cause.

    In full mode, effects that a replay would lose raise RuntimeError: assigning a new tensor to watched state on every
    call, changing a list, dict or shape among the arguments, and returning a tensor that is on another device or needs
    gradients. A change to a watched scalar, such as `self.position += 1`, gets a warning.

    In piecewise mode the splitting operators may wait for the GPU or write to their arguments, and tensors keep their
    strides and aliases across a cut. A function that calls none of them is one piece, with a warning. Changes are
    noticed by the guards of `torch.compile`, and by the address of every tensor that is read in place. One trace serves
    every dynamic size above 1, and a function keeps its 32 most recent traces. The sizes 0 and 1, and each new scalar,
    dtype or other shape, are traced separately. Each piece runs the same kernels as eager code.

    >>> layer = mamba3.graphs.capture(dynamic_arg_dims={"input": 0})(torch.nn.Linear(8, 4))
    >>> layer(torch.ones(2, 8)).shape
    torch.Size([2, 4])
    """
    if callable(mode):
        raise TypeError("mode must be a string; write @capture() with its parentheses")
    options = checked(mode, dynamic_arg_dims, splitting_ops, manager)

    def decorate(target: Any) -> Any:
        if isinstance(target, Module):
            target.forward = _Forward(target, _as_method(target), options)
            return target
        if isinstance(target, type) and issubclass(target, Module):
            cast(Any, target).forward = _method(target.forward, f"{target.__name__}.forward", options)
            return target
        if isinstance(target, type) or not callable(target):
            raise TypeError(f"capture decorates a module class, a module or a function, got {target!r}")
        name = getattr(target, "__name__", type(target).__name__)
        is_method = inspect.isfunction(target) and list(_signature(target).parameters)[:1] == ["self"]
        return (_method if is_method else _function)(target, name, options)

    return decorate


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # a builtin
        return inspect.signature(lambda *args, **kwargs: None)


def _factory(function: Callable[..., Any], bound: bool, name: str, options: Options) -> Callable[[], Runner]:
    signature = _signature(MethodType(function, object()) if bound else function)
    check_names(options, signature, name)
    return functools.partial(
        FullRunner if options.mode == "full" else PiecewiseRunner, function, signature, name, options
    )


def _function(function: Callable[..., Any], name: str, options: Options) -> Callable[..., Any]:
    runner = _factory(function, False, name, options)()

    @functools.wraps(function, updated=())
    def captured(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if runs_as_it_is() else runner(None, args, kwargs)

    return captured


class _Runners:
    """An object's runners, kept in the object so that they die with it. Its copies start with none."""

    def __init__(self, owner: Any = None) -> None:
        self.owner_id = id(owner)
        self.by_factory: dict[Callable[[], Runner], Runner] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Runners, ()


def _method(function: Callable[..., Any], name: str, options: Options) -> Callable[..., Any]:
    factory = _factory(function, True, name, options)

    @functools.wraps(function)
    def captured(self: Any, *args: Any, **kwargs: Any) -> Any:
        if runs_as_it_is():
            return function(self, *args, **kwargs)
        runners = vars(self).get(_RUNNERS)
        if runners is None or runners.owner_id != id(self):  # a shallow copy has the original's
            runners = vars(self)[_RUNNERS] = _Runners(self)
        if factory not in runners.by_factory:
            runners.by_factory[factory] = factory()
        return runners.by_factory[factory](self, args, kwargs)

    return captured


def _as_method(module: Module) -> Callable[..., Any]:
    """The module's present forward, as a function that takes the module first."""
    forward = module.forward
    if isinstance(forward, _Forward):  # the new options replace the old
        return forward.function
    if isinstance(forward, MethodType) and forward.__self__ is module:
        return forward.__func__

    def method(self: Module, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    signature = _signature(forward)
    first = inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)
    cast(Any, method).__signature__ = signature.replace(parameters=[first, *signature.parameters.values()])
    return method


class _Forward:
    """One module's captured forward. Unlike a bound method it makes no cycle, so `del module` frees the graphs."""

    def __init__(self, module: Module, function: Callable[..., Any], options: Options) -> None:
        self.module, self.function = weakref.ref(module), function
        self.runner = _factory(function, True, f"{type(module).__name__}.forward", options)()
        self.__signature__ = self.runner.signature

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if module is None:
            raise ReferenceError("this forward has outlived its module; keep the module, and call that")
        return self.function(module, *args, **kwargs) if runs_as_it_is() else self.runner(module, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Forward, (self.module(), self.function, self.runner.options)
