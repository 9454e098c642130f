"""Every private name of torch that qgemm uses, and a fallback for a torch that lacks it.

A fallback is slower, or more cautious, and gives the same results or a refusal.
"""

import inspect
import itertools
import operator
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from qgemm.errors import SpecError

_AUTOCAST_DEVICES = ("cuda", "cpu")
_serials = itertools.count(1)


def _private(name: str, otherwise: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return otherwise


@contextmanager
def _autocast_disabled() -> Iterator[None]:
    enabled = [device for device in _AUTOCAST_DEVICES if torch.is_autocast_enabled(device)]
    for device in enabled:
        torch.set_autocast_enabled(device, False)
    try:
        yield
    finally:
        for device in enabled:
            torch.set_autocast_enabled(device, True)


def _lacks_scaled_mm(*arguments: Any, **keywords: Any) -> Tensor:
    raise RuntimeError("this torch has no _scaled_mm to compare with")


current_device: Callable[[], int] = _private("torch:_C._cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = _private(
    "torch:_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
is_capturing: Callable[[], bool] = torch.cuda.is_current_stream_capturing

# The allocator and the guard of torch.compile's generated code: both far cheaper than Python's.
empty_cuda: Callable[..., Tensor] = _private(
    "torch:_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
_TensorGuards = _private("torch:_C._dynamo.guards.TensorGuards")

any_autocast: Callable[[], bool] = _private(
    "torch:_C._is_any_autocast_enabled",
    lambda: any(map(torch.is_autocast_enabled, _AUTOCAST_DEVICES)),
)
autocast_disabled: Callable[[], Any] = _private("torch:_C._DisableAutocast", _autocast_disabled)

# The fallback assumes a dispatch mode, so every launch goes through an operator that modes can see.
dispatch_modes: Callable[[], int] = _private("torch:_C._len_torch_dispatch_stack", lambda: 1)
# The fallback computes every gradient.
will_execute_node: Callable[[Any], bool] = _private(
    "torch:_C._will_engine_execute_node", lambda node: True
)
_functorch_active = _private("torch:_C._are_functorch_transforms_active")
_knows_dual_level = _private("torch.autograd.forward_ad:_current_level") is not None
_knows_versions = _private("torch:Tensor._version") is not None

_knows_hooks = all(
    hasattr(torch.nn.Module(), f"_{kind}_hooks")
    and hasattr(torch.nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
)
# Without it, logits that nobody reads are computed all the same.
wrapper_subclass = _private("torch:Tensor._make_wrapper_subclass")
# Without it, the operators still check their sizes as they run.
check_at_run_time: Callable[[Any], None] = _private("torch:_check", lambda condition: None)

# What the benchmark compares with.
torch_grouped_mm = _private(
    "torch:_grouped_mm", lambda a, b, offs: torch.nn.functional.grouped_mm(a, b, offs=offs)
)
torch_scaled_mm = _private("torch:_scaled_mm", _lacks_scaled_mm)
torch_int_mm = _private("torch:_int_mm", torch.mm)  # which refuses int8 on a GPU


def may_have_tangents() -> bool:
    """Whether forward-mode differentiation may be at work."""
    return not _knows_dual_level or forward_ad._current_level >= 0


def in_functorch(tensors: Iterable[Tensor]) -> bool:
    """Whether a transform of `torch.func` is at work, on these tensors at least."""
    if _functorch_active:
        return _functorch_active()
    return any(torch.func.debug_unwrap(tensor) is not tensor for tensor in tensors)


def version_of(tensor: Tensor) -> int:
    """It changes when the tensor is written in place. The fallback always changes."""
    return tensor._version if _knows_versions and not tensor.is_inference() else next(_serials)


def _dynamo_hooks() -> tuple[Any, Any, Any]:
    """Dynamo's hooks that run code while it traces, install a guard, and reach a variable."""
    return (
        _private("torch._dynamo.comptime:comptime"),
        _private("torch._dynamo.guards:install_guard"),
        _private(
            "torch._dynamo.comptime:ComptimeVar._i_will_not_complain_if_bc_breaks_VariableTracker"
        ),
    )


def _pending_writes(effects: Any) -> set[int | str]:
    """The ids of objects, and names of globals, that change only once Dynamo's graph has run."""
    written = {key: x for key, x in effects.id_to_variable.items() if effects.is_modified(x)}
    return {*written, *(getattr(x.source, "global_name", key) for key, x in written.items())}


def state_guard(
    state_of: Callable[[Any], Any], reached_by: Callable[[Any], set[int | str]] = lambda _: set()
) -> Callable[[Any], None]:
    """A function that, while Dynamo traces it, has the graph guarded on `state_of` its argument,
    and breaks the graph if it has written to what is `reached_by` the argument.

    The fallback refuses. Asking for it imports Dynamo, which is slow.
    """
    comptime, install, tracker = _dynamo_hooks()
    helpers = _private("torch._dynamo.guards:_get_closure_vars")
    add = _private("torch._dynamo.guards:GuardBuilder.add_python_lambda_leaf_guard_to_root")
    translator = _private(
        "torch._dynamo.comptime:ComptimeContext._i_will_not_complain_if_bc_breaks_InstructionTranslator"
    )

    def refuse(value: Any) -> None:
        raise SpecError("this torch cannot compile a function, object or 0.0 as a ql.constexpr")

    if not (comptime and install and helpers and add and tracker and translator):
        return refuse

    def watch(context: Any, source: Any, read: Callable[[Any], Any]) -> None:
        graph = translator(context).output
        if written := _pending_writes(graph.side_effects):
            scope = {"L": graph.local_scope, "G": graph.global_scope}
            if written & reached_by(read(eval(source.name, helpers() | scope))):
                context.graph_break("the compiled function changes what a ql.constexpr reads")

        def constexpr_state(builder: Any, guard: Any) -> None:
            expression = builder.arg_ref(guard)  # Dynamo's own text for it, such as L['fn']
            state = state_of(read(eval(expression, {**helpers(), **builder.scope})))

            def unchanged(found: Any) -> bool:
                with suppress(SpecError):
                    return state_of(read(found)) == state
                return False

            code = [f"constexpr_unchanged({expression})"]
            add(builder, code, code, {**helpers(), "constexpr_unchanged": unchanged})

        install(source.make_guard(constexpr_state))

    def install_on_value(context: Any) -> None:
        variable = tracker(context.get_local("value"))
        if variable.source is not None:
            return watch(context, variable.source, lambda found: found)
        try:  # it was made in the graph, but may still read globals
            made = variable.as_python_constant()
        except NotImplementedError:
            return context.graph_break("a ql.constexpr that is made in the graph is no constant")
        watch(context, tracker(context.get_local("anchor")).source, lambda _: made)

    def guard(value: Any) -> None:
        anchor = forward_ad  # noqa: F841  (a guard needs a source from outside the graph)
        comptime(install_on_value)

    return guard


def assume_constant_text(function: Callable[..., str]) -> Callable[..., str]:
    """`assume_constant_result` for a function whose arguments may hold users' objects, on which
    torch 2.11's own fails. The fallback is torch's own.

    Asking for it imports Dynamo, which is slow.
    """
    comptime, install, tracker = _dynamo_hooks()
    by_identity = _private("torch._dynamo.guards:GuardBuilder.ID_MATCH")
    user_object = _private("torch._dynamo.variables:UserDefinedObjectVariable")
    if not (comptime and install and tracker and by_identity and user_object):
        return torch.compiler.assume_constant_result(function)
    outside_graph = torch.compiler.disable(function)
    texts: list[str] = []  # Dynamo compiles one frame at a time

    def value_of(variable: Any) -> Any:
        variable = variable.realize()
        if isinstance(variable, user_object) and variable.source:
            install(variable.source.make_guard(by_identity))
            return variable.value
        if variable.python_type() in (tuple, list):
            return variable.python_type()(map(value_of, variable.items))
        return variable.as_python_constant()

    def run(context: Any) -> None:
        try:
            arguments = value_of(tracker(context.get_local("arguments")))
        except NotImplementedError:
            return context.graph_break("this torch cannot make a constant of this ql.constexpr")
        texts.append(function(*arguments))

    @torch.compiler.assume_constant_result
    def take_text() -> str:
        return texts.pop() if texts else ""  # there is none after a graph break

    def call(*arguments: Any) -> str:
        comptime(run)
        return take_text() or outside_graph(*arguments)

    return call


def tensor_guard(*tensors: Tensor) -> Callable[..., bool] | None:
    """A check that others have these types, dispatch keys, devices, dtypes, shapes and strides."""
    static = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
    return _TensorGuards and _TensorGuards(*tensors, **static).check


def likeness_guard() -> Callable[[Any], str]:
    """A function that, while Dynamo traces it, gives an epilogue's handle, and guards the graph
    on `epilogue.likeness[handle]`. The fallback guards it on the handle.

    Asking for it imports Dynamo, which is slow.
    """
    comptime, install, tracker = _dynamo_hooks()
    by_value = _private("torch._dynamo.guards:GuardBuilder.CONSTANT_MATCH")
    attribute = _private("torch._dynamo.source:AttrSource")
    item = _private("torch._dynamo.source:GetItemSource")
    if not (comptime and install and by_value and attribute and item and tracker):
        return lambda epilogue: epilogue.handle
    handles: list[str] = []  # Dynamo compiles one frame at a time

    def install_on_epilogue(context: Any) -> None:
        variable = tracker(context.get_local("epilogue")).realize()
        handle = getattr(getattr(variable, "value", None), "handle", "") if variable.source else ""
        handles[:] = [handle]
        if handle:
            install(item(attribute(variable.source, "likeness"), handle).make_guard(by_value))

    @torch.compiler.assume_constant_result
    def last_handle() -> str:
        return handles.pop() if handles else ""  # there is none where Dynamo skips the frame

    def guard(epilogue: Any) -> str:
        comptime(install_on_epilogue)
        return last_handle() or epilogue.handle

    return guard


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling a module would run a hook. The fallback assumes so."""
    if not _knows_hooks:
        return True
    every = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    )


def register_container(
    kind: type, split: Callable[[Any], tuple[str, dict[str, Any]]], join: Callable[..., Any]
) -> None:
    """Lets `torch.export` and its like find the tensors in an object, which `split` gives after a
    label. The fallback leaves it opaque, and they refuse it."""
    register = _private("torch.utils._pytree:register_pytree_node")
    key = _private("torch.utils._pytree:MappingKey")

    def flatten(value: Any) -> tuple[list[Any], list[str]]:
        label, tensors = split(value)
        return list(tensors.values()), [label, *tensors]

    def unflatten(tensors: Iterable[Any], names: list[str]) -> Any:
        return join(names[0], dict(zip(names[1:], tensors, strict=True)))

    def with_keys(value: Any) -> tuple[list[Any], list[str]]:
        tensors, names = flatten(value)
        return list(zip(map(key, names[1:]), tensors, strict=True)), names

    if register and key:
        name = f"{kind.__module__}.{kind.__name__}"
        register(
            kind, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=with_keys
        )


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether its `compile()` was called. The fallback assumes so."""
    return getattr(module, "_compiled_call_impl", True) is not None


def experts_gate(experts: Any) -> Any:
    """This and the next two are private in name only: transformers' hooks are told to use them."""
    return experts._apply_gate


def norm_after_experts(experts: Any) -> Any:
    has_one = getattr(experts, "has_post_expert_norm", False)
    return experts._apply_post_expert_norm if has_one else None


def attention_implementation(config: Any) -> str:
    return config._attn_implementation


def saves_only_adapters(model: Any) -> bool:
    """Whether transformers' own `add_adapter` was used on a model."""
    return getattr(model, "_hf_peft_config_loaded", False)


def function_of(node: Any) -> type | None:
    """The `torch.autograd.Function` that made a node of autograd's graph, if that is known."""
    return getattr(node, "_forward_cls", None)


def reach_of(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.numel() == 0:
        return 0
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (sum((size - 1) * stride for size, stride in steps) + 1) * tensor.element_size()


def check_not_freed(tensor: Tensor, name: str) -> None:
    """Even torch's own operations may crash on a tensor whose storage was resized to nothing."""
    with suppress(RuntimeError):  # a tensor that has no storage at all
        held = tensor.untyped_storage().nbytes()
        needed = tensor.storage_offset() * tensor.element_size() + reach_of(tensor)
        if tensor.numel() and held < needed:
            raise SpecError(
                f"{name} needs a storage of {needed:,} bytes, but its own holds {held:,}; it was "
                "freed, as FSDP frees a parameter between its uses"
            )


def is_materialized(tensor: Tensor) -> bool:
    """Whether a kernel that reads or writes the tensor's memory reads or writes its value."""
    if tensor.is_neg() or tensor.is_conj():
        return False
    try:
        return tensor.numel() == 0 or tensor.untyped_storage().data_ptr() != 0
    except RuntimeError:  # a ZeroTensor, a sparse tensor, or a subclass that wraps others
        return False


def reaches_operator_as_it_is(tensor: Tensor) -> bool:
    """False if a kernel may write it just before an operator reads it: to resolve a negated view or
    a subclass, or in a traced graph, whose compiler may compute all but its inputs at any time."""
    mode = _private("torch.fx.experimental.proxy_tensor:get_proxy_mode", lambda: None)()
    if mode is None:
        return type(tensor) in (Tensor, torch.nn.Parameter) and is_materialized(tensor)
    with suppress(AttributeError, RuntimeError, TypeError):  # the fallback is False
        unwrap = _private("torch._subclasses.functional_tensor:mb_unwrap_functional_tensor")
        memory = unwrap(tensor).untyped_storage()
        inputs = (node.meta.get("val") for node in mode.tracer.graph.find_nodes(op="placeholder"))
        return not tensor.is_neg() and any(
            isinstance(x, Tensor) and x.untyped_storage() is memory for x in inputs
        )
    return False


def materialized(tensor: Tensor, name: str = "a tensor") -> Tensor:
    """The tensor if its memory is its value, else a copy whose memory is. Gradients pass through.

    It is for real tensors on their way to a kernel, not for those of a tracer.
    """
    if tensor.is_meta:
        return tensor
    check_not_freed(tensor, name)
    if is_materialized(tensor):
        return tensor
    with suppress(RuntimeError, TypeError):  # a subclass may refuse
        copy = tensor.clone()  # it negates, writes a ZeroTensor out, or awaits a collective
        if is_materialized(copy):
            return copy
    raise SpecError(
        f"{name} is a {type(tensor).__name__} with no dense memory of its own; it needs to be a "
        "plain tensor"
    )


def register_backend(backend: Callable[..., Any], name: str) -> None:
    """It imports Dynamo, which is slow. The fallback leaves only the entry point."""
    _private("torch._dynamo:register_backend", lambda *_: None)(backend, name)


class Inductor:
    """As `torch.compile` sets it up. There is no fallback, so only the backend makes one."""

    def __init__(self, mode: str | None, options: dict[str, Any] | None) -> None:
        from torch._inductor import config

        wrapper = torch._TorchCompileInductorWrapper(mode, options, None)
        self.reset: Callable[[], None] = wrapper.reset
        self._config, self._patches = config, wrapper.config

    def setting(self, name: str) -> Any:
        return self._patches.get(name, operator.attrgetter(name)(self._config))

    def compile(
        self,
        module: Any,
        inputs: list[Any],
        rewrite: Callable[[Any], None],
        key: str | None,
        on_inference: Callable[[Any, Sequence[int]], None],
        generates_code: bool,
    ) -> Any:
        """`rewrite` edits each ATen graph, after the user's own passes. Inductor's caches know it
        by `key`, and are off without one. `on_inference` hears which inputs are parameters."""
        from torch._functorch.aot_autograd import make_boxed_func
        from torch._inductor.compile_fx import compile_fx, compile_fx_inner
        from torch._inductor.custom_graph_pass import CustomGraphPass
        from torch._inductor.fx_passes.post_grad import view_to_reshape

        given = self.setting("post_grad_custom_pre_pass") or []
        users = list(given) if isinstance(given, list | tuple) else [given]

        class Passes(CustomGraphPass):
            infers = False

            def __call__(self, graph: Any) -> None:
                for step in users:
                    aware = "is_inference" in inspect.signature(step).parameters
                    step(graph, **{"is_inference": self.infers} if aware else {})
                rewrite(graph)

            def uuid(self) -> Any:
                keys = [key, *(isinstance(x, CustomGraphPass) and x.uuid() for x in users)]
                return repr(keys) if all(keys) else None

        passes = Passes()

        def inner(module: Any, inputs: Any, **details: Any) -> Any:
            passes.infers = bool(details.get("is_inference"))
            if passes.infers:
                on_inference(module.graph, details["static_input_idxs"])
            if generates_code:
                return compile_fx_inner(module, inputs, **details)
            view_to_reshape(module)
            passes(module.graph)
            module.graph.lint()
            module.recompile()
            return make_boxed_func(module.forward)

        patches = self._patches | {"post_grad_custom_pre_pass": passes}
        return compile_fx(module, inputs, inner, patches)
