"""Lets stock vLLM draft through a worker. docs/vllm.md is its manual, and nothing in here is public.

`config` and `compatibility` run at the start. In every step, `worker` and `hook` hand the target's rows to
`dsparkd.plugin` and fetch its drafts, and `scheduler` follows their advice.
"""

import logging

from dsparkd.plugin import log

# vLLM shows only the loggers below its own.
log.parent = logging.getLogger("vllm")
