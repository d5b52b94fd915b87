"""The entry to a process in which Triton interprets kernels. Triton decides that when it is first imported."""

import os
import pkgutil


def call(name, *args, **options):
    os.environ.update(TRITON_INTERPRET="1", OMP_NUM_THREADS="1")
    return pkgutil.resolve_name(f"support.{name}")(*args, **options)
