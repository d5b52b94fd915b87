from contextlib import closing

import pytest
from support import transcripts, wire
from support.rdma import SCHEMES, start_worker

CASES = [(name, scheme, 1) for name in transcripts.NAMES for scheme in SCHEMES]
CASES += [("engine-small", "o1rdma", 2), ("engine-small", "o1rdma", 16)]


@pytest.mark.parametrize(("name", "scheme", "ranges"), CASES)
def test_every_reply_matches(name, scheme, ranges):
    geometry, exchanges = transcripts.load(name)
    with start_worker(geometry=geometry) as worker, closing(wire.connect(worker.endpoint(scheme), ranges)) as link:
        transcripts.replay(link, exchanges)
