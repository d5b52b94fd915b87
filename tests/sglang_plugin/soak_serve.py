"""The manual's command as it is typed, for SmolLM2 on three ranks. Each of its processes imports SGLang anew."""

import openai
import pytest
from huggingface_hub import snapshot_download
from on_cpu import SMOL
from rig import NUM_SPEC
from server import AS_TYPED, Judge, Server
from transformers import AutoTokenizer

MESSAGES = [{"role": "user", "content": "Name the planets of the solar system."}]


@pytest.mark.timeout(1200)
def test_a_chat_is_drafted_with_overlap_on_three_ranks_and_outlives_the_worker(tmp_path):
    model = snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*")
    tokenizer = AutoTokenizer.from_pretrained(model)
    prompt = tokenizer.encode(tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False))
    with (
        Judge(tmp_path, model, taps=(19, -1, 30, 9)) as judge,
        Server(model, judge, "--tp-size=3", launch=AS_TYPED) as server,
    ):
        answer = tokenizer.decode(judge.teach(prompt, 13))
        chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0).chat.completions
        request = {"model": SMOL, "messages": MESSAGES, "temperature": 0, "max_tokens": 13}
        judge.verdicts_on(server)
        server.take_widths()
        assert chat.create(**request).choices[0].message.content == answer
        widths = server.take_widths()
        assert set(widths) == {1 + NUM_SPEC} and len(widths) <= 5 and judge.verdicts_on(server) == {"right"}
        with server.held_at(len(prompt) + 4, chat.create, **request) as reply:
            judge.kill()
        assert reply.result().choices[0].message.content == answer and server.take_widths()[-1] == 1
        judge.start()
