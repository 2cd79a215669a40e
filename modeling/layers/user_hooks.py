"""While a user has a forward hook on a model, its modules take and return what they do in transformers.

Normally a sublayer also applies the norm before it and adds the residual after it, perhaps in place. With a hook
anywhere, those steps are done outside every module, and the model goes on with a copy of what a hook has seen.
"""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as all_modules
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

from modeling.errors import ModelingError

_LIBRARIES = ("modeling.", "transformers.")


def _users_hooks(module: nn.Module) -> list[int]:
    """The keys of the hooks that apply to `module`, but for those that a model needs to run."""
    everywhere = all_modules._global_forward_hooks | all_modules._global_forward_pre_hooks
    hooks: dict[int, Callable[..., Any]] = module._forward_hooks | module._forward_pre_hooks | everywhere
    packages = {key: getattr(getattr(hook, "func", hook), "__module__", None) or "" for key, hook in hooks.items()}
    return [key for key, package in packages.items() if not package.startswith(_LIBRARIES)]


def has_user_hooks(model: nn.Module) -> bool:
    return any(map(_users_hooks, model.modules()))


class _Guard:
    """Two hooks of one module: the first to run before it, and the last to run after it."""

    def __init__(self, module: nn.Module, hooked: bool) -> None:
        self._signature, self._hooked = inspect.signature(module.forward), hooked
        self._fuses = not type(module).__module__.startswith("transformers.") and bool(
            {"norm", "residual"} & self._signature.parameters.keys()
        )
        self._residual: Tensor | None = None
        self.calls = 0

    def before(self, _: nn.Module, arguments: Any, keywords: Any) -> Any:
        self.calls += 1
        if not self._fuses:
            return None
        call = self._signature.bind(*arguments, **keywords)
        norm, self._residual = call.arguments.get("norm"), call.arguments.get("residual")
        call.arguments.update(dict.fromkeys({"norm", "residual"} & call.arguments.keys()))
        x, *others = call.args
        return (x if norm is None else norm(x), *others), call.kwargs

    def after(self, _: nn.Module, __: Any, output: Any) -> Any:
        residual, self._residual = self._residual, None
        if residual is not None:
            return output + residual
        return tree_map_only(Tensor, Tensor.clone, output) if self._hooked else None


class UserHooks:
    def __init__(self) -> None:
        self._guards: dict[str, _Guard] = {}
        self._handles: list[RemovableHandle] = []
        self._hooked: dict[str, list[int]] = {}
        self._hooks_made = -1
        """torch's count of all hooks at the last search. Unless it rises, a model with none still has none."""

    def guard(self, model: nn.Module) -> bool:
        """Guard all modules if any has a user's hook now, and otherwise none. Returns which it is."""
        if self._hooks_made == RemovableHandle.next_id and not self._hooked:
            return False
        hooked = {path: keys for path, module in model.named_modules() if (keys := _users_hooks(module))}
        if hooked != self._hooked:
            while self._handles:
                self._handles.pop().remove()
            self._guards = {}
            for path, module in model.named_modules() if hooked else ():
                guard = self._guards[path] = _Guard(module, path in hooked)
                self._handles.append(module.register_forward_pre_hook(guard.before, prepend=True, with_kwargs=True))
                self._handles.append(module.register_forward_hook(guard.after))
        self._hooked, self._hooks_made = hooked, RemovableHandle.next_id
        return bool(hooked)

    def refuse_bypassed(self) -> None:
        """After a forward pass: raise for a hook on a module whose parent reads its weights in place of calling it."""
        for path in self._hooked:
            parent = path.rpartition(".")[0]
            if parent and parent not in self._hooked and self._guards[parent].calls and not self._guards[path].calls:
                raise ModelingError(f"{path} is computed inside {parent}, so its hook would never run. Hook that.")


def is_hooked(*modules: nn.Module) -> bool:
    """For code that skips calling `modules` where it can."""
    return any(module._forward_hooks or module._forward_pre_hooks for module in modules)
