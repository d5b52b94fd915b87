"""A real drafter, whose rows the engine projects."""

import pytest
import torch
from rig import PATIENCE_S, WINDOW, Engine, Worker, prompt_of, speculative_config

from dsparkd.torch_drafter.checkpoint import save
from dsparkd.torch_drafter.config import Config
from dsparkd.torch_drafter.model import Model

HIDDEN = 576


def save_drafter(folder, seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 49152}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    rest = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "target_layer_ids": (9, 19), "block_size": 3, "mask_token_id": 0}
    model = Model(Config(**sizes, **heads, **rest))
    save(model, folder)
    return model.bfloat16().float().requires_grad_(False)


@pytest.fixture
def sent(monkeypatch):
    """The rows of each step, as the target gave them and as they were handed to the client."""
    from dsparkd.plugin import transfer

    steps, start = [], transfer.HostCopy.start

    def spy(copy, on_device, projection):
        start(copy, on_device, projection)
        rows = torch.from_numpy(copy.wait(None).rows.copy()).view(torch.bfloat16).view(len(on_device.tokens), -1)
        steps.append((torch.cat(on_device.taps, dim=1).bfloat16().float(), rows))

    monkeypatch.setattr(transfer.HostCopy, "start", spy)
    return steps


def test_rows_are_projected_and_new_weights_drop_the_windows_and_have_a_prefix_computed_again(tmp_path, sent):
    def expect_projected_by(model):
        whole, projected = sent[-1]
        torch.testing.assert_close(projected.float(), model.hidden_norm(model.fc(whole)), rtol=0.01, atol=0.01)

    first, second, prompt = save_drafter(tmp_path / "1", 1), save_drafter(tmp_path / "2", 2), prompt_of(70, 1)
    (tmp_path / "served").symlink_to("1")
    with Worker(f"--drafter=dspark:{tmp_path / 'served'}", f"--window={WINDOW}", "--threads=1") as worker:
        engine = Engine(speculative_config(worker))
        answers = engine.answers([prompt], 4)
        assert engine.answers([prompt], 4) == answers
        expect_projected_by(first)
        figures = engine.take_figures()
        assert figures.outcomes["drafted"] == 8 and figures.short_windows == 0

        with engine.stepping(prompt_of(60, 2), 8) as step:
            step()
            worker.kill()
            (tmp_path / "served").unlink()
            (tmp_path / "served").symlink_to("2")
            worker.start()
            engine.client.wait_ready(PATIENCE_S)
            engine.take_figures()
            step()
            expect_projected_by(second)
            assert engine.take_figures().short_windows == 1
        (output,) = engine.outputs([prompt], 4)
        assert [list(output.outputs[0].token_ids)] == answers and output.num_cached_tokens == 0
        assert engine.take_figures().short_windows == 0
