"""Cut a traced graph at the named operators.

`fx.passes.split_module` cannot serve: it wraps the operators between the pieces in modules too, which costs the host on
every call, and it fails at an operator whose result's size depends on values.
"""

import operator
from collections.abc import Callable, Collection
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, fx

from .._runtime import torch_compat


def check_registered(names: Collection[str]) -> None:
    for name in sorted(names):
        namespace, rest = name.split("::")
        try:
            operator.attrgetter(rest)(getattr(torch.ops, namespace))
        except AttributeError:
            raise ValueError(f"splitting_ops names {name!r}, which is not a registered operator") from None


def is_named(node: fx.Node, names: Collection[str]) -> bool:
    target: Any = node.target
    if isinstance(target, torch_compat.OpOverload):
        return target._schema.name in names or f"{target._schema.name}.{target._overloadname}" in names
    if isinstance(target, torch_compat.OpOverloadPacket):  # the overload is chosen when it runs
        name = target._qualified_op_name
    elif node.op in ("call_function", "call_method"):  # the trace has torch.relu or x.relu(), and not aten::relu
        name = f"aten::{getattr(target, '__name__', target)}"
    else:
        return False
    return any(given.partition(".")[0] == name for given in names)


def split(traced: fx.GraphModule, names: Collection[str], wrap: Callable[[fx.GraphModule], Any]) -> fx.GraphModule:
    """A graph with the same inputs that calls `wrap(piece)` for each run of nodes between the named operators.

    The nodes keep their order, which is all that says who sees an in-place update.
    """
    body = [node for node in traced.graph.nodes if node.op not in ("placeholder", "get_attr", "output")]
    cuts = _cuts(body, names)
    outer, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    root = torch.nn.Module()

    def copy(node: fx.Node) -> None:
        if node.op in ("get_attr", "call_module"):
            first = str(node.target).partition(".")[0]
            setattr(root, first, getattr(traced, first))
        copies[node] = outer.node_copy(node, copies.__getitem__)

    for node in traced.graph.nodes:
        if node.op in ("placeholder", "get_attr"):
            copy(node)
    for is_cut, group in groupby(body, cuts.__contains__):
        nodes = list(group)
        if is_cut or not any(map(_may_launch, nodes)):
            for node in nodes:
                copy(node)
            continue
        piece, inputs, outputs = _extract(traced, nodes)
        name = f"piece_{nodes[0].name}"
        root.add_module(name, wrap(piece))
        results = outer.call_module(name, tuple(copies[node] for node in inputs))
        copies |= {node: outer.call_function(operator.getitem, (results, i)) for i, node in enumerate(outputs)}
    copy(traced.graph.output_node())
    return fx.GraphModule(root, outer)


def _cuts(body: list[fx.Node], names: Collection[str]) -> set[fx.Node]:
    """The named operators, and the switches of torch's modes that reach past one: a replay would not throw them."""
    cuts = {node for node in body if is_named(node, names) or _label(node) == "_set_grad_enabled"}
    position = {node: i for i, node in enumerate(body)}
    for node in reversed(body):  # inner blocks first
        if _label(node).startswith("_enter_"):
            exits = [user for user in node.users if user in position]
            last = max((position[user] for user in exits), default=len(body))
            if not cuts.isdisjoint(body[position[node] : last]):
                cuts.update((node, *exits))
    return cuts


def _label(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "")


def _may_launch(node: fx.Node) -> bool:
    """False for arithmetic on sizes, and for picking one of an operator's results."""
    if node.target is operator.getitem and isinstance(node.args[0], fx.Node):
        return isinstance(node.args[0].meta.get("example_value"), Tensor)
    return not isinstance(node.meta.get("example_value"), torch.SymInt | torch.SymBool | torch.Size)


def _extract(traced: fx.GraphModule, nodes: list[fx.Node]) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node]]:
    """The nodes as a module, with the nodes that it takes and those that it returns."""
    inside = set(nodes)
    needed = dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside)
    inputs = [node for node in needed if node.op != "get_attr"]
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(inputs)}
    for node in (*[node for node in needed if node.op == "get_attr"], *nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return fx.GraphModule(traced, graph), inputs, outputs
