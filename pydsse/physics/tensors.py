"""Hands torch tensors to the extension."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pydsse.errors import InputError, OperandTypeError
from pydsse.physics.native import Place, extension


def place_of(tensor: Tensor) -> Place:
    if tensor.is_cpu:
        return -1, 0, torch.get_num_threads()
    if not tensor.is_cuda:
        raise InputError(f"the kernels run on cpu and cuda, but a tensor is on {tensor.device}")
    if not extension.cuda_built:
        raise InputError(why_not(tensor.device))
    return tensor.device.index, torch.cuda.current_stream(tensor.device).cuda_stream, 1


def share_busy_cores() -> None:
    """Call it before work in torch alone. The kernels do the same for themselves."""
    if torch.get_num_threads() > 1:
        extension.spin_only_on_free_cores()


def dense(tensor: Tensor) -> Tensor:
    """Row-major memory that holds the values themselves, which a conjugated view's does not."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    return tensor.contiguous()


def pointer(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def in_forward_mode() -> bool:
    """Whether any tensor can have a tangent. Asking each would slow a small batch."""
    return forward_ad._current_level >= 0


def has_tangent(tensor: Tensor) -> bool:
    return in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None


def require_constant_state(state: Tensor) -> None:
    if state.requires_grad or has_tangent(state):
        raise InputError("there is no gradient for state; detach it")


def check_complex(name: str, tensor: Tensor, width: int, unit: str) -> None:
    if not isinstance(tensor, Tensor):
        raise OperandTypeError(f"{name} must be a torch tensor, not {type(tensor).__name__}")
    if tensor.dtype not in (torch.complex128, torch.complex64) or tensor.layout is not torch.strided:
        raise OperandTypeError(
            f"{name} must be a dense complex64 or complex128 tensor, not {tensor.dtype} ({tensor.layout})"
        )
    if not tensor.ndim or tensor.shape[-1] != width:
        raise InputError(
            f"{name} has shape {tuple(tensor.shape)}, but its last axis must hold the {width} {unit}"
        )


def why_not(device: torch.device) -> str:
    """Why pydsse cannot use a device, and what to do. Empty if it can."""
    if device.type == "cpu":
        return ""
    if device.type != "cuda":
        return f"pydsse runs on cpu and cuda, not on {device.type}"
    if not torch.backends.cuda.is_built():
        return "this torch is a CPU build; install a CUDA build of torch, or use the cpu"
    if (device.index or 0) >= torch.cuda.device_count():
        return f"torch finds {torch.cuda.device_count()} GPUs, so there is no {device}; check nvidia-smi, or use the cpu"
    if not extension.cuda_built:
        return "pydsse was built without CUDA; reinstall it with nvcc on the PATH, or use the cpu"
    if not extension.cuda_works(device.index or 0):
        return f"pydsse's kernels do not load on {device}; update the driver, or rebuild with an nvcc that it supports"
    return ""


def choose_device(name: str | None) -> torch.device:
    """The named device, or by default CUDA where it works."""
    if name in (None, "auto"):
        return torch.device("cpu" if why_not(torch.device("cuda")) else "cuda")
    try:
        device = torch.device(str(name).lower())
    except RuntimeError:
        raise InputError(f"{name!r} is not a device; use cpu, cuda or cuda:N") from None
    if reason := why_not(device):
        raise InputError(reason)
    return device
