"""What is wrong at the start gets one clear message, and an engine that does not use the method pays nothing."""

import socket
import subprocess
import sys

import pytest
from on_cpu import ENGINE_ARGUMENTS, SMOL
from rig import Engine, Worker, speculative_config
from tiny import save_target

SUITABLE = ("--hidden=576", "--taps=9,19", "--vocab-size=49152", "--noise-token=0")


@pytest.fixture(scope="module")
def worker():
    with Worker(*SUITABLE) as served:
        yield served


def configure(speculative, **arguments):
    from vllm import EngineArgs

    return EngineArgs(SMOL, speculative_config=speculative, **ENGINE_ARGUMENTS, **arguments).create_engine_config()


def test_the_endpoint_is_all_that_is_needed(worker):
    config = configure({"method": "dsparkd", "speculator_options": {"endpoint": worker.endpoint}}).speculative_config
    assert config.num_speculative_tokens == 5
    assert config.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids == [10, 20]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"endpoint": None}, "there is no endpoint"),
        ({"endpoint": "nowhere"}, "'nowhere' is not HOST:PORT"),
        ({"dedline_ms": 5}, "has no dedline_ms; the options are endpoint, deadline_ms"),
        ({"deadline_ms": "soon"}, "deadline_ms is 'soon'; give a number"),
        ({"identity": "xyz"}, "give 64 hex digits"),
        ({"config": {"num_speculative_tokens": 6}}, "makes 5 drafts a round; lower num_speculative_tokens"),
        ({"config": {"enable_adaptive_verification": True}}, "adaptive verification is not supported"),
    ],
)
def test_a_bad_option(worker, options, complaint):
    with pytest.raises(ValueError, match=f"dsparkd: .*{complaint}"):
        configure(speculative_config(worker, **options))


def test_no_worker(worker):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        config = speculative_config(worker, endpoint=f"tcp://127.0.0.1:{closed.getsockname()[1]}", start_timeout_s=1)
        with pytest.raises(ValueError, match=r"no spec came from .* within 1 s .*refused.*start `dsparkd serve`"):
            configure(config)


def test_a_drafter_for_another_target():
    complaint = "another target: its hidden size is 5120 and the target's is 576, its vocabulary .*, it reads layer 39"
    with Worker() as other, pytest.raises(ValueError, match=complaint):
        configure(speculative_config(other))


def test_data_parallelism(worker):
    with pytest.raises(ValueError, match="run the engines apart"):
        configure(speculative_config(worker), data_parallel_size=2)


def test_an_untested_vllm(worker, monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.36.0")
    with pytest.raises(ValueError, match=r"vLLM 0\.36\.0 has not been tested"):
        configure(speculative_config(worker))
    configure(speculative_config(worker, allow_untested_vllm=True))


def test_a_target_that_cannot_give_hidden_states(worker, tmp_path):
    save_target(tmp_path, "gemma2", 49152, hidden_size=576, num_hidden_layers=20)
    with pytest.raises(ValueError, match="cannot give the hidden states of Gemma2ForCausalLM"):
        Engine(speculative_config(worker), str(tmp_path), skip_tokenizer_init=True)


def test_loading_the_plug_in_imports_nothing_of_the_package():
    script = """
import sys
from vllm.plugins import load_general_plugins
from vllm.v1.worker.gpu.spec_decode.speculator_config import registered_speculative_methods
load_general_plugins()
assert registered_speculative_methods() == ["dsparkd"] and "dsparkd" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_vllm_without_the_hook_is_left_alone_unless_the_method_is_asked_for():
    script = "import sys; sys.modules['vllm'] = None; import dsparkd_vllm_entry; dsparkd_vllm_entry.register()"

    def complaint(*arguments):
        return subprocess.run(
            [sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True
        ).stderr

    assert complaint() == "" and "install vLLM 0.35" in complaint('{"method": "dsparkd"}')
