"""All that a program or a script can name in qgemm, as {owner: {member: description}}."""

import argparse
import contextlib
import inspect
import io
import re
import runpy
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch

import qgemm
import qgemm.cli
import qgemm.torch as qt

PACKAGE = Path(qgemm.__file__).parent
REQUIRED = "required"
PLAN = "arch tile cluster stages schedule scheduler split_k swizzle roles smem_bytes "
PLAN += "workspace_bytes predicted_us explain to_json from_json"


def _describe(place, default):
    return f"{place}, {REQUIRED}" if default is inspect.Parameter.empty else f"{place} = {default}"


def _parameters(function):
    described = {}
    for i, (name, x) in enumerate(inspect.signature(function).parameters.items()):
        place = x.kind.description + f" {i}" * (x.kind <= x.POSITIONAL_OR_KEYWORD)
        default = x.default if x.default is x.empty else getattr(x.default, "__name__", None)
        variadic = x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD)
        described[name] = place if variadic else _describe(place, default or repr(x.default))
    return described


def _names(module):
    path = module.__name__
    yield path, dict.fromkeys(module.__all__, "name")
    for name in module.__all__:
        value = getattr(module, name)
        if not isinstance(value, type):
            if callable(value) and type(value).__module__ != "typing":
                yield f"{path}.{name}()", _parameters(value)
            continue
        bases = [base for base in value.__mro__[1:] if not base.__name__.startswith("_")]
        yield f"{path}.{name} bases", {base.__name__: "class" for base in bases}
        if issubclass(value, torch.nn.Module):
            yield f"{path}.{name}.forward()", _parameters(value.forward)
        if not (issubclass(value, Exception) or value is qgemm.Plan or module is qgemm.language):
            constructor = value.__new__ if issubclass(value, tuple) else value.__init__
            yield f"{path}.{name}()", _parameters(partial(constructor, None))


def _attributes():
    """Those that docs/ names."""
    x = torch.empty(64, 64, dtype=torch.bfloat16, device="meta")
    plan = qgemm.plan(qgemm.Spec(), {"a": x, "b": x})
    operators = [name for name in vars(qgemm.language.Value) if re.fullmatch(r"__\w+__", name)]
    documented = {
        "Plan": (plan, PLAN.split()),
        "Kernel": (qgemm.Kernel, ["__call__", "ptx", "cubin", "sass", "resources"]),
        "Kernel.resources": (
            qgemm.compile(plan).resources,
            ["registers", "spill_bytes", "smem_bytes"],
        ),
        "Spec": (qgemm.Spec(), vars(qgemm.Spec())),
        "language.Value": (qgemm.language.Value, ["to"]),
        "torch.Linear": (qt.Linear(8, 8), ["weight", "bias", "fp8"]),
        "torch.GatedMLP": (qt.GatedMLP(8, 8), ["gate_up_proj", "down_proj", "fp8"]),
        "torch.Experts": (qt.Experts(2, 8, 8), ["gate_up_proj", "down_proj", "num_experts", "fp8"]),
    }
    for owner, (value, names) in documented.items():
        yield f"qgemm.{owner} attributes", {n: "attribute" for n in names if hasattr(value, n)}
        for name in names:
            if inspect.isroutine(method := getattr(value, name, None)) and callable(method):
                yield f"qgemm.{owner}.{name}()", _parameters(method)
    defined = [name for name in operators if inspect.isfunction(vars(qgemm.language.Value)[name])]
    yield "qgemm.language.Value operators", dict.fromkeys(defined, "method")
    yield "pins", dict.fromkeys(vars(plan.pins), "keyword")


def _operators():
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("qgemm::"):
            schema = getattr(torch.ops.qgemm, name.removeprefix("qgemm::")).default._schema
            described = {"returns": ", ".join(str(x.type) for x in schema.returns)}
            for i, x in enumerate(schema.arguments):
                place = "keyword" if x.kwarg_only else f"argument {i}"
                default = x.default_value if x.has_default_value() else inspect.Parameter.empty
                written = " written" * bool(x.alias_info and x.alias_info.is_write)
                described[x.name] = _describe(f"{x.type}{written}, {place}", default)
            yield name, described


def _parser_of(main):
    """Stops a command where it would read its arguments."""
    stop = mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    )
    with stop as parse, contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
        main()
    return parse.call_args.args[0]


def _flags(command, parser):
    described, positions = {}, iter(range(len(parser._actions)))
    for action in parser._actions:
        for flag in action.option_strings or [f"argument {next(positions)}"]:
            required = action.required and action.nargs != "*"  # Python 3.12 changed that
            default = inspect.Parameter.empty if required else repr(action.default)
            described[flag] = _describe(f"nargs {action.nargs}", default)
            described |= {f"{flag} {choice}": "choice" for choice in action.choices or ()}
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from _flags(f"{command} {name}", subparser)
    yield f"$ {command}", described


def _commands():
    yield from _flags("qgemm", _parser_of(qgemm.cli.main))
    scripts = {f"benchmarks/{x.name}": x for x in PACKAGE.parent.glob("benchmarks/*.py")}
    yield "scripts", dict.fromkeys(scripts, "script")
    for name, path in scripts.items():
        if "ArgumentParser" in path.read_text():
            with mock.patch("sys.path", [str(path.parent), *sys.path]):  # as Python runs a script
                parser = _parser_of(partial(runpy.run_path, str(path), None, "__main__"))
            yield from _flags(name, parser)


def surface():
    source = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    variables = dict.fromkeys(re.findall(r'"(QGEMM_\w+|XDG_CACHE_HOME)"', source), "variable")
    modules = qgemm, qgemm.language, qgemm.epilogues, qt
    names = [pair for module in modules for pair in _names(module)]
    return dict([*names, *_attributes(), *_operators(), *_commands(), ("environment", variables)])


def breaks(released, today):
    """What a program written for `released` could trip over. Optional additions are free."""
    for owner, members in released.items():
        if owner not in today:
            yield f"{owner} is gone"
            continue
        for name, was in members.items():
            now = today[owner].get(name, "gone")
            gained_default = was.endswith(REQUIRED) and now.startswith(
                was.rpartition(",")[0] + " ="
            )
            if now != was and not gained_default:
                yield f"{owner}: {name} was {was}, and is {now}"
        for name in today[owner].keys() - members.keys():
            if today[owner][name].endswith(REQUIRED):
                yield f"{owner}: {name} is new and required"
