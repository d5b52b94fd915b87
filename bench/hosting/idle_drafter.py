"""A Python drafter that does nothing. Run as a script, it serves in its own process."""

import dsparkd


class IdleDrafter(dsparkd.Drafter):
    def __init__(self, geometry: dsparkd.Geometry) -> None:
        self.spec = dsparkd.Spec(geometry)

    def step(self, batch: dsparkd.Batch) -> None:
        """The batch and its arrays are made whether or not they are read. Zeros are valid drafts."""


if __name__ == "__main__":
    dsparkd.set_log_level("error")
    dsparkd.serve(IdleDrafter(dsparkd.Geometry()), listen="127.0.0.1:0")
