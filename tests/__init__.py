import os

# Before NumPy loads, and for every process that a test starts: idle BLAS threads spin, and starve the other workers.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
