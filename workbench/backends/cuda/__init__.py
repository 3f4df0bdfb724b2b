"""The CUDA back end. CuPy is imported only when a GPU is used."""
