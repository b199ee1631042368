"""The device and the precision of training."""

import torch


def get_training_device() -> torch.device:
    """Return the CUDA device if there is one, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16 instructions."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())  # noqa: SLF001


def enable_mixed_precision(device: torch.device) -> torch.autocast:
    """Return a context that autocasts to bfloat16 if `device` supports it natively, and otherwise has no effect."""
    return torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bfloat16(device))
