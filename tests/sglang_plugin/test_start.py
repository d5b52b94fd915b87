"""What is wrong at the start gets one clear message, and an engine that does not use the algorithm pays nothing."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from rig import Worker
from server import DEPTH, Refused, Server, forked_after, free_port, save_chat_target
from tiny import HIDDEN
from transformers import AutoConfig

from dsparkd_sglang_entry import NEWEST_TESTED_SGLANG, OLDEST_SGLANG

SUITABLE = (f"--hidden={HIDDEN}", "--vocab-size=10000", "--noise-token=0")


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    save_chat_target(folder := tmp_path_factory.mktemp("target"))
    return folder


@pytest.fixture(scope="module")
def worker():
    with Worker(*SUITABLE, "--taps=0,1") as served:
        yield served


def log_of_refusal(*arguments, **named):
    with pytest.raises(Refused) as refusal, Server(*arguments, **named):
        pass
    return str(refusal.value)


def expect_refusal(complaint, *arguments, **named):
    """Before any weights are loaded, and as the log's last line."""
    log = log_of_refusal(*arguments, **named)
    assert re.search(f"dsparkd: .*{complaint}", log.splitlines()[-1]) and "Load weight" not in log


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"environment": {"DSPARKD_ENDPOINT": ""}}, "there is no endpoint; set DSPARKD_ENDPOINT"),
        ({"environment": {"DSPARKD_OPTIONS": "{drafts: 1}"}}, "DSPARKD_OPTIONS is not JSON"),
        ({"environment": {"DSPARKD_OPTIONS": "[]"}}, "DSPARKD_OPTIONS is not a JSON object"),
        ({"dedline_ms": 5}, "DSPARKD_OPTIONS has no dedline_ms; the options are endpoint, deadline_ms"),
        ({"drafts": 6}, "drafts is 6; give at most 5"),
        ({"environment": {"SGLANG_ENABLE_METADATA_GLUE_GRAPH": "1"}}, "GLUE_GRAPH is not supported"),
        ({"groups": 2}, "drafting in two groups is not supported"),
    ],
)
def test_a_bad_option(target, worker, given, complaint):
    expect_refusal(complaint, target, worker, **given)


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--speculative-num-draft-tokens=7", "makes 5 drafts a round; give --speculative-num-draft-tokens 2 to 6"),
        ("--speculative-draft-model-path={target}", "set up on the worker; leave out --speculative-draft-model-path"),
        ("--speculative-eagle-topk=2", "a tree of drafts is not supported"),
        ("--speculative-accept-threshold-acc=0.5", "a threshold for accepting drafts is not supported"),
        ("--disaggregation-mode=decode", "disaggregation is not supported"),
        ("--pp-size=2", "pipeline parallelism is not supported"),
        ("--dp-size=2", "data parallelism is not supported"),
        ("--is-embedding", "an embedding model is not supported"),
        ("--enable-return-hidden-states", "returning hidden states is not supported"),
    ],
)
def test_what_is_not_served_is_refused_by_name(target, worker, flag, complaint):
    expect_refusal(complaint, target, worker, flag.format(target=target))


def test_a_mamba_target_is_refused_by_name(tmp_path, worker):
    AutoConfig.for_model("qwen3_next", architectures=["Qwen3NextForCausalLM"]).save_pretrained(tmp_path)
    # On a CPU, SGLang would refuse its radix cache first.
    complaint = "a target with Mamba or linear attention layers is not supported"
    expect_refusal(complaint, tmp_path, worker, "--disable-radix-cache")


def test_taps_that_sglang_would_give_wrongly_are_refused(tmp_path, worker):
    save_chat_target(tmp_path, "gemma3_text")
    expect_refusal("Gemma 3's inner layers without their residual", tmp_path, worker)


def test_no_worker_and_no_saved_spec(target):
    absent = SimpleNamespace(endpoint=f"tcp://127.0.0.1:{free_port()}")
    expect_refusal(r"no spec came from .* within 0.1 s .*start `dsparkd serve`", target, absent, start_timeout_s=0.1)


def test_a_drafter_for_another_target(target):
    with Worker() as other:
        expect_refusal(f"another target: its hidden size is 5120 and the target's is {HIDDEN}", target, other)


def test_a_target_that_cannot_give_hidden_states(tmp_path, worker):
    save_chat_target(tmp_path, "gpt2")
    log = log_of_refusal(tmp_path, worker, "--skip-tokenizer-init")
    assert "dsparkd: SGLang cannot give the hidden states of GPT2LMHeadModel" in log


def test_a_tap_that_the_model_skips_stops_the_warm_up(target):
    with Worker(*SUITABLE, f"--taps=0,{DEPTH - 1}") as worker:
        assert "dsparkd: the drafter reads 2 layers of size 64, but SGLang gives" in log_of_refusal(target, worker)


def test_an_older_sglang_is_refused_unless_it_is_allowed(target, worker):
    older = forked_after("sglang.__version__ = '1.0.0'")
    expect_refusal(rf"SGLang 1\.0\.0 is older than {OLDEST_SGLANG}", target, worker, launch=older)
    expect_refusal("drafts is 6", target, worker, launch=older, allow_untested_sglang=True, drafts=6)


def test_a_newer_sglang_gets_one_warning(target, worker):
    log = log_of_refusal(target, worker, launch=forked_after("sglang.__version__ = '9.0.0'"), drafts=6)
    assert log.count("SGLang 9.0.0 is newer than") == 1 and "drafts is 6" in log


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ("import sglang.srt.sampling.sampling_pipeline as p; del p.VerifyStep.commit", "no VerifyStep.commit"),
        ("sys.modules['sglang.srt.sampling.verify_rows'] = None", "uses .*verify_rows"),
        ("del sglang.srt.speculative.spec_info.SpeculativeAlgorithm.register", "no hook for speculative algorithms"),
    ],
)
def test_an_sglang_that_has_changed_what_the_plug_in_uses(target, worker, change, complaint):
    expect_refusal(f"{complaint}.*install sglang=={NEWEST_TESTED_SGLANG}", target, worker, launch=forked_after(change))


def test_loading_the_plug_in_imports_nothing_of_the_package(target, worker):
    """The tests' own helpers have imported it."""
    script = """
import sys, sglang.srt.plugins, sglang.srt.speculative.spec_info as spec_info
def ours(): return [name for name in sys.modules if name.startswith("dsparkd")]
for name in ours(): del sys.modules[name]
sglang.srt.plugins.load_plugins()
print(spec_info.SpeculativeAlgorithm.from_string("dsparkd"), ours())
"""
    assert "CustomSpecAlgo('DSPARKD') ['dsparkd_sglang_entry']" in log_of_refusal(target, worker, launch=script)


def test_an_sglang_without_the_hook_is_left_alone_if_the_algorithm_is_not_asked_for():
    script = "import sys; sys.modules['sglang'] = None; import dsparkd_sglang_entry; dsparkd_sglang_entry.register()"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr == b""


def test_the_manual_names_the_tested_release():
    manual = (Path(__file__).parents[2] / "docs" / "sglang.md").read_text()
    assert set(re.findall(r"sglang==([\d.]+\d)", manual)) == {NEWEST_TESTED_SGLANG}
