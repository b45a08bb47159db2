"""Imports FAISS so that it can share a process with torch, also on macOS.

There, the wheels of both bring their own copy of OpenMP's runtime. The copy that starts second aborts the process
unless `KMP_DUPLICATE_LIB_OK` is set, and even then it crashes once it has worker threads.
"""

import os
import sys
from types import ModuleType


def import_faiss() -> ModuleType:
    """Return the `faiss` module. On macOS it runs on one thread, and so does a torch that is imported after it."""
    if sys.platform != "darwin" or "faiss" in sys.modules:
        import faiss

        return faiss
    os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "TRUE")
    torch, threads_before = sys.modules.get("torch"), os.environ.get("OMP_NUM_THREADS")
    if torch is not None:
        torch.get_num_threads()  # Starts torch's runtime, which reads the variable only once.
    # `omp_set_num_threads` would hold for the calling thread alone, and a server searches on others.
    os.environ["OMP_NUM_THREADS"] = "1"
    import faiss

    faiss.omp_get_max_threads()  # Starts FAISS's runtime.
    if torch is not None and threads_before is None:
        del os.environ["OMP_NUM_THREADS"]
    elif torch is not None and threads_before is not None:
        os.environ["OMP_NUM_THREADS"] = threads_before
    return faiss
