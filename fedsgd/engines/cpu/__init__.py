"""The fused engine's CPU target: from `ir` to vectorised LLVM code, and from there to a callable."""
