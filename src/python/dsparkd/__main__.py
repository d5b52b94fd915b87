"""The `dsparkd` command of the wheel: the bundled program, with this interpreter for its Python drafters."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    os.environ.setdefault("DSPARKD_PYTHON", sys.executable)
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = str(Path(__file__).parent / "bin" / "dsparkd")
    os.execv(program, [program, *sys.argv[1:]])


if __name__ == "__main__":
    main()
