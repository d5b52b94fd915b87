"""The settings that a GPU has by default, and fewer drafts than the worker makes."""

from on_cpu import allow_async_scheduling
from rig import Engine, Oracle, speculative_config

# So predictable that bfloat16 gives the tokens of float32.
TEXTS = [
    "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14,",
    "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday, " * 3,
]


def test_every_window_is_right(tmp_path, monkeypatch):
    allow_async_scheduling(monkeypatch)
    with Oracle(tmp_path, tolerance=0.15) as oracle:
        config = speculative_config(oracle, config={"num_speculative_tokens": 2}, drafts=2)
        engine = Engine(config, dtype="bfloat16", async_scheduling=True, max_num_batched_tokens=32)
        assert engine.core.vllm_config.scheduler_config.async_scheduling
        prompts = [engine.llm.get_tokenizer().encode(text.strip()) for text in TEXTS]
        answers = [oracle.teach(prompt, 16)[:10] for prompt in prompts]
        for _ in ("computed", "cached"):
            assert engine.answers(prompts, 10) == answers
        figures = engine.take_figures()
        # A request can end while its last round is in flight.
        assert oracle.take_verdicts() == {"right": figures.outcomes["drafted"] + figures.outcomes["released"]}
    assert figures.accepted_drafts == 2 * figures.verified_rounds > 0
