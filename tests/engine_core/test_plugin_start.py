"""Where a plug-in's start gets the drafter's spec from."""

import socket
from pathlib import Path

import pytest
from support.worker import PATIENCE_S

import dsparkd
from dsparkd.plugin import start
from dsparkd.plugin.options import Options

CHECKPOINT = Path(__file__).parents[1] / "data" / "checkpoints" / "vanilla"
ENGINE = {"max_requests": 2, "max_model_len": 100, "sampled": False}


@pytest.fixture
def saved(tmp_path):
    return start.SavedSpec(tmp_path / "cache", "a model", "an endpoint")


@pytest.fixture
def nowhere():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield {"endpoint": f"tcp://127.0.0.1:{closed.getsockname()[1]}", "start_timeout_s": 0.05}


def test_the_worker_comes_first_then_the_checkpoints_config_then_the_saved_spec(worker, nowhere, saved, tmp_path):
    (tmp_path / "config.json").write_bytes((CHECKPOINT / "config.json").read_bytes())
    saved.write(dsparkd.Spec())
    from_worker = start.find_spec(Options(endpoint=worker.endpoint, drafter=str(tmp_path)), saved)
    assert from_worker.is_from_worker and from_worker.spec.geometry == worker.spec.geometry
    from_config = start.find_spec(Options(**nowhere, drafter=str(tmp_path)), saved)
    assert from_config.spec.geometry.hidden not in (worker.spec.geometry.hidden, dsparkd.Geometry().hidden)
    assert start.find_spec(Options(**nowhere), saved) == (dsparkd.Spec(), False)


@pytest.mark.parametrize("damaged", [None, "", "[]", '{"geometry": {}}'])
def test_with_none_of_those_one_message_names_both_remedies(nowhere, saved, damaged):
    if damaged is not None:
        saved.write(dsparkd.Spec())
        saved.path.write_text(damaged)
    with pytest.raises(dsparkd.ConfigError, match=r"no spec came from .*start `dsparkd serve`.*the option `drafter`"):
        start.find_spec(Options(**nowhere), saved)


def test_a_folder_that_cannot_be_written_costs_only_a_warning(saved, caplog):
    saved.path.parent.touch()
    saved.write(dsparkd.Spec())
    assert "cannot save the spec" in caplog.text and saved.read() is None


def test_an_engine_starts_beside_one_that_holds_the_worker_and_joins_when_that_leaves(worker, client, saved):
    options = Options(endpoint=worker.endpoint, start_timeout_s=0.2)
    with start.connect(options, start.KnownSpec(worker.spec, True), **ENGINE) as later:
        assert not later.status().connected
        client.close()
        later.wait_ready(PATIENCE_S)
        assert later.spec.geometry.max_slots == 2


def test_the_option_to_take_over(worker, client):
    options = Options.parse({"endpoint": worker.endpoint, "take_over": True})
    with start.connect(options, start.KnownSpec(worker.spec, True), **ENGINE) as taker:
        taker.wait_ready(PATIENCE_S)
        assert taker.worker_stats() is not None
