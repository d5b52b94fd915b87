from contextlib import closing

import pytest
from support import transcripts
from support.worker import Worker


@pytest.mark.parametrize("tcp_io", ["uring", "sockets"])
@pytest.mark.parametrize("scheme", ["tcp", "o1tcp", "shm"])
@pytest.mark.parametrize("name", transcripts.NAMES)
def test_every_reply_matches(name, scheme, tcp_io):
    geometry, exchanges = transcripts.load(name)
    with Worker("--tcp-io", tcp_io, geometry=geometry) as worker, closing(worker.connect(scheme)) as link:
        transcripts.replay(link, exchanges)
