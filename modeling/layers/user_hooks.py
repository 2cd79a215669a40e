"""Keeps the tensors that a user's forward hook is given from being overwritten by the model's in-place operations."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as all_modules
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

from modeling.kernels.reference.residual import withhold


def _is_users(hook: Callable[..., Any]) -> bool:
    package = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return not package.startswith(("modeling.", "transformers."))


def _withhold_inputs(_: nn.Module, arguments: Any, keywords: Any) -> None:
    tree_map_only(Tensor, withhold, (arguments, keywords))


def _continue_with_copy(_: nn.Module, __: Any, output: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, output)


class UserHooks:
    """Adds two hooks after the user's: one for a module's inputs, and one for its output."""

    def __init__(self) -> None:
        self._guards: list[RemovableHandle] = []
        self._hooks_made = -1
        """torch's count of all hooks at the last search. Unless it rises, a model with none still has none."""
        self._guarded: list[tuple[int, ...]] = []

    def guard(self, model: nn.Module) -> bool:
        """Guard the modules that have a user's hook now. Returns whether there are any."""
        if self._hooks_made == RemovableHandle.next_id and not self._guarded:
            return False
        everywhere = all_modules._global_forward_hooks | all_modules._global_forward_pre_hooks
        found = {
            module: keys
            for module in model.modules()
            if (hooks := module._forward_hooks | module._forward_pre_hooks | everywhere)
            and (keys := tuple(key for key, hook in hooks.items() if _is_users(hook)))
        }
        if list(found.values()) != self._guarded:
            while self._guards:
                self._guards.pop().remove()
            for module in found:
                self._guards.append(module.register_forward_pre_hook(_withhold_inputs, with_kwargs=True))
                self._guards.append(module.register_forward_hook(_continue_with_copy))
        self._guarded, self._hooks_made = list(found.values()), RemovableHandle.next_id
        return bool(found)
