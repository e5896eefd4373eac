"""Operators, each from one annotated function. docs/internals/adding-an-operator.md shows how.

A call takes the cheapest of three ways that serves it: straight to the function; through an autograd node; or through
torch's dispatcher, where compilers, modes and tensor subclasses see one opaque operator.
"""

import inspect
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar, cast, get_args, get_origin, get_type_hints

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._ops import add_op_namespace_prefix, ops
from . import compiled
from .signature import Signature
from .torch_compat import is_intercepted, is_transformed

P = ParamSpec("P")
R = TypeVar("R")

Gradients = dict[str, Tensor | None]  # by the name of the input; one that is left out has none

NAMES: list[str] = []  # of every operator declared so far, with the namespace

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, NoneType))


def is_plain(tensors: Sequence[Any]) -> bool:
    """Whether these are ordinary tensors with values, or None after the first, and nothing watches or derives them."""
    return not (
        torch.compiler.is_compiling()
        or not _PLAIN_TYPES.issuperset(map(type, tensors))
        or tensors[0] is None
        or tensors[0].is_meta
        or is_intercepted()
    )


def suits_operator(tensors: Sequence[Any]) -> bool:
    """Whether an opaque operator can stand for PyTorch code on these: they are of no subclass, and in no transform."""
    for x in tensors:
        if x is not None and type(x) is not Tensor and type(x) is not torch.nn.Parameter:
            return False
    return torch.compiler.is_compiling() or not is_transformed()


def needs_gradient(values: Sequence[Any]) -> bool:
    """Whether autograd would record a call of these, which may be a whole record."""
    for x in values if torch.is_grad_enabled() else ():  # noqa: SIM110, as a generator takes twice as long
        if isinstance(x, Tensor) and x.requires_grad:
            return True
    return False


def is_direct(tensors: Sequence[Any]) -> bool:
    """Whether a kernel may read and write these with no operator around it."""
    return is_plain(tensors) and not (torch.is_grad_enabled() and needs_gradient(tensors))


def refuse_tangents(user: str, values: Sequence[Any], hint: str = "") -> None:
    """An operator would drop them in silence."""
    if any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in values):
        raise RuntimeError(f"{user} has no forward-mode derivative{hint}")


def tensors_in(*values: Any) -> list[Tensor]:
    """The tensors among these values, and among the fields of those that are records."""
    return [x for value in values for x in (value if isinstance(value, tuple) else (value,)) if isinstance(x, Tensor)]


def empty_gradients(**inputs: Tensor | None) -> Gradients:
    """Contiguous room for the gradient of each input that is present."""
    return {name: None if x is None else x.new_empty(x.shape) for name, x in inputs.items()}


def operator(name: str, **options: Any) -> Callable[[Callable[P, R]], "Operator[P, R]"]:
    """Make a function an operator. The options are those of `Operator`."""
    return lambda function: Operator(name, function, **options)


class Operator(Generic[P, R]):
    """A function that is registered with torch for every device. Its annotations are the schema.

    A parameter is a tensor, int, float, bool, str or dtype, a NamedTuple of those, or any of these or None; the first
    tensor is required. It returns None, a tensor, `Gradients`, or a tuple of tensors and NamedTuples of tensors, any
    of which may be None. A result is never an alias of an argument.

    The options are in the table of docs/internals/adding-an-operator.md. It needs one of `fake`, which takes the
    arguments and returns the results unfilled, and `fill`. Without `user`, tangents are dropped and not refused.
    """

    def __init__(
        self,
        name: str,
        function: Callable[P, R],
        *,
        fake: Callable[..., Any] | None = None,
        fill: Callable[..., Any] | None = None,
        results: Sequence[str] = (),
        mutates: Sequence[str] = (),
        backward_of: "Operator[Any, Any] | None" = None,
        any_strides: bool = False,
        user: str = "",
        hint: str = "",
    ) -> None:
        if (fake is None) == (fill is None):
            raise TypeError(f"the operator {name} needs either fake or fill")
        self.name, self.function, self._fake, self._fill = add_op_namespace_prefix(name), function, fake, fill
        self.user: str = user if backward_of is None else backward_of.user
        self.hint: str = hint if backward_of is None else backward_of.hint
        self.inputs, returns = _parameters(function), get_type_hints(function)["return"]
        self._form = get_origin(returns) or returns  # dict, tuple, Tensor or NoneType
        if self._form is dict and backward_of is not None:
            self.outputs: Signature = Signature((x, Tensor | None) for x in backward_of.inputs.tensors)
        else:
            kinds = get_args(returns) if self._form is tuple else () if returns is NoneType else (returns,)
            names = results or (["out"] if len(kinds) == 1 else [f"out{i}" for i in range(len(kinds))])
            self.outputs = Signature(zip(names, kinds, strict=True))
        written = [x for given in mutates for x in self.inputs.members.get(given, [given])]
        self._tensors, self._written = (
            [self.inputs.names.index(x) for x in xs] for xs in (self.inputs.tensors, written)
        )
        self._node: Any = None  # the autograd node of plain calls, if it has a gradient

        layout = (torch.Tag.flexible_layout,) if any_strides else ()
        torch.library.define(self.name, self._schema(written), tags=(torch.Tag.pt2_compliant_tag, *layout))
        torch.library.impl(self.name, "default", self._kernel)
        allocate: Callable[..., Any] = fake or function
        torch.library.register_fake(self.name, lambda *flat: self._pack(allocate(*self.inputs.group(flat))))
        self.overload = getattr(ops, name).default
        NAMES.append(self.name)
        if backward_of is not None:
            backward_of.differentiate(cast(Any, self))
            self._set_autograd(lambda ctx, inputs, output: None, self._refuse_second_order)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Without a gradient of its own it records none."""
        arguments = (*args, *[kwargs[x] for x in list(self.inputs.members)[len(args) :]]) if kwargs else args
        flat = self.inputs.flatten(arguments)
        tensors = [flat[i] for i in self._tensors]
        if self._node is None and needs_gradient(tensors):
            with torch.no_grad():
                return self(*args, **kwargs)
        if not is_plain(tensors):
            if self.user:
                refuse_tangents(self.user, tensors, self.hint)
            return self._unpack(self.overload(*flat))
        if self._node is not None and needs_gradient(tensors):
            return self._unpack(self._node.apply(*flat))
        return self._run(arguments, flat)

    def fill(self, *operands: Any) -> None:
        """Takes the arguments and then the results, and writes those unseen by autograd and tracers."""
        assert self._fill is not None, f"{self.name} was declared with fake"
        self._fill(*operands)

    def differentiate(
        self, gradient: Callable[..., Gradients], keep: Callable[..., dict[str, Any]] | None = None
    ) -> None:
        """Give it a gradient, an operator or a plain function, whose parameters ask by name for what it needs.

        - The name of an input or of a result: that value, kept from the forward pass.
        - `d<result>`: that result's gradient; if it was unused, None where the annotation allows and else zeros. A
          result whose gradient is not asked for is not differentiable.
        - `needs_<input>`: whether that input's gradient is wanted.

        `keep(*arguments, *results)` may return the values to keep instead, under any names.
        """
        asked = gradient.inputs if isinstance(gradient, Operator) else _parameters(gradient)
        inputs, outputs = self.inputs.names, self.outputs.names
        fed = {i: f"d{x}" for i, x in enumerate(outputs) if f"d{x}" in asked.types}
        required = [i for i, name in fed.items() if asked.types[name] is Tensor]
        needs = {f"needs_{x}": i for i, x in enumerate(inputs) if f"needs_{x}" in asked.types}
        kept = {x: i for i, x in enumerate(inputs + outputs) if x in asked.types}
        if clash := set(inputs) & {*outputs, *fed.values()}:
            raise TypeError(f"{self.name} has inputs and results with the same names: {sorted(clash)}")
        if keep is None and (unknown := asked.types.keys() - {*fed.values(), *needs, *kept}):
            raise TypeError(f"the gradient of {self.name} asks for {sorted(unknown)}, which it does not have")

        def setup(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            results = output if len(outputs) > 1 else (output,)
            if keep is None:
                everything = (*inputs, *results)
                ctx.kept = {name: everything[i] for name, i in kept.items()}
            else:
                ctx.kept = keep(*self.inputs.group(inputs), *self.outputs.group(results))
            ctx.saved_names = [name for name, x in ctx.kept.items() if isinstance(x, Tensor)]
            ctx.save_for_backward(*map(ctx.kept.pop, ctx.saved_names))
            ctx.mark_non_differentiable(*[x for i, x in enumerate(results) if x is not None and i not in fed])
            ctx.set_materialize_grads(False)  # each tensor of zeros would be a launch
            ctx.layouts = {i: (x.shape, x.dtype, x.device) for i in required if (x := results[i]) is not None}

        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            values = ctx.kept | dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
            values |= {name: grads[i] for i, name in fed.items()}
            values |= {name: ctx.needs_input_grad[i] for name, i in needs.items()}
            for i, (shape, dtype, device) in ctx.layouts.items():
                if grads[i] is None:
                    values[fed[i]] = torch.zeros(shape, dtype=dtype, device=device)
            return tuple(map(gradient(*asked.group([values[x] for x in asked.names])).get, inputs))

        self._set_autograd(setup, backward)

    def _set_autograd(self, setup: Callable[..., None], backward: Callable[..., Any]) -> None:
        """The same two functions serve the dispatcher and, without its two round trips, plain calls."""

        def forward(ctx: Any, *flat: Any) -> Any:
            output = self._kernel(*flat)
            setup(ctx, flat, output)
            return output

        if self._node is None:  # torch takes one registration, so it looks the functions up when it needs them
            torch.library.register_autograd(
                self.name,
                lambda *given: self._node.backward(*given),
                setup_context=lambda ctx, inputs, output: self._node.setup(ctx, inputs, output),
            )
        methods = {"forward": forward, "backward": backward, "setup": setup}
        name = self.name.partition("::")[2].title().replace("_", "")
        self._node = type(name, (torch.autograd.Function,), {x: staticmethod(f) for x, f in methods.items()})

    def _refuse_second_order(self, ctx: Any, *grads: Any) -> NoReturn:
        raise RuntimeError(f"{self.user} has no double backward{self.hint}")

    def _schema(self, written: list[str]) -> str:
        def prototype() -> None: ...

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(name, kind, annotation=x) for name, x in self.inputs.types.items()]
        prototype.__signature__ = inspect.Signature(parameters, return_annotation=None)  # type: ignore[attr-defined]
        # torch infers no optional results.
        returns = ", ".join("Tensor" if x is Tensor else "Tensor?" for x in self.outputs.types.values())
        return f"{torch.library.infer_schema(prototype, mutates_args=written).partition(' -> ')[0]} -> ({returns})"

    def _run(self, arguments: Sequence[Any], flat: Sequence[Any]) -> R:
        function: Callable[..., R] = self.function
        result: Any = function(*arguments)
        if self._fill is not None:
            self._fill(*arguments, *(result.values() if self._form is dict else self._members(result)))
        if self._written:  # so that a backward which saved the old values raises
            torch.autograd.graph.increment_version([flat[i] for i in self._written if flat[i] is not None])
        return result

    def _kernel(self, *flat: Any) -> Any:
        return self._pack(self._run(self.inputs.group(flat), flat))

    def _members(self, result: Any) -> Sequence[Any]:
        return result if self._form is tuple else () if self._form is NoneType else (result,)

    def _pack(self, result: Any) -> Any:
        """From what the function returns to what the dispatcher does."""
        names = self.outputs.names
        flat = [result.get(x) for x in names] if self._form is dict else self.outputs.flatten(self._members(result))
        return tuple(flat) if len(flat) > 1 else flat[0] if flat else None

    def _unpack(self, output: Any) -> Any:
        flat = output if len(self.outputs.names) > 1 else (output,)
        if self._form is dict:
            return dict(zip(self.outputs.names, flat, strict=True))
        values = self.outputs.group(flat)
        return tuple(values) if self._form is tuple else values[0] if values else None


def _parameters(function: Callable[..., Any]) -> Signature:
    hints = get_type_hints(function)
    return Signature(((name, hints[name]) for name in inspect.signature(function).parameters), bare_first=True)


def complete_compiled(name: str) -> None:
    """Register what a compiled operator leaves to Python."""
    # It only writes into tensors that it is given. Its fake says that it has not run: one meta tensor among real ones
    # is enough to send a call there.
    torch.library.register_fake(name, lambda *arguments: compiled.REFUSED)
    # It is called below autograd only, whose generic fallback would cost the host microseconds.
    torch.library.impl(name, "Autograd", torch.library.fallthrough_kernel)


for _name in compiled.OPS:
    complete_compiled(_name)
