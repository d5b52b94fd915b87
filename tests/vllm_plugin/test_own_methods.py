"""Real drafters: they give the same drafts through dsparkd as under vLLM's own methods."""

import json

import numpy as np
import pytest
import torch
from on_cpu import ENGINE_ARGUMENTS
from rig import NUM_SPEC, Engine, Worker, greedy, prompt_of, speculative_config
from safetensors.torch import load_file, save_file
from tiny import HIDDEN, save_target

VOCABULARY, NEW_TOKENS = 64, 14
RANDOM = {"vocab_size": VOCABULARY, "initializer_range": 0.3, "tie_word_embeddings": False}
OPTIONS = {"skip_tokenizer_init": True, "async_scheduling": False, "kernel_config": {"enable_jit_warmup": False}}


@pytest.fixture(scope="module", autouse=True)
def load_classes():
    """Otherwise vLLM starts a process to look at each."""
    from vllm import ModelRegistry

    for name in (
        "LlamaForCausalLM",
        "LlamaForCausalLMEagle3",
        "Eagle3LlamaForCausalLM",
        "Qwen3_5ForCausalLM",
        "Qwen3_5MTP",
    ):
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


def random_tensors(prefix="", **shapes):
    """Those of bfloat16's numbers, which both sides then hold exactly."""
    return {
        f"{prefix}{name}.weight": (torch.randn(shape) * (0.3 if len(shape) > 1 else 0.5)).bfloat16().float()
        for name, shape in shapes.items()
    }


def random_layer(prefix, inputs, queries):
    square, norm = (HIDDEN, HIDDEN), (HIDDEN,)
    attention = {"q_proj": (queries, inputs), "k_proj": (HIDDEN, inputs), "v_proj": (HIDDEN, inputs), "o_proj": square}
    return (
        random_tensors(prefix + "self_attn.", **attention)
        | random_tensors(prefix + "mlp.", gate_proj=square, up_proj=square, down_proj=square)
        | random_tensors(prefix, input_layernorm=norm, post_attention_layernorm=norm)
    )


def output_table():
    """One of three tokens always wins, so that a random drafter is often right."""
    table = torch.zeros(VOCABULARY, HIDDEN)
    table[3:5] = torch.randint(-8, 9, (2, HIDDEN)) / 16
    table[5] = -table.sum(0)
    return {"lm_head.weight": table}


def add_to_target(folder, tensors):
    weights = {name: each.bfloat16().float() for name, each in load_file(folder / "model.safetensors").items()}
    save_file(weights | output_table() | tensors, folder / "model.safetensors")


def eagle3(target, folder):
    save_target(target, num_hidden_layers=8, **RANDOM)
    add_to_target(target, {})
    folder.mkdir()
    tensors = random_layer("midlayer.", 2 * HIDDEN, HIDDEN) | random_tensors("midlayer.", hidden_norm=(HIDDEN,))
    tensors |= random_tensors(fc=(HIDDEN, 3 * HIDDEN), norm=(HIDDEN,)) | output_table()
    save_file(tensors, folder / "model.safetensors")
    changes = {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "draft_vocab_size": VOCABULARY}
    (folder / "config.json").write_text(json.dumps(json.loads((target / "config.json").read_text()) | changes))
    return folder, {"method": "eagle3", "model": str(folder)}


def mtp(target, _):
    # Linear attention has no kernels on a CPU.
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    layers = {"layer_types": ["full_attention"] * 2, "mtp_num_hidden_layers": 1}
    save_target(target, "qwen3_5_text", rope_parameters=rope, **layers, **RANDOM)
    norms = dict.fromkeys(["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"], (HIDDEN,))
    head = random_layer("mtp.layers.0.", HIDDEN, 2 * HIDDEN) | random_tensors("mtp.", fc=(HIDDEN, 2 * HIDDEN), **norms)
    add_to_target(target, head | random_tensors("mtp.layers.0.self_attn.", q_norm=(32,), k_norm=(32,)))
    return target, {"method": "mtp"}


def rounds_of(llm, prompts):
    """For each prompt: whether it hit the prefix cache, its answer, that answer's length by step, and the drafts."""
    engine, results = llm.llm_engine, []
    runner = engine.engine_core.engine_core.model_executor.driver_worker.worker.model_runner
    execute_model, requests, drafts = runner.execute_model, runner.req_states, []

    def watched(step, *arguments, **options):
        for name, verified in step.scheduled_spec_decode_tokens.items():
            drafts.append(requests.draft_tokens[requests.req_id_to_index[name], : len(verified)].tolist())
        return execute_model(step, *arguments, **options)

    runner.execute_model = watched
    for number, prompt in enumerate(prompts):
        engine.add_request(str(number), {"prompt_token_ids": prompt}, greedy(NEW_TOKENS))
        lengths = []
        while engine.has_unfinished_requests():
            for output in engine.step():
                lengths.append(len(output.outputs[0].token_ids))
        results.append((output.num_cached_tokens > 0, list(output.outputs[0].token_ids), lengths, drafts.copy()))
        drafts.clear()
    engine.engine_core.shutdown()
    return results


@pytest.mark.parametrize("save", [eagle3, mtp])
def test_the_same_drafts_also_after_a_prefix_hit_with_another_continuation(save, tmp_path):
    from vllm import LLM

    target = tmp_path / "target"
    drafter, own_method = save(target, tmp_path / "drafter")
    first, other = (np.array(prompt_of(72, seed)) % VOCABULARY for seed in (1, 2))
    # They part just where a block ends, so the last cached row is followed by another token.
    prompts = [first.tolist(), [*first[:64].tolist(), *other[:5].tolist()]]
    assert prompts[0][64] != prompts[1][64]
    options = OPTIONS | {"enable_prefix_caching": True}

    with Worker(f"--drafter=dspark:{drafter}", f"--target={target}", "--threads=1") as worker:
        ours = rounds_of(Engine(speculative_config(worker), str(target), **options).llm, prompts)
    own_method["num_speculative_tokens"] = NUM_SPEC
    assert ours == rounds_of(LLM(str(target), speculative_config=own_method, **ENGINE_ARGUMENTS, **options), prompts)
    assert [hit for hit, *_ in ours] == [False, True]
    assert all(len(drafts) == len(lengths) - 1 for _, _, lengths, drafts in ours)
    _, _, lengths_after_hit, _ = ours[1]
    assert len(lengths_after_hit) < NEW_TOKENS, "no draft was accepted after the prefix hit"


def test_lookup_suits_a_target_with_no_flags(tmp_path):
    target, prompt = save_target(tmp_path, vocab_size=VOCABULARY, tie_word_embeddings=True), [3, 4, 5, 6]
    options = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "eos_token_id": None}
    with Worker("--drafter=lookup") as worker:
        ((_, answer, lengths, _),) = rounds_of(
            Engine(speculative_config(worker), str(tmp_path), **OPTIONS).llm, [prompt]
        )
    assert prompt + answer == target.generate(torch.tensor([prompt]), **options)[0].tolist()
    assert len(lengths) < NEW_TOKENS / 2
