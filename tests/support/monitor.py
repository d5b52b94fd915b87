"""Reads a worker's HTTP pages, as a monitor does."""

import http.client
from contextlib import closing

from support.worker import PATIENCE_S

METRICS = ("--metrics", "127.0.0.1:0")


def get(port, path, method="GET"):
    """Gives the status and the text."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)) as connection:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def scrape(port):
    """Each sample, by its name and labels as they are written."""
    status, text = get(port, "/metrics")
    assert status == 200
    return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in text.splitlines() if line[0] != "#")}
