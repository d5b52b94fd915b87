"""Lets stock vLLM draft through a worker. docs/vllm.md is its manual, and nothing in here is public.

`config` and `compatibility` run at the start. `worker` and `hook` run in every step, and hand it to `dsparkd.plugin`.
"""

import logging

from dsparkd.plugin import log

# vLLM shows only the loggers below its own.
log.parent = logging.getLogger("vllm")
