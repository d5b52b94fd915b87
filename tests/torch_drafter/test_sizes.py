"""The slots and the window that follow from the memory."""

import pytest
from support import model_cases as cases

import dsparkd
from dsparkd.torch_drafter import load
from dsparkd.torch_drafter.checkpoint import Checkpoint
from dsparkd.torch_drafter.runner import Runner

FOLDER = str(cases.Fixture("vanilla").folder)


@pytest.mark.parametrize(
    ("given", "positions", "slots", "window", "rows"),
    [
        ({}, 10**7, 256, 2048, 2048),
        ({}, 10 * 2048 + 5, 10, 2048, 2048),
        ({}, 1000, 1, 1000, 2048),
        ({"max_slots": 64}, 64 * 300, 64, 300, 2048),
        ({"window": 100}, 5000, 50, 100, 2048),
        ({"max_rows": 64}, 10**7, 8, 2048, 64),
        ({"max_slots": 32, "window": 128}, 10, 32, 128, 4096),
    ],
)
def test_what_is_not_given_fills_two_thirds_of_the_room(given, positions, slots, window, rows):
    geometry = Checkpoint(FOLDER, None).fitted_spec(given, 3 * positions, 2).geometry
    assert (geometry.max_slots, geometry.window, geometry.max_rows) == (slots, window, rows)


def test_given_sizes_that_could_fill_the_memory_are_refused(monkeypatch):
    monkeypatch.setattr(Runner, "cache_room_bytes", lambda _: 4 << 20)
    with pytest.raises(dsparkd.ConfigError, match="of the full windows; free some, or leave out max_slots or window"):
        dsparkd.Worker(load(FOLDER, max_slots=256, window=2048))
    with dsparkd.Worker(load(FOLDER)) as worker:
        assert 1 <= worker.spec.geometry.max_slots < 256
