"""Writes the epilogue or the prologue that computes some terms, and gathers its arguments."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.fx import Node

import qgemm.language as ql
from qgemm.torch.backend.arguments import as_argument, block_of, look_up, role_of, table_sizes
from qgemm.torch.backend.editor import Editor
from qgemm.torch.backend.elementwise import rounded
from qgemm.torch.backend.nodes import Size, is_tensor, label_of, value_of
from qgemm.torch.backend.terms import Term, in_order

_NAMED_OPERATIONS = 3
_COMMON = ("cast", "clone", "add", "sub", "mul", "div", "neg", "pow")


class Written(NamedTuple):
    function: Callable[..., Any]
    arguments: dict[str, Node]


def operations_of(results: list[Term]) -> list[str]:
    """Their names, each once."""
    terms = in_order(results)
    labels = [label_of(x.node) for x in terms if x.kind in ("operation", "reduction")]
    biased = any(x.kind == "product" and x.inputs for x in terms)
    return list(dict.fromkeys(["bias"] * biased + labels))


def write_function(
    editor: Editor, results: list[Term], rounds_all: bool, operand: Term | None = None
) -> Written:
    """A prologue of `operand`, or else an epilogue.

    The product and each result are rounded, so that all their readers see one value.
    """
    terms = in_order(results)
    arguments: dict[str, Node] = {}
    annotations: dict[str, Any] = {}
    names: dict[Any, str] = {}

    def declare(key: Any, annotation: Any, node: Any) -> None:
        name = names[key] = f"{'input' if operand is None else 'operand_input'}_{len(names)}"
        annotations[name], arguments[name] = annotation, node

    for term in (term for term in terms if term.kind == "argument" and term is not operand):
        role, node = role_of(term.varying), term.node
        block = block_of(term.varying) if operand and role == "Table" else None
        given = as_argument(editor, node, term.varying) if is_tensor(node) else node
        declare(term, ql.Blocks(*block) if block else role, given)
        for size in table_sizes(term.varying) if role == "Table" and not block else ():
            if not isinstance(size, int) and size not in names:
                declare(size, "Scalar", editor.size(size))

    def function(first: ql.Value, **given: Any) -> Any:
        def number(size: Size) -> Any:
            return size if isinstance(size, int) else given[names[size]]

        values: dict[Term, Any] = {}
        for term in terms:
            inputs = [first] * (term.kind == "product") + [values[x] for x in term.inputs]
            if term.kind == "argument":
                value = first if term is operand else given[names[term]]
                if isinstance(value, ql.Table):
                    value = look_up(value, term.varying, number)
            elif term.is_final:
                continue
            else:
                value = term.compute(*inputs)
                if term.kind == "product" or term in results or rounds_all:
                    value = rounded(value, value_of(term.node).dtype)
            values[term] = value
        if operand:
            return values[results[0]]
        return [
            x.reduction.compute(values[x.inputs[0]]) if x.reduction else values[x] for x in results
        ]

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind, annotation=x) for name, x in annotations.items()]
    signature = inspect.Signature([inspect.Parameter("first", kind), *parameters])
    function.__signature__ = signature  # type: ignore[attr-defined]
    operations = operations_of(results)
    telling = [name for name in operations if name not in _COMMON] or operations
    function.__name__ = "_".join(["fused", *telling[:_NAMED_OPERATIONS]])
    return Written(function, arguments)
