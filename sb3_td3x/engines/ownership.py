"""Keeps tensors' memory safe to use while the GIL is released, whatever other threads do to the tensors.

``.data =`` and ``set_()`` let go of a storage. ``share_memory_()``, which a ``multiprocessing.Queue`` calls from its
feeder thread, keeps the storage: it copies the values elsewhere and frees the allocation. So an engine holds each
allocation (``Lease``), and does not write while a copy is being made (``no_sharing``).
"""

import os
import threading
import time
from collections.abc import Sequence
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, UntypedStorage

# Torch has no public names for these. Every share takes the lock to enter itself in the map, and again to leave it.
_SHARING_LOCK, _SHARES_UNDER_WAY = torch.storage._share_memory_lock, torch.storage._share_memory_map
_swap_allocations = UntypedStorage._swap_data_ptr_  # type: ignore[attr-defined]
CHANGED = "A tensor's shape or type was changed while the networks were in use."


class _NoSharing:
    """A context in which no storage moves to shared memory. Any number of threads may be inside it.

    Code that shares a tensor would wait there for ever, so a user's code must never run inside. It does not nest.
    Each line can be repeated without harm, so that Ctrl-C, wherever it lands, cannot leave the next update waiting.
    """

    def __init__(self) -> None:
        self._door = threading.Lock()
        self._inside: set[int] = set()
        self._held: list[bool] = []  # One item while we hold torch's lock.

    def __enter__(self) -> None:
        try:
            with self._door:
                self._inside.add(threading.get_ident())
                while not self._held or _SHARES_UNDER_WAY:
                    if self._held:
                        self._release()
                        time.sleep(1e-4)
                    self._held += map(_SHARING_LOCK.acquire, (True,))  # No signal is handled between the two.
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        with self._door:
            self._inside.discard(threading.get_ident())
            if self._held and not self._inside:
                self._release()

    def _release(self) -> None:
        self._held = []
        _SHARING_LOCK.release()

    def forget_other_threads(self) -> None:
        """A forked child has none of the threads that were writing or sharing."""
        if _SHARING_LOCK.locked():
            _SHARING_LOCK.release()
        _SHARES_UNDER_WAY.clear()
        _NoSharing.__init__(self)


no_sharing = _NoSharing()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=no_sharing.forget_other_threads)


class _Keeper:
    """Takes a storage's allocation, and lends it back at the same address. The storage can then not be resized."""

    def __init__(self, storage: UntypedStorage) -> None:
        self.size = storage.nbytes()
        place = {"data": (storage.data_ptr(), False), "shape": (self.size,), "typestr": "|u1", "version": 3}
        self.__array_interface__ = place
        self.allocation = torch.from_numpy(np.asarray(self)).untyped_storage()  # The loan, which keeps us alive.
        _swap_allocations(storage, self.allocation)


_keepers: WeakValueDictionary[int, _Keeper] = WeakValueDictionary()  # By address.
_keeping = threading.RLock()


def _owner(storage: UntypedStorage) -> object:
    """An object that keeps the storage's present allocation alive."""
    if storage.device.type != "cpu" or storage.is_shared() or not storage.nbytes():
        return storage  # Shared memory stays where it is, and other devices' is never moved.
    with _keeping:
        keeper = _keepers.get(storage.data_ptr())
        if keeper is None or keeper.size < storage.nbytes():
            keeper = _keepers[storage.data_ptr()] = _Keeper(storage)
        return keeper


def require_memory(tensor: Tensor) -> None:
    """Refuse a tensor that reaches past its storage. Torch itself would read there, and might crash."""
    if tensor.layout != torch.strided or type(tensor) not in (Tensor, torch.nn.Parameter) or not tensor.numel():
        return
    last = tensor.storage_offset() + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    size = tensor.untyped_storage().nbytes()
    if size < (last + 1) * tensor.element_size():
        raise RuntimeError(
            f"A tensor of shape {tuple(tensor.shape)} in the networks or their optimisers has a storage of only {size} "
            "bytes. Give it values again before training or predicting."
        )


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.is_contiguous()


class Lease:
    """Holds the allocations of some tensors. Each of ``addresses`` is valid until ``follow`` changes it."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = list(tensors)
        self._layouts = [*map(_layout, tensors)]
        self.addresses: list[int] = []
        self._owners: list[object] = []
        with no_sharing:
            self.follow()

    def require_floats(self, shapes: Sequence[tuple[int, ...]]) -> None:
        """Check that what is held is what was read: contiguous float32 tensors of these shapes, on the CPU."""
        if self._layouts != [(shape, torch.float32, torch.device("cpu"), True) for shape in shapes]:
            raise RuntimeError(CHANGED)

    def has_moved(self) -> bool:
        return [*map(Tensor.data_ptr, self.tensors)] != self.addresses

    def follow(self) -> bool:
        """Inside ``no_sharing``: hold the tensors where they now are, and say whether any had moved."""
        if not self.has_moved():
            return False
        views = [tensor.detach() for tensor in self.tensors]  # No other thread can change these.
        owners = [_owner(view.untyped_storage()) for view in views]
        if [*map(_layout, views)] != self._layouts:
            raise RuntimeError(CHANGED)
        for view in views:
            require_memory(view)
        self._owners, self.addresses = owners, [view.data_ptr() for view in views]
        return True
