"""What is wrong at the start gets one clear message, and an engine that does not use the method pays nothing."""

import pickle
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from on_cpu import ENGINE_ARGUMENTS, SMOL
from rig import Engine, Worker, speculative_config
from tiny import HIDDEN, save_target

from dsparkd_vllm_entry import NEWEST_TESTED_VLLM

SUITABLE = ("--hidden=576", "--taps=9,19", "--vocab-size=49152", "--noise-token=0")


@pytest.fixture(scope="module")
def worker():
    with Worker(*SUITABLE) as served:
        yield served


def configure(speculative, **arguments):
    from vllm import EngineArgs

    return EngineArgs(SMOL, speculative_config=speculative, **ENGINE_ARGUMENTS | arguments).create_engine_config()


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
        ({"drafts": 6}, "drafts is 6; give at most 5"),
        ({"groups": 3}, "groups is 3; give 1, 2 or auto"),
        (
            {"config": {"rejection_sample_method": "block", "draft_sample_method": "probabilistic"}},
            "block verification of sampled drafts is not supported",
        ),
        ({"config": {"model": SMOL, "quantization": "fp8"}}, "take model, quantization out of the speculative config"),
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


@pytest.mark.parametrize(
    ("arguments", "feature"),
    [
        ({"data_parallel_size": 2}, "data parallelism"),
        ({"pipeline_parallel_size": 2}, "pipeline parallelism"),
        ({"prefill_context_parallel_size": 2}, "prefill context parallelism"),
        ({"ubatch_size": 2}, "microbatching"),
        ({"runner": "pooling"}, "a pooling model"),
    ],
)
def test_a_feature_that_is_not_served_is_refused_by_name(worker, arguments, feature):
    with pytest.raises(ValueError, match=f"dsparkd: {feature} is not supported; "):
        configure(speculative_config(worker), **arguments)


def test_a_users_own_worker_and_scheduler_classes_are_kept_or_refused_by_name(worker, monkeypatch):
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.worker.cpu_worker import CPUWorker

    own = SimpleNamespace(Worker=type("Own", (CPUWorker,), {}), Scheduler=type("Own", (Scheduler,), {}))
    monkeypatch.setitem(sys.modules, "own", own)
    config = configure(speculative_config(worker), worker_cls="own.Worker", scheduler_cls="own.Scheduler")
    assert issubclass(resolve_obj_by_qualname(config.parallel_config.worker_cls), own.Worker)
    monkeypatch.setattr("dsparkd.vllm.scheduler.FollowsAdvice.__init__", lambda *_, **__: None)
    assert isinstance(config.scheduler_config.get_scheduler_cls()(vllm_config=config), own.Scheduler)
    with pytest.raises(ValueError, match=r"dsparkd: scheduler_cls builtins\.object is not supported"):
        configure(speculative_config(worker), scheduler_cls="builtins.object")


@pytest.mark.parametrize(("max_num_seqs", "widths"), [(4, {1: 2, 3: 3, 6: 4}), (1, {6: 1})])
def test_an_engine_with_graphs_asks_for_those_of_fewer_drafts_too(worker, max_num_seqs, widths):
    from vllm.config.compilation import CUDAGraphMode

    from dsparkd.vllm.layout import graph_requests

    config = configure(speculative_config(worker, drafts=None), enforce_eager=False, max_num_seqs=max_num_seqs)
    assert config.get_decode_cudagraph_query_lens(6) == widths
    manager = SimpleNamespace(
        cudagraph_mode=CUDAGraphMode.FULL_AND_PIECEWISE,
        varlen_decode=False,
        decode_max_reqs=widths,
        compilation_config=SimpleNamespace(max_cudagraph_capture_size=18, max_decode_cudagraph_capture_tokens=None),
    )
    assert graph_requests(manager, 5) == ([2, 0, 3, 0, 0, 3] if max_num_seqs == 4 else [0, 0, 0, 0, 0, 1])


def test_the_compile_cache_tells_only_other_taps_apart(worker):
    from vllm.config.utils import hash_config

    def key(served, **options):
        config = configure(speculative_config(served, **options))
        # As it reaches a rank.
        return hash_config(pickle.loads(pickle.dumps(config.speculative_config)))

    with Worker(*SUITABLE, "--window=64") as alike, Worker(SUITABLE[0], "--taps=9,20", *SUITABLE[2:]) as other:
        assert key(worker) == key(alike, deadline_ms=7) != key(other)


def test_an_older_vllm_is_refused_unless_it_is_allowed(worker, monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.9.2")
    with pytest.raises(ValueError, match=r"vLLM 0\.9\.2 is older than"):
        configure(speculative_config(worker))
    configure(speculative_config(worker, allow_untested_vllm=True))


@pytest.mark.parametrize(("version", "count"), [(NEWEST_TESTED_VLLM + "1", 0), ("0.100.0rc1", 1), ("1.0.0", 1)])
def test_a_newer_vllm_runs_with_one_warning(worker, monkeypatch, version, count):
    warnings = []
    monkeypatch.setattr("dsparkd.plugin.log.warning", lambda text, *values: warnings.append(text % values))
    monkeypatch.setattr("vllm.__version__", version)
    configure(speculative_config(worker))
    assert [f"vLLM {version} is newer than" in warning for warning in warnings] == [True] * count


def test_a_vllm_that_has_changed_what_the_plug_in_uses_is_refused(worker, monkeypatch):
    from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

    monkeypatch.delattr(BaseSpeculator, "shutdown")
    monkeypatch.setattr(BaseSpeculator, "add_request", lambda self, new_req_data, req_index: None)
    monkeypatch.setattr("vllm.v1.worker.gpu.input_batch.InputBatch", type("InputBatch", (), {}))
    changes = "add_request has other parameters; BaseSpeculator has no shutdown; InputBatch has no num_reqs"
    with pytest.raises(ValueError, match=f"dsparkd: .* has changed what the plug-in uses .*{changes}"):
        configure(speculative_config(worker))

    monkeypatch.delitem(sys.modules, "dsparkd.vllm.hook")
    monkeypatch.delattr("vllm.v1.worker.gpu.spec_decode.draft_logits.DraftLogitsCache")
    with pytest.raises(ValueError, match=r"has changed what the plug-in uses .*DraftLogitsCache"):
        configure(speculative_config(worker))


def test_a_target_that_gives_fewer_hidden_states_than_there_are_taps(tmp_path, monkeypatch):
    """Without a size for the KV cache, vLLM runs the model to find one."""
    monkeypatch.setattr("dsparkd.vllm.config.TapLayout", lambda *_: SimpleNamespace(layer_ids=[1]))
    save_target(tmp_path)
    with (
        Worker(f"--hidden={HIDDEN}", "--taps=0,1", "--vocab-size=10000", "--noise-token=0") as served,
        pytest.raises(ValueError, match=r"reads 2 layers of size 64, but vLLM gives .* \[\(\d+, 64\)\]"),
    ):
        arguments = {"skip_tokenizer_init": True, "kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.1}
        Engine(speculative_config(served), str(tmp_path), **arguments)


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

    assert complaint() == "" and f"install vllm=={NEWEST_TESTED_VLLM}" in complaint('{"method": "dsparkd"}')
