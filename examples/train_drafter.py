"""Trains a one-layer DSpark drafter for a small chat model on that model's own answers. A CPU is enough.

python examples/train_drafter.py smollm-drafter
python examples/speculate.py --target HuggingFaceTB/SmolLM2-135M-Instruct --drafter smollm-drafter
"""

import argparse
import math
import random
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from prompts import training_prompts
from torch import Tensor
from torch.nn.functional import binary_cross_entropy, linear
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from dsparkd.engine.taps import Taps
from dsparkd.torch_drafter.checkpoint import save
from dsparkd.torch_drafter.config import Config
from dsparkd.torch_drafter.model import Attention, Model, Rotation

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
TAPS = (9, 19, 28)
BLOCK = 4
WINDOW = 128
PROMPTS_PER_BATCH = 128
COMMON_TOKENS = 4096  # The loss looks at these alone; the whole vocabulary would cost four times as much.
ANSWERS_PER_STEP = 2
ANCHORS_PER_ANSWER = 48
WARM_UP = 0.04  # The share of the training in which the learning rate rises.
LOOK_BACK = (1, 1, 1, 1, 1, 2, 2, 3, 4)  # How far behind itself each attention head starts out looking.
TEMPERATURE = 0.7  # The one at which the protocol samples drafts.


class Answer(NamedTuple):
    """A prompt with the target's answer, and the target's states at every token but the last."""

    tokens: Tensor
    prompt_length: int
    rows: Tensor
    last_layer: Tensor


def collect_answers(target: Any, prompts: list[str], answer_tokens: int, store: Path | None) -> list[Answer]:
    tokenizer = AutoTokenizer.from_pretrained(TARGET, padding_side="left")
    answers = []
    for start in tqdm(range(0, len(prompts), PROMPTS_PER_BATCH), desc="generating"):
        batch = prompts[start : start + PROMPTS_PER_BATCH]
        file = store and store / f"prompts-{start}-{start + len(batch)}-tokens-{answer_tokens}.pt"
        if file and file.exists():
            answers += [Answer(*fields) for fields in torch.load(file)]
            continue
        answers += (fresh := answer_batch(target, tokenizer, batch, answer_tokens))
        if file:
            torch.save([tuple(answer) for answer in fresh], file.with_suffix(".part"))
            file.with_suffix(".part").rename(file)
    return [answer for answer in answers if len(answer.tokens) > answer.prompt_length + BLOCK]


def answer_batch(target: Any, tokenizer: Any, prompts: list[str], answer_tokens: int) -> list[Answer]:
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    with Taps(target, (*TAPS, target.config.num_hidden_layers - 1)) as taps:
        tokens = target.generate(
            **inputs, max_new_tokens=answer_tokens, cache_implementation="static", disable_compile=True
        )
        return unpad(tokens, taps.take(), inputs["attention_mask"], tokenizer.eos_token_id)


def unpad(tokens: Tensor, states: Tensor, prompt_masks: Tensor, eos: int) -> list[Answer]:
    answers = []
    width = prompt_masks.shape[1]
    for sequence, state, length in zip(tokens, states, prompt_masks.sum(dim=1).tolist(), strict=True):
        answer = sequence[width:].tolist()
        end = width + (answer.index(eos) + 1 if eos in answer else len(answer))
        kept = state[width - length : end - 1].unflatten(1, (len(TAPS) + 1, -1))
        answers.append(Answer(sequence[width - length : end], length, kept[:, :-1].flatten(1), kept[:, -1]))
    return answers


def new_drafter(target: Any) -> Model:
    shape = target.config
    drafter = Model(
        Config(
            hidden_size=shape.hidden_size,
            intermediate_size=shape.intermediate_size // 2,
            num_hidden_layers=1,
            num_attention_heads=shape.num_attention_heads,
            num_key_value_heads=shape.num_attention_heads,
            head_dim=shape.head_dim,
            vocab_size=shape.vocab_size,
            rms_norm_eps=shape.rms_norm_eps,
            rope_theta=10_000.0,
            target_layer_ids=TAPS,
            block_size=BLOCK,
            mask_token_id=0,
            attention_bias=True,
            markov_rank=64,
            enable_confidence_head=True,
            confidence_head_with_markov=True,
        )
    )
    drafter.embed_tokens.weight = drafter.lm_head.weight = target.lm_head.weight
    torch.nn.init.constant_(drafter.norm.weight, 0.35)  # Small logits: a new drafter has nothing to be sure of.
    assert drafter.markov_head is not None
    # Tokens that training never meets must get no bias and give none.
    torch.nn.init.zeros_(drafter.markov_head.markov_w2.weight)
    torch.nn.init.normal_(drafter.markov_head.markov_w1.weight, std=0.05)
    aim_attention(drafter)
    return drafter


@torch.no_grad()
def aim_attention(drafter: Model) -> None:
    """The newest rows say the most, and a short training should not be spent on finding that out.

    Under RoPE a constant query matches best, at a distance d, the key that is the same constant turned by d.
    """
    query = torch.zeros(len(LOOK_BACK), 1, drafter.config.head_dim)
    query[..., :8] = 3  # The pairs that turn fastest tell neighbours apart.
    for attention in drafter.modules():
        if isinstance(attention, Attention):
            attention.q_proj.bias.copy_(query.flatten())
            attention.k_proj.bias.copy_(Rotation(drafter.config, torch.tensor(LOOK_BACK))(query).flatten())
            attention.q_norm.weight.fill_(2)


class Distillation:
    """The loss: each position of a block learns the target's distribution, and the confidence head their overlap."""

    def __init__(self, drafter: Model, target: Any, answers: list[Answer]) -> None:
        self.drafter = drafter
        self.target_norm = target.model.norm
        counts = torch.cat([answer.tokens for answer in answers]).bincount(minlength=drafter.config.vocab_size)
        self.common = counts.topk(COMMON_TOKENS).indices
        self.common_head = target.lm_head.weight[self.common]
        # A few features of the residual stream are a hundred times the rest, and would drown them.
        sample = torch.cat([answer.rows[answer.prompt_length :] for answer in answers[:64]])
        self.row_scale = sample.float().square().mean(dim=0).rsqrt()

    def loss(self, answer: Answer) -> Tensor:
        drafter, markov = self.drafter, self.drafter.markov_head
        assert markov is not None
        choices = len(answer.tokens) - BLOCK - answer.prompt_length
        anchors = answer.prompt_length + torch.randperm(choices)[:ANCHORS_PER_ANSWER]
        positions = anchors[:, None] + torch.arange(BLOCK)
        row_positions = torch.arange(len(answer.rows))

        # All blocks run at once. Each sees itself and the window before its anchor, as it will when served.
        anchor_of = anchors.repeat_interleave(BLOCK)[:, None]
        in_window = (row_positions < anchor_of) & (row_positions >= anchor_of - WINDOW)
        visible = torch.cat([in_window, anchor_of == anchor_of.T], dim=1)
        context = drafter.context(answer.rows[None] * self.row_scale, row_positions[None])
        hidden = drafter.block(answer.tokens[anchors][None], positions[None], context, visible[None])[0]

        previous = answer.tokens[positions]
        bias = linear(markov.markov_w1(previous), markov.markov_w2.weight[self.common])
        log_q = ((linear(hidden, self.common_head) + bias) / TEMPERATURE).log_softmax(dim=-1)
        first = answer.prompt_length
        target_logits = linear(self.target_norm(answer.last_layer[first:].float()), self.common_head)
        p = (target_logits / TEMPERATURE).softmax(dim=-1)[positions - first]

        overlap = torch.minimum(p, log_q.detach().exp()).sum(dim=-1).clamp(max=1)
        losses = binary_cross_entropy(drafter.confidence(hidden.detach(), previous), overlap, reduction="none")
        losses = losses - (p * log_q).sum(dim=-1)
        # A late draft counts only if the earlier ones were accepted.
        return (losses * (-0.5 * torch.arange(BLOCK)).softmax(dim=0)).sum(dim=1).mean()


def train(target: Any, answers: list[Answer], steps: int, minutes: float) -> Model:
    drafter = new_drafter(target.requires_grad_(False))
    distillation = Distillation(drafter, target, answers)
    weights = {name: weight for name, weight in drafter.named_parameters() if weight.requires_grad}
    markov = [weights.pop(name) for name in list(weights) if name.startswith("markov_head")]
    groups = [{"params": list(weights.values()), "peak_lr": 1e-3}, {"params": markov, "peak_lr": 8e-3}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.1, fused=True)
    progress, start = tqdm(range(steps), desc="training"), time.monotonic()
    for step in progress:
        done = max((step + 0.5) / steps, (time.monotonic() - start) / (60 * minutes))
        if done >= 1:
            break
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * min(done / WARM_UP, 1 - done)
        loss = torch.stack([distillation.loss(answer) for answer in random.choices(answers, k=ANSWERS_PER_STEP)]).mean()
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.2f}", refresh=False)
    drafter.fc.weight.data *= distillation.row_scale  # The checkpoint takes rows as they come.
    return drafter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where to save the checkpoint")
    parser.add_argument("--prompts", type=int, default=640, help="how many prompts the target answers")
    parser.add_argument("--answer-tokens", type=int, default=144, help="the most tokens in an answer")
    parser.add_argument("--steps", type=int, default=1500, help="optimiser steps")
    parser.add_argument("--minutes", type=float, default=math.inf, help="take fewer steps, to train no longer")
    parser.add_argument("--answers", type=Path, help="a folder that keeps the answers from one run to the next")
    args = parser.parse_args()
    if args.prompts < 1 or args.steps < 1 or not args.minutes > 0 or args.answer_tokens <= BLOCK:
        parser.error(f"--prompts, --steps and --minutes must be positive, and --answer-tokens above {BLOCK}")
    for folder in filter(None, (args.folder, args.answers)):
        folder.mkdir(parents=True, exist_ok=True)  # Better to fail now than after the training.

    random.seed(0)
    torch.manual_seed(0)
    target = AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32)
    answers = collect_answers(target, training_prompts()[: args.prompts], args.answer_tokens, args.answers)
    save(train(target, answers, args.steps, args.minutes), args.folder)
    print(f"saved the drafter to {args.folder}")


if __name__ == "__main__":
    main()
