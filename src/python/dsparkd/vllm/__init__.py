"""Lets stock vLLM draft through a worker. docs/vllm.md is its manual, and nothing in here is public.

Only `config`, `compatibility` and `hook` import vLLM. The first two run at the start. `hook` hands each step to
`transfer`, which moves tensors to and from the host, and to `drafting`, which deals with the worker in NumPy.
"""
