"""Targets that differ from SmolLM2 in how vLLM runs them."""

import json

import torch
from rig import PATIENCE_S, Engine, Oracle, Worker, prompt_of, speculative_config
from tiny import save_target


def test_two_kv_cache_groups_and_a_vocabulary_that_is_padded_further_than_the_drafters(tmp_path):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
    save_target(tmp_path / "target", "ministral", initializer_range=0.3, **layers)
    with Oracle(tmp_path, tmp_path / "target", taps=(0, 1), vocab_size=9500) as oracle:
        engine = Engine(
            speculative_config(oracle),
            str(tmp_path / "target"),
            skip_tokenizer_init=True,
            disable_hybrid_kv_cache_manager=False,
        )
        assert len(engine.runner.kv_cache_config.kv_cache_groups) == 2
        prompt = prompt_of(100, 1)
        answer = oracle.teach(prompt, 30)
        for cached in (0, 96):
            (output,) = engine.outputs([prompt], 30)
            assert (output.num_cached_tokens, list(output.outputs[0].token_ids)) == (cached, answer)
        assert engine.answers([prompt], 2, allowed_token_ids=[9999]) == [[9999, 9999]]
        figures = engine.take_figures()
        assert oracle.take_verdicts() == {"right": figures.outcomes["drafted"]}
    assert figures.outcomes["out_of_range"] >= 2 and figures.accepted_drafts > 0


def test_a_target_that_vllm_runs_through_transformers(tmp_path):
    save_target(tmp_path / "target", "qwen2", initializer_range=0.3, num_hidden_layers=3)
    with Oracle(tmp_path, tmp_path / "target", taps=(0, 1)) as oracle:
        config = speculative_config(oracle)
        engine = Engine(config, str(tmp_path / "target"), skip_tokenizer_init=True, model_impl="transformers")
        prompt = prompt_of(40, 2)
        answer = oracle.teach(prompt, 9)
        assert engine.answers([prompt], 9) == [answer]
        assert engine.take_figures().outcomes["drafted"] == 3 and oracle.take_verdicts() == {"right": 3}


def test_a_restart_without_the_worker_and_a_drafter_that_reads_only_tokens_of_a_model_that_gives_no_layers(tmp_path):
    from vllm import EngineArgs

    target, folder = save_target(tmp_path, "gemma2", initializer_range=0.3, attn_logit_softcapping=None), str(tmp_path)
    prompt = prompt_of(10, 3)
    text = target.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=13, eos_token_id=None)[0].tolist()
    with Worker("--drafter=python:oracle:Reciter", ORACLE_TEXT=json.dumps(text)) as worker:
        EngineArgs(
            folder, speculative_config=speculative_config(worker), skip_tokenizer_init=True
        ).create_engine_config()
        worker.kill()
        engine = Engine(speculative_config(worker, start_timeout_s=0.1), folder, False, skip_tokenizer_init=True)
        assert engine.answers([prompt], 3) == [text[10:13]] and not engine.take_figures().outcomes["drafted"]
        worker.start()
        engine.client.wait_ready(PATIENCE_S)
        assert engine.answers([prompt], 9) == [text[10:19]]
        assert engine.take_figures().accepted_drafts == 6
