"""What `load` accepts and refuses, with the worker in this process."""

import logging
import re
import time
from contextlib import contextmanager

import pytest
import torch
from support import checkpoint_edits, model_cases, wire
from support.model_cases import Fixture

import dsparkd
from dsparkd.torch_drafter import checkpoint, load, read_spec
from dsparkd.torch_drafter.config import Config
from dsparkd.torch_drafter.model import Model

VANILLA = Fixture("vanilla")


@contextmanager
def session_with(folder, geometry):
    with (
        dsparkd.Worker(load(str(folder), window=geometry.window)) as worker,
        wire.Session(wire.connect(worker.endpoint), geometry) as session,
    ):
        assert wire.frame_status(session.hello()) == wire.OK
        yield session


@pytest.mark.parametrize("name", checkpoint_edits.BROKEN)
def test_a_broken_checkpoint_is_refused_by_name(name, tmp_path_factory):
    edit, cause = checkpoint_edits.BROKEN[name]
    folder = VANILLA.copy_to(tmp_path_factory.mktemp("checkpoint"))  # tmp_path would hold the name.
    edit(folder)
    with pytest.raises(dsparkd.ConfigError, match=re.escape(cause)):
        load(str(folder))


@pytest.mark.parametrize("name", checkpoint_edits.HARMLESS)
def test_another_spelling_of_a_checkpoint_gives_the_same_drafts(name, tmp_path):
    checkpoint_edits.HARMLESS[name](VANILLA.copy_to(tmp_path))
    with session_with(tmp_path, VANILLA.geometry(32, identity=model_cases.identity(tmp_path))) as session:
        model_cases.check_alone(session, VANILLA)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_spec": 8}, "num_spec 8 is above the checkpoint's block_size"),
        ({"window": 0}, "window"),
        ({"dtype": "float16"}, "dtype float16"),
        ({"device": "cuda:99"}, "device cuda:99"),
        ({"source": "/no/such/folder"}, "neither a checkpoint folder nor a Hugging Face id"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, cause):
    with pytest.raises(dsparkd.ConfigError, match=cause):
        load(**{"source": str(VANILLA.folder), **options})


def test_an_engine_that_knows_the_identity_needs_only_the_config(tmp_path):
    served = load(str(VANILLA.folder), max_slots=4).spec
    (VANILLA.copy_to(tmp_path) / "model.safetensors").unlink()
    assert read_spec(str(tmp_path), identity=served.identity) == served == read_spec(str(VANILLA.folder))


def test_overwriting_the_files_does_not_reach_a_running_drafter(tmp_path):
    weights = VANILLA.copy_to(tmp_path) / "model.safetensors"
    with session_with(tmp_path, VANILLA.geometry(32)) as session:
        weights.write_bytes(bytes(weights.stat().st_size))
        model_cases.check_alone(session, VANILLA)


@pytest.mark.parametrize("kept_bytes", [0, None])
def test_a_file_that_is_overwritten_during_the_load_gives_an_error(kept_bytes, tmp_path):
    weights = VANILLA.copy_to(tmp_path) / "model.safetensors"
    opened = checkpoint.Checkpoint(str(tmp_path))
    opened.identity()
    weights.write_bytes(weights.read_bytes()[:kept_bytes])
    with pytest.raises(dsparkd.ConfigError, match="changed while it was being loaded"):
        opened.load(torch.device("cpu"), torch.float32)


def test_saving_refuses_a_loaded_network_which_the_format_may_not_describe(tmp_path):
    model = checkpoint.Checkpoint(Fixture("deepspec_gemma4").folder).load(torch.device("cpu"), torch.float32)
    with pytest.raises(dsparkd.ConfigError, match="cannot be saved"):
        checkpoint.save(model, tmp_path)


@pytest.mark.parametrize("name", ["rnn", "dflash", "bias_plainconf"])
def test_a_saved_model_is_an_ordinary_checkpoint(name, tmp_path):
    fixture = Fixture(name)
    model, original = Model(Config(**fixture.config)), checkpoint.Checkpoint(str(fixture.folder))
    model.load_state_dict(original.load(torch.device("cpu"), torch.float32).state_dict())
    checkpoint.save(model, tmp_path)
    assert model_cases.read_tensors(tmp_path / "model.safetensors") == fixture.weights
    assert vars(checkpoint.Checkpoint(str(tmp_path)).config) == vars(original.config)


def test_the_model_has_the_size_of_deepseeks_drafter_for_qwen3_4b():
    sizes = {"hidden_size": 2560, "intermediate_size": 9728, "vocab_size": 151936, "markov_rank": 256}
    attention = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    layers = {"num_hidden_layers": 5, "layer_types": ["full_attention"] * 5}
    with torch.device("meta"):
        tensors = Model(Config(**VANILLA.config | sizes | attention | layers)).state_dict()
    assert (len(tensors), sum(tensor.numel() for tensor in tensors.values())) == (64, 1_393_133_569)


@pytest.mark.parametrize(("step_s", "warns"), [(0.04, False), (0.06, True)])
def test_a_step_slower_than_the_clients_deadline_gets_a_warning(step_s, warns, monkeypatch, caplog):
    ticks = iter(range(1 << 30))
    monkeypatch.setattr(time, "perf_counter", lambda: step_s * next(ticks))
    with caplog.at_level(logging.WARNING, "dsparkd"):
        dsparkd.Worker(load(str(VANILLA.folder))).close()
    assert ("4 requests with 2048 positions takes 60 ms on cpu" in caplog.text) == warns == bool(caplog.text)
