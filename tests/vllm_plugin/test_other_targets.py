"""Targets that differ from SmolLM2 in how vLLM runs them."""

from rig import Engine, Oracle, prompt_of, speculative_config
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
        assert oracle.take_verdicts() == {"right": 3}
