"""Lets stock SGLang draft through a worker. docs/sglang.md is its manual, and nothing in here is public.

`config` and `compatibility` run at the start. In every step, `worker` runs the target at one of the `widths`, has
`acceptance` judge the drafts, and hands the `requests` and the rows of the `taps` to `dsparkd.plugin`.
"""
