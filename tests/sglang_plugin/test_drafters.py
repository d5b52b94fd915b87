"""Other drafters, targets and starts."""

import json
import subprocess
import sys

import pytest
import torch
from rig import NUM_SPEC, WINDOW, Worker, eventually, prompt_of
from server import DEPTH, Judge, Server, forked_after, save_chat_target
from test_own_methods import VOCABULARY, eagle3
from tiny import HIDDEN
from transformers import AutoModelForCausalLM

from dsparkd.torch_drafter.checkpoint import save
from dsparkd.torch_drafter.config import Config
from dsparkd.torch_drafter.model import Model

WIDTH = 1 + NUM_SPEC


def test_a_restart_without_the_worker_and_a_drafter_that_reads_only_the_final_states(tmp_path):
    save_chat_target(target := tmp_path / "target")
    with Judge(tmp_path, target, taps=(DEPTH,)) as judge:
        with Server(target, judge):
            prompt = prompt_of(20, 1)
            answer = judge.teach(prompt, 9)
        judge.kill()
        with Server(target, judge, start_timeout_s=0.1) as server:
            assert "the engine starts with the spec of" in server.log()
            assert server.answers([prompt], 9) == [answer] and set(server.take_widths()) == {1}
            judge.start()
            eventually(lambda: judge.verdicts_on(server) and WIDTH in server.take_widths())
            judge.verdicts_on(server)
            server.post("flush_cache?timeout=60")
            (output,) = server.outputs([prompt], 9)
            assert (output["ids"], output["spec_verify_ct"]) == (answer, 2) and judge.verdicts_on(server) == {"right"}


def test_a_model_that_has_taps_only_for_eagle_and_a_row_cache_that_is_too_small(tmp_path):
    save_chat_target(target := tmp_path / "target", "qwen2")
    row_bytes = 2 * HIDDEN * 2
    row_cache_mib = 1.5 * WINDOW * row_bytes / 2**20
    with (
        Judge(tmp_path, target, taps=(0, 2)) as judge,
        Server(target, judge, "--skip-tokenizer-init", row_cache_mib=row_cache_mib) as server,
    ):
        prompts = [prompt_of(60, seed) for seed in (1, 2, 3)]
        answers = [judge.teach(prompt, 9) for prompt in prompts]
        judge.verdicts_on(server)
        assert server.answers(prompts, 9) == answers and judge.verdicts_on(server) == {"right"}
        outputs = server.outputs(prompts, 9)
        assert [(output["ids"], output["cached_tokens"]) for output in outputs] == [(each, 59) for each in answers]
        assert judge.verdicts_on(server) == {"right", "short"}


def test_a_drafter_that_reads_only_tokens_of_a_model_that_gives_no_layers(tmp_path):
    target, prompt = save_chat_target(tmp_path, "gpt2"), prompt_of(10, 3)
    text = target.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=24, eos_token_id=None)[0].tolist()
    drafts_file = tmp_path / "drafts"
    with (
        Worker("--drafter=python:oracle:Reciter", ORACLE_TEXT=json.dumps(text)) as worker,
        Server(tmp_path, worker, "--skip-tokenizer-init", drafts_file=str(drafts_file)) as server,
    ):

        def passes():
            (output,) = server.outputs([prompt], 13)
            assert output["ids"] == text[10:23]
            return output["spec_verify_ct"]

        assert passes() == 3
        # It was started with no setup for this number.
        drafts_file.write_text("2")
        eventually(lambda: passes() == 4)
        drafts_file.write_text("0")
        eventually(lambda: passes() == 12)


def test_a_real_drafter_gets_projected_rows_and_is_paused_since_its_drafts_do_not_pay(tmp_path):
    """Its weights are random. All options are at their defaults."""
    target = save_chat_target(tmp_path / "target")
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 10_000}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    rest = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "target_layer_ids": (0, 2), "block_size": 7, "mask_token_id": 0}
    save(Model(Config(**sizes, **heads, **rest)), tmp_path / "drafter")
    prompt = prompt_of(10, 4)
    text = target.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=100, eos_token_id=None)[0].tolist()
    with (
        Worker(f"--drafter=dspark:{tmp_path / 'drafter'}", "--threads=1") as worker,
        Server(tmp_path / "target", worker, environment={"DSPARKD_OPTIONS": ""}) as server,
    ):
        assert "with projected rows" in server.log()

        def widths():
            assert server.answers([prompt], 100) == [text[10:]]
            return set(server.take_widths())

        assert max(widths()) > 1
        eventually(lambda: widths() == {1})


def test_eagle_3_drafts_the_same_after_a_radix_hit_and_in_a_replay(tmp_path):
    """It reads both rows and tokens."""
    drafter, _ = eagle3(target := tmp_path / "target", tmp_path / "drafter")
    prompt, model = (
        [1 + token % (VOCABULARY - 1) for token in prompt_of(40, 5)],
        AutoModelForCausalLM.from_pretrained(target),
    )
    text = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=60, eos_token_id=None)[0].tolist()
    recording, flags = tmp_path / "recording", ("--skip-tokenizer-init", "--enable-metrics")
    with (
        Worker(f"--drafter=dspark:{drafter}", f"--target={target}", "--threads=1", "--max-engines=2") as worker,
        Server(target, worker, *flags, record=str(recording), record_share=1) as server,
    ):
        first, second = [server.outputs([prompt], 60)[0] for _ in range(2)]
        series = server.series()
        # With the warm-up's.
        eventually(lambda: len(list(recording.glob("*.safetensors"))) == 3)
        command = [sys.executable, "-m", "dsparkd", "replay", "--json", recording, worker.endpoint]
        (replayed,) = json.loads(subprocess.check_output(command))["workers"]
    accepted_length = 1 + series["accepted_drafts_total"] / series["verified_rounds_total"]
    assert replayed["engines_rounds"]["accepted_length"] == pytest.approx(accepted_length)
    assert first["ids"] == second["ids"] == text[40:] and (first["cached_tokens"], second["cached_tokens"]) == (0, 39)
    assert first["spec_verify_ct"] == second["spec_verify_ct"] < 59


def test_a_target_with_sliding_layers_in_a_kv_pool_of_their_own(tmp_path):
    """It has no inner taps, since SGLang gives those of this model without their residual."""
    layers = {"layer_types": ["sliding_attention", "full_attention"] * (DEPTH // 2), "sliding_window": 16}
    save_chat_target(target := tmp_path / "target", "gemma3_text", tie_word_embeddings=True, **layers)
    with Judge(tmp_path, target, taps=(-1, DEPTH)) as judge, Server(target, judge, "--skip-tokenizer-init") as server:
        assert "Hybrid SWA" in server.log()
        prompt = prompt_of(70, 6)
        answer = judge.teach(prompt, 21)
        judge.verdicts_on(server)
        for cached in (0, 69):
            (output,) = server.outputs([prompt], 21)
            assert (output["ids"], output["cached_tokens"], output["spec_verify_ct"]) == (answer, cached, 5)
        assert judge.verdicts_on(server) == {"right"}


def test_a_fault_of_the_plug_in_costs_only_drafts_without_a_radix_cache(tmp_path):
    save_chat_target(target := tmp_path / "target")
    launch = forked_after(
        "import dsparkd.plugin.transfer as t, os; start = t.HostCopy.start; "
        f"t.HostCopy.start = lambda *given: 1 / 0 if os.path.exists('{tmp_path}/fault') else start(*given)"
    )
    flags = ("--skip-tokenizer-init", "--disable-radix-cache", "--max-running-requests=2")
    with Judge(tmp_path, target) as judge, Server(target, judge, *flags, launch=launch) as server:
        assert ", 0 for the row cache" in server.log()
        prompt = prompt_of(20, 7)
        answer = judge.teach(prompt, 9)
        (tmp_path / "fault").touch()
        (failed,) = server.outputs([prompt], 9)
        (tmp_path / "fault").unlink()
        judge.verdicts_on(server)
        (mended,) = server.outputs([prompt], 9)
        assert [(each["ids"], each["spec_verify_ct"]) for each in (failed, mended)] == [(answer, 8), (answer, 2)]
        assert server.log().count("the plug-in failed") == 1 and judge.verdicts_on(server) == {"right"}
