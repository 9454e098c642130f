"""An epilogue, the prologues and their arguments, as the command line names them."""

import ast
import contextlib
import importlib
import inspect
import os
import runpy
import sys
from collections.abc import Sequence
from configparser import ConfigParser
from dataclasses import replace
from typing import Any

import qgemm
from qgemm.errors import SpecError
from qgemm.frontend.epilogue import Epilogue
from qgemm.frontend.formats import dtypes
from qgemm.frontend.spec import functions_of
from qgemm.testing.template import ProductTemplate, Wanted, trace
from qgemm.values import suggestion

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"} | {
    name: name for name in dtypes.BYTES if name not in dtypes.FLOATS
}
_FLAG_WORDS = ConfigParser.BOOLEAN_STATES  # true, yes, on and 1, and their opposites


def read_epilogue(text: str) -> Epilogue:
    return qgemm.epilogue(_function(text))


def read_prologue(text: str | None) -> Epilogue | None:
    if text is not None and not text.rpartition(":")[0]:
        raise SpecError(f"the prologue {text!r} needs to be module:function or file.py:function")
    return None if text is None else qgemm.prologue(_function(text))


def _function(text: str) -> Any:
    source, _, name = text.rpartition(":")
    if source:
        namespace = _load(source)
    else:
        namespace = {name: getattr(qgemm.epilogues, name) for name in qgemm.epilogues.__all__}
    if name not in namespace:
        where = source or "qgemm.epilogues (name your own as module:function)"
        raise SpecError(f"there is no {name!r} in {where}{suggestion(name, namespace)}")
    return namespace[name]


def _load(source: str) -> dict[str, Any]:
    """Imports as `python -m module` or `python file.py` would."""
    is_file = source.endswith(".py")
    folder = os.path.dirname(os.path.abspath(source)) if is_file else os.getcwd()
    sys.path.insert(0, folder)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # standard output is the plan's
            return runpy.run_path(source) if is_file else vars(importlib.import_module(source))
    except Exception as error:
        raise SpecError(f"{source} cannot be imported: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)


def read_arguments(texts: Sequence[str], template: ProductTemplate) -> dict[str, Any]:
    """Those that were named, and a stand-in for each other one that a function needs."""
    usual = Wanted(template.a if template.a in dtypes.FLOATS else "bfloat16")
    functions: Any = functions_of(template.spec)
    named = dict(_argument(functions, text, usual) for text in texts)
    needed = {}
    for function in functions:
        for name, (role, default) in function.parameters.items():
            if default is inspect.Parameter.empty and name not in named:
                if role == "constexpr":
                    raise SpecError(f"the {function.noun} {function.name} needs --arg {name}=VALUE")
                needed[name] = role
    floats = {name: 1.0 if role == "scalar" else usual for name, role in needed.items()} | named
    integers = floats | {n: Wanted("int64") for n, role in needed.items() if role == "per_row"}
    for arguments in (floats, integers):  # a vector that indexes a table cannot be floats
        with contextlib.suppress(SpecError):
            trace(replace(template, arguments=arguments))
            return arguments
    return floats


def _value(name: str, text: str, default: Any) -> Any:
    """The parameter's default says how a word such as `false` or `none` is meant."""
    word = text.strip().lower()
    if isinstance(default, bool):
        if word not in _FLAG_WORDS:
            raise SpecError(f"--arg {name}={text}: {name} needs to be true or false")
        return _FLAG_WORDS[word]
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text)
    if isinstance(default, str):
        return text
    if word in ("true", "false"):
        return _FLAG_WORDS[word]
    if word in ("none", "null") and default is not inspect.Parameter.empty:
        return None
    with contextlib.suppress(ValueError):
        return float(word)  # such as inf
    if isinstance(default, int | float):
        raise SpecError(f"--arg {name}={text}: {name} needs to be a number")
    return text


def _argument(functions: Sequence[Epilogue], text: str, usual: Wanted) -> tuple[str, Any]:
    head, has_value, value = text.partition("=")
    name, *traits = head.split(":")
    owner = next((x for x in functions if name in x.parameters), None)
    if owner is None:
        taken = (
            f"the {x.noun} {x.name} takes {', '.join(x.keys) or 'no arguments'}" for x in functions
        )
        keys = [key for function in functions for key in function.keys]
        raise SpecError(f"--arg {name}: {'; '.join(taken)}{suggestion(name, keys)}")
    role, default = owner.parameters[name]
    if has_value and traits:
        raise SpecError(f"--arg {text}: {head} names a tensor, which takes no value")
    if has_value:
        return name, _value(name, value, default)
    if name in owner.constexprs:
        if traits or type(default) in (int, float, str):
            raise SpecError(f"--arg {text}: {name} is a ql.constexpr; write {name}=VALUE")
        return name, True
    wanted = usual._replace(dtype="float32") if role == "scalar" else usual
    for trait in traits:
        if trait in DTYPES:
            wanted = wanted._replace(dtype=DTYPES[trait])
        elif trait in ("row", "col"):
            wanted = wanted._replace(layout=trait)
        elif trait == "grouped":
            wanted = wanted._replace(per_group=True)
        else:
            raise SpecError(
                f"--arg {name}: {trait!r} needs to be row, col, grouped, or a dtype "
                f"among {', '.join(DTYPES)}"
            )
    return name, wanted
