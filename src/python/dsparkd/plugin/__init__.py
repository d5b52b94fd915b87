"""What the plug-ins of serving engines share, on top of `EngineCore`. It imports no engine, and nothing here is public.

`options` and `start` run at the start. `drafting` takes each step through `transfer` to the core.
"""

import logging

# A plug-in gives it the engine's logger as its parent.
log = logging.getLogger("dsparkd.plugin")
