"""Any model of the families, as far as saving goes."""

import inspect
from typing import Any, ClassVar

from qgemm import compat
from qgemm.torch.packed_module import PackedModule
from qgemm.torch.transformers.packing import unpacked_state
from qgemm.torch.transformers.stock import Converted


class PreTrained(Converted):
    """Stock transformers would ignore packed weights in a checkpoint, and draw random ones."""

    replaces = r"\w+For[A-Z]\w+|Gemma3Model"
    vocabulary: ClassVar[str | None] = None

    def save_pretrained(self: Any, *arguments: Any, **keywords: Any) -> Any:
        save = super().save_pretrained  # type: ignore[misc]
        call = inspect.signature(save).bind(*arguments, **keywords)
        packed = any(isinstance(module, PackedModule) for module in self.modules())
        if packed and not compat.saves_only_adapters(self):
            state = call.arguments.get("state_dict")
            state = self.state_dict() if state is None else state
            call.arguments["state_dict"] = unpacked_state(self, state)
        return save(*call.args, **call.kwargs)
