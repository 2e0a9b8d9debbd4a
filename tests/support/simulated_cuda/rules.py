"""What CUDA's kernels refuse, and which of them make the host wait."""

import torch

from tests.support.simulated_cuda import internals

# These read a value, or give a shape that depends on the values.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave", "nms"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive", "_ctc_loss"),
    *("_to_sparse", "_linalg_svd", "_linalg_eigh", "linalg_eig"),
}
# These have no kernel that repeats its result.
_VARYING = {
    *("avg_pool3d_backward", "_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward"),
    *("adaptive_max_pool2d_backward", "reflection_pad1d_backward", "reflection_pad3d_backward"),
    *("upsample_linear1d_backward", "upsample_bilinear2d_backward", "upsample_bicubic2d_backward"),
    *("upsample_trilinear3d_backward", "grid_sampler_2d_backward", "grid_sampler_3d_backward"),
    *("fractional_max_pool2d_backward", "fractional_max_pool3d_backward", "max_unpool2d", "max_unpool3d"),
    *("nll_loss2d_forward", "_ctc_loss_backward", "histc"),
    *(["max_pool3d_with_indices_backward"] if torch.__version__ < (2, 12) else []),
}
_FLOATS_ONLY = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "convolution"}
_TAKING_SCALARS = ("_foreach", "_fused", "fill", "masked_fill", "index_fill", "_index_put")
_INDEXING = {"index", "_index_put_impl_"}
_ON_ANY_DEVICE = {"copy_", "_ctc_loss", "_ctc_loss_backward"}


def check(kernel, args, kwargs, tensors, written):
    """Raise as CUDA would. Otherwise give the reason why the host waits for this kernel, if it does."""
    name, cause = kernel.name, None
    if name == "copy_":
        return _check_copy(*args[:2], non_blocking=args[2:3] == (True,))
    if name in _INDEXING:
        cause = _check_indexing(name, args)
        tensors = [
            tensor for tensor in tensors if tensor.is_cuda or all(tensor is not index for index in args[1])
        ]
    if name not in _ON_ANY_DEVICE:
        _check_devices(kernel, tensors, written)
    if name in _FLOATS_ONLY and not (tensors[0].is_floating_point() or tensors[0].is_complex()):
        raise NotImplementedError(f'"{name}_cuda" not implemented for {tensors[0].dtype}')
    if name in _VARYING and not (name == "nll_loss2d_forward" and args[3] == 0):
        _check_determinism(name)
    if name.startswith(("_fused_adam", "_fused_sgd")):
        _check_layouts([group for group in args[:4] if isinstance(group, list) and group])
    if name in _WAITING and not (name == "repeat_interleave" and kwargs.get("output_size")):
        return name
    return cause


def _check_copy(destination, source, non_blocking):
    if destination.is_cuda == source.is_cuda or not destination.numel():
        return None
    if non_blocking and internals.is_pinned(source if destination.is_cuda else destination):
        return None
    return "copy to the device" if destination.is_cuda else "copy to the host"


def _check_indexing(name, args):
    if not args[0].is_cuda:
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    indices = [index for index in args[1] if index is not None]
    if any(index.dtype == torch.bool for index in indices):
        is_fill = name != "index" and args[2].numel() == 1 and not args[2].is_cuda and len(indices) == 1
        if not is_fill:
            return "index with a mask"
    return "index from the host" if any(not index.is_cuda for index in indices) else None


def _check_devices(kernel, tensors, written):
    if len({tensor.get_device() for tensor in tensors}) < 2 and (not tensors or tensors[0].is_cuda):
        return
    if kernel.is_pointwise or kernel.name.startswith(_TAKING_SCALARS):
        tensors = [
            tensor for tensor in tensors if tensor.is_cuda or tensor.ndim or any(tensor is t for t in written)
        ]
    if len(found := {str(tensor.device) for tensor in tensors}) > 1 or found == {"cpu"}:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found {' and '.join(sorted(found))}! ({kernel.op})"
        )


def _check_determinism(name):
    if (
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled()
    ):
        raise RuntimeError(f"{name}_cuda does not have a deterministic implementation")


def _check_layouts(groups):
    def layout(tensor):
        strides = (stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)
        return tensor.dtype, tensor.shape, *strides

    if any(len(set(map(layout, together))) > 1 for together in zip(*groups, strict=False)):
        raise RuntimeError("params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout")
