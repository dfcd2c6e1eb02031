"""A pretend device. Its tensors say that they are on `meta`, hold real values, and refuse to meet the CPU's."""

from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fedcm_lightning.models.heads import constant

DEVICE, CPU, aten = torch.device("meta"), torch.device("cpu"), torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)  # which CUDA lets a CPU tensor do
PRODUCTS = (aten.bmm, aten.mm, aten.baddbmm, aten.addmm)


class Far(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        far = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=DEVICE, **layout)
        far.values_ = values
        return far

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError("used outside of Pretend")

    def tolist(self):
        return self.values_.tolist()

    def __deepcopy__(self, memo):
        return self.clone()


class _FromLists(TorchFunctionMode):
    """PyTorch drops the values of a list on their way to `meta`, so they go by way of the CPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return func(*args, **kwargs | {"device": CPU}).to(DEVICE)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            parts = (torch.tensor(each) if isinstance(each, list | tuple) else each for each in parts)
            args = (args[0], tuple(parts), *args[2:])
        return func(*args, **kwargs)


class Pretend(TorchDispatchMode):
    """`products` counts the numbers that matrix products made on each device."""

    def __init__(self):
        super().__init__()
        self.products, self._lists = Counter(), _FromLists()

    def __enter__(self):
        constant.cache_clear()
        self._lists.__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        constant.cache_clear()
        self._lists.__exit__(*error)
        return super().__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, kind = dict(kwargs or {}), func.overloadpacket
        read = (args[0], *args[2:]) if kind in INDEXING and isinstance(args[0], Far) else (args, kwargs)
        tensors = [each for each in tree_leaves(read) if torch.is_tensor(each)]
        is_far = any(isinstance(each, Far) for each in tensors)
        if is_far and kind is not aten.copy_ and any(each.is_cpu and each.dim() for each in tensors):
            raise RuntimeError(f"{func} got tensors of two devices")
        if kwargs.get("device") is not None:
            is_far, kwargs["device"] = kwargs["device"] == DEVICE, CPU
        originals = {id(each.values_): each for each in tree_leaves((args, kwargs)) if isinstance(each, Far)}
        args, kwargs = tree_map_only(Far, lambda each: each.values_, (args, kwargs))
        result = func(*args, **kwargs)
        if kind in PRODUCTS:
            self.products["far" if is_far else "cpu"] += result.numel()

        def placed(each):
            if id(each) in originals and func._schema.is_mutable:
                return originals[id(each)]
            return Far(each) if is_far and torch.is_tensor(each) and kind is not aten.copy_ else each

        return tree_map(placed, result)
