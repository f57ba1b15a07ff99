"""What torch's own pickles leave out: gradients, shared storage, and the attributes of an optimizer.

Runs in the kernel to reduce them, and in a trial to load them.
"""

from __future__ import annotations

import copyreg
import pickle
import sys
from typing import Any

from nbcpu.experiments.inputs.buffers import Buffers
from nbcpu.experiments.inputs.deferred import Deferred, Reduced


def reduce_torch(value: Any, buffers: Buffers) -> Reduced | None:
    torch, kind = sys.modules["torch"], type(value)
    if issubclass(kind, torch.Tensor):
        return _reduce_tensor(value)
    if kind is torch.storage.TypedStorage and value._untyped_storage.device.type != "meta":
        return _typed_storage, (buffers.storage(value._untyped_storage), value.dtype)
    if kind is torch.UntypedStorage and value.device.type != "meta":
        return _typed_storage, (buffers.storage(value), torch.uint8)  # as torch's own pickle gives it back
    if issubclass(kind, torch.optim.Optimizer) and kind.__getstate__ is torch.optim.Optimizer.__getstate__:
        # torch keeps three attributes, which loses hooks and all that a wrapper such as Opacus's holds.
        return _new, (kind,), (vars(value), getattr(kind.step, "hooked", False)), None, None, _fill_optimizer
    if issubclass(kind, torch.utils.data.DataLoader) and vars(value).get("_iterator") is not None:
        # Persistent workers belong to the kernel; the copy starts its own.
        return _new, (kind,), vars(value) | {"_iterator": None}
    return None


def _reduce_tensor(tensor: Any) -> Reduced | None:
    if tensor.is_leaf and tensor.grad is None:
        return None
    reducer = copyreg.dispatch_table.get(type(tensor))
    plain = Deferred(*(reducer(tensor) if reducer else tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)))
    return (_with_gradient, (plain, tensor.grad)) if tensor.is_leaf else (_without_graph, (plain,))


def _new(kind: Any) -> Any:
    return kind.__new__(kind)


def _typed_storage(untyped: Any, dtype: Any) -> Any:
    return sys.modules["torch"].storage.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def _with_gradient(tensor: Any, gradient: Any) -> Any:
    tensor.grad = gradient
    return tensor


def _without_graph(tensor: Any) -> Any:
    """`backward()` would stop here in silence, and seem to take no time."""
    tensor.register_hook(_refuse_backward)
    return tensor


def _refuse_backward(_: object) -> None:
    raise RuntimeError(
        "backward() reached a tensor that was computed before this cell, and its autograd graph cannot be copied "
        "to a new process. Move the forward pass into the cell."
    )


def _fill_optimizer(optimizer: Any, state: tuple[dict[str, Any], bool]) -> None:
    attributes, hooked = state
    vars(optimizer).update(attributes)
    if hooked:
        optimizer._patch_step_function()
