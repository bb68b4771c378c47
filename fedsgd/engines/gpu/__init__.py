"""The fused engine's target for NVIDIA GPUs. Only `jit` and `interpreted` import Triton."""
