"""The CPU back end: C kernels on a thread pool."""
