"""Writes the epilogue that computes some terms of a region, and gathers its arguments."""

import inspect
from typing import Any

from torch.fx import Node

import qgemm.language as ql
from qgemm.frontend.epilogue import Epilogue
from qgemm.torch.backend.arguments import as_argument, look_up, role_of, table_sizes
from qgemm.torch.backend.editor import Editor
from qgemm.torch.backend.elementwise import rounded
from qgemm.torch.backend.nodes import Size, is_tensor, label_of, value_of
from qgemm.torch.backend.region import Term, in_order

_NAMED_OPERATIONS = 3
_COMMON = ("cast", "clone", "add", "sub", "mul", "div", "neg", "pow")


def operations_of(stored: list[Term]) -> list[str]:
    """Their names, each once."""
    terms = in_order(stored)
    labels = [label_of(x.node) for x in terms if x.kind in ("operation", "reduction")]
    biased = any(x.kind == "product" and x.inputs for x in terms)
    return list(dict.fromkeys(["bias"] * biased + labels))


def write_epilogue(
    editor: Editor, stored: list[Term], rounds_all: bool
) -> tuple[Epilogue, dict[str, Node]]:
    """The product and each stored value are rounded, so that all their readers see one value."""
    terms = in_order(stored)
    arguments: dict[str, Node] = {}
    roles: dict[str, Any] = {}
    names: dict[Any, str] = {}

    def declare(key: Any, role: Any, node: Any) -> None:
        name = names[key] = f"{role.lower()}_{len(names)}"
        roles[name], arguments[name] = role, node

    for term in (term for term in terms if term.kind == "argument"):
        role, node = role_of(term.varying), term.node
        declare(term, role, as_argument(editor, node, term.varying) if is_tensor(node) else node)
        for size in table_sizes(term.varying) if role == "Table" else ():
            if not isinstance(size, int) and size not in names:
                declare(size, "Scalar", editor.size(size))

    def epilogue(acc: ql.Value, **given: Any) -> list[Any]:
        def number(size: Size) -> Any:
            return size if isinstance(size, int) else given[names[size]]

        values: dict[Term, Any] = {}
        for term in terms:
            inputs = [acc] * (term.kind == "product") + [values[x] for x in term.inputs]
            if term.kind == "argument":
                value = given[names[term]]
                if isinstance(value, ql.Table):
                    value = look_up(value, term.varying, number)
            elif term.reduction:
                value = term.reduction.compute(*inputs)
            else:
                value = term.compute(*inputs)
                if (
                    term.kind == "product"
                    or term in stored
                    or (rounds_all and is_tensor(term.node))
                ):
                    value = rounded(value, value_of(term.node).dtype)
            values[term] = value
        return [values[term] for term in stored]

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind, annotation=role) for name, role in roles.items()]
    signature = inspect.Signature([inspect.Parameter("acc", kind), *parameters])
    epilogue.__signature__ = signature  # type: ignore[attr-defined]
    operations = operations_of(stored)
    telling = [name for name in operations if name not in _COMMON] or operations
    epilogue.__name__ = "_".join(["fused", *telling[:_NAMED_OPERATIONS]])
    return Epilogue(epilogue), arguments
