"""CUDA graphs: a function's kernels are recorded once, then launched all together. See docs/gpu.md."""
