"""An engine records its requests, and `dsparkd replay` plays them to real workers."""

import json
import stat

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from support import process
from support.toy_engine import BLOCK, SHAPE, VOCABULARY, WINDOW, Checker, ToyEngine, prompt_of
from support.worker import PATIENCE_S, Worker, eventually, run

import dsparkd
from dsparkd.engine_core import MIB
from dsparkd.plugin import start
from dsparkd.plugin.options import Options


class Fallible(Checker):
    """It gets a fixed third of the tokens wrong."""

    def step(self, batch):
        super().step(batch)
        batch.ids[:] += batch.ids % 3 == 0
        batch.ids[:] %= VOCABULARY


@pytest.fixture
def drafter():
    return Fallible()


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "new" / "recording"


def files_in(folder):
    return sorted(folder.glob("*.safetensors"))


def tensors_of(path):
    with safe_open(path, "pt") as file:
        assert file.metadata() == {"dsparkd_recording": "1"}
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def answer(engine, seeds, steps=12):
    """Runs these requests side by side, and gives them once they have ended."""
    for index, seed in enumerate(seeds):
        engine.add(index, prompt_of(5 + 9 * index, seed))
    for _ in range(steps):
        engine.step(chunk=10)
    return [engine.remove(index) for index in range(len(seeds))]


def end(engine):
    """Gives its figures, once its recording is written and its worker is free."""
    figures = engine.finish()
    engine.core.client.close()
    del engine.core
    return figures


def replay(*arguments, status=0):
    result = run("replay", "--json", *arguments)
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def recorded(client, folder):
    engine = ToyEngine(client, record=folder, record_share=1)
    return answer(engine, [1, 2, 3]), end(engine)


def test_each_request_is_a_private_safetensors_file_with_its_text_and_rows(recorded, folder):
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700 and sorted(folder.iterdir()) == files_in(folder)
    for index, (request, path) in enumerate(zip(recorded[0], files_in(folder), strict=True)):
        tensors, first_row = tensors_of(path), max(0, 5 + 9 * index - WINDOW)
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert tensors["tokens"].tolist() == request.text and tensors["taps"].tolist() == [0]
        assert tensors["rows"].view(torch.uint64).flatten().tolist() == request.rows[first_row:-1]


@pytest.mark.parametrize("requests", [1, 2, 4])
def test_the_drafter_that_made_a_recording_repeats_the_engines_figures(recorded, folder, worker, drafter, requests):
    figures = recorded[1]
    drafter.take_verdicts()
    report = replay(folder, worker.endpoint, f"--requests={requests}")
    [replayed] = report["workers"]
    assert 0 < figures.accepted_drafts < figures.verified_drafts and set(drafter.verdicts) == {"whole"}
    for counts in (report["engine"], replayed["engines_rounds"]):
        assert counts["verified_by_position"] == figures.verified_by_position
        assert counts["accepted_by_position"] == figures.accepted_by_position
    assert replayed["step_us"]["p50"] <= replayed["round_trip_us"]["p50"] and replayed["short_prompts"] == 0


def test_it_tells_what_the_drafts_that_the_engine_did_not_verify_were_worth(client, folder, worker):
    engine = ToyEngine(client, record=folder, record_share=1, drafts=1)
    answer(engine, [1], steps=300)
    figures = end(engine)
    [replayed] = replay(folder, worker.endpoint)["workers"]
    assert replayed["engines_rounds"]["accepted_by_position"] == figures.accepted_by_position
    assert replayed["accepted_length"] == pytest.approx(sum((2 / 3) ** place for place in range(4)), rel=0.1)
    assert replay(folder, worker.endpoint, "--drafts=1")["workers"][0]["accepted_by_position"] == [
        figures.accepted_drafts
    ]


def test_a_prefix_hit_is_recorded_with_the_rows_that_it_did_not_compute(client, folder, worker, drafter):
    engine = ToyEngine(client, record=folder, record_share=1)
    prompt = prompt_of(6 * BLOCK + 2, 4)
    first = engine.add(0, prompt)
    engine.step()
    engine.add(0, prompt, first.blocks[:6], tokens=prompt)
    for _ in range(5):
        engine.step()
    end(engine)
    [path] = files_in(folder)
    assert tensors_of(path)["tokens"].tolist() == engine.requests[0].text
    drafter.take_verdicts()
    assert replay(path, worker.endpoint)["workers"][0]["short_prompts"] == 0 and set(drafter.verdicts) == {"whole"}


def test_workers_stand_side_by_side_and_one_that_needs_other_taps_says_so(recorded, folder, worker):
    sizes = ("--hidden=4", f"--vocab-size={VOCABULARY}", "--noise-token=0")
    with (
        Worker("--drafter=lookup", geometry=None) as lookup,
        Worker(*sizes, "--taps=0,5", geometry=None) as deeper,
        Worker(*sizes, "--taps=0", "--window=64", geometry=None) as longer,
    ):
        endpoints = [worker.endpoint, lookup.endpoint(), deeper.endpoint(), longer.endpoint()]
        result = run("replay", folder, *endpoints)
    assert result.returncode == 1
    assert f"{endpoints.pop(2)}: its drafter needs the taps [0, 5], but [0] were recorded" in result.stderr
    rows = {line[:24].strip(): line[24:].split() for line in result.stdout.splitlines()}
    length = f"{1 + recorded[1].accepted_drafts / recorded[1].verified_rounds:.2f}"
    assert result.stdout.splitlines()[2].split() == ["engine", *endpoints]
    assert rows["in the engine's rounds"] == [length, length, "1.00", "1.00"]
    assert f"{endpoints[2]} may do better: for 1 requests" in result.stdout


def test_a_drafter_gets_the_taps_that_it_reads_in_its_own_order(tmp_path):
    rows = torch.arange(4 * 3 * 4, dtype=torch.bfloat16).view(4, 3, 4)
    numbers = {"tokens": [1, 2, 3, 4, 5], "taps": [7, 8, 9], "rounds": [[3, 0, 0]]}
    tensors = {name: torch.tensor(values, dtype=torch.int32) for name, values in numbers.items()}
    save_file({"rows": rows, **tensors}, tmp_path / "one.safetensors", {"dsparkd_recording": "1"})
    seen = []

    def draft(window, *_):
        seen.extend(bytes(row) for _, row in window)
        return [5, 0, 0], [1.0] * 3

    with dsparkd.Worker(dsparkd.FunctionDrafter(draft, dsparkd.Geometry(**SHAPE | {"taps": (9, 7)}))) as worker:
        replay(tmp_path, worker.endpoint, "--drafts=1")
    assert b"".join(seen) == rows[:3, [2, 0]].contiguous().view(torch.uint8).numpy().tobytes()


def test_a_recording_that_was_cut_off_keeps_its_whole_requests(recorded, folder, worker):
    first, second, _ = files_in(folder)
    first.write_bytes(first.read_bytes()[:-1])
    second.write_bytes(second.read_bytes().replace(b'recording":"1"', b'recording":"2"'))
    result = run("replay", folder, worker.endpoint)
    assert result.returncode == 0 and result.stdout.startswith("1 requests, without 2 files")
    assert "it is cut off" in result.stderr and "its format has version 2" in result.stderr
    assert "has no recorded request" in replay(folder.parent, worker.endpoint, status=1)["error"]


class Projecting(Checker):
    def __init__(self):
        super().__init__()
        self.spec = dsparkd.Spec(dsparkd.Geometry(**SHAPE | {"taps": (0, 1)}))

    def row_projection(self):
        return dsparkd.Projection(np.zeros((4, 8), np.uint16), np.ones(4, np.float32), 0)


@pytest.mark.parametrize("records", [False, True])
def test_rows_are_whole_while_a_plug_in_records(folder, records):
    with dsparkd.Worker(Projecting()) as worker:
        options = Options.parse({"endpoint": worker.endpoint, "record": str(folder) if records else None})
        known = start.KnownSpec(dsparkd.fetch_spec(worker.endpoint), is_from_worker=True)
        with start.connect(options, known, max_requests=4, max_model_len=100, sampled=False) as client:
            client.wait_ready(PATIENCE_S)
            assert (ToyEngine(client, **options.core_options()).core.projection() is None) == records


def test_by_default_one_request_in_ten_is_recorded(client, folder):
    engine = ToyEngine(client, record=folder)
    texts = [answer(engine, [seed], steps=2)[0].text for seed in range(25)]
    end(engine)
    assert [tensors_of(path)["tokens"].tolist() for path in files_in(folder)] == texts[::10]


def test_it_stays_within_its_size_with_what_was_there_before(client, folder):
    folder.mkdir(parents=True)
    (folder / "earlier").write_bytes(bytes(3000))
    engine = ToyEngine(client, record=folder, record_share=1, record_mib=8000 / MIB)
    for seed in range(10):
        answer(engine, [seed, 100 + seed])
    assert end(engine).verified_rounds > 200
    assert 6000 < sum(path.stat().st_size for path in folder.iterdir()) <= 8000
    assert all(map(tensors_of, files_in(folder)))


def test_an_answer_ends_where_a_step_is_missing(client, folder):
    engine = ToyEngine(client, record=folder, record_share=1)
    request = engine.add(0, prompt_of(5, 5))
    for _ in range(3):
        engine.step()
    before = list(request.text)
    engine.run()
    engine.step()
    end(engine)
    assert tensors_of(files_in(folder)[0])["tokens"].tolist() == before


def test_a_request_that_does_not_fit_the_buffer_is_left_out(client, folder):
    engine = ToyEngine(client, record=folder, record_share=1, record_mib=1)
    engine.core.add_request(0, 5, tokens=np.zeros(MIB // 4))
    [request] = answer(engine, [6])
    end(engine)
    assert [tensors_of(path)["tokens"].tolist() for path in folder.iterdir()] == [request.text]


def test_a_disk_that_fails_ends_the_recording_and_costs_no_draft(client, folder, capfd):
    engine = ToyEngine(client, record=folder, record_share=1)
    folder.rmdir()
    answer(engine, [7])
    eventually(lambda: "has ended after 0 requests" in process.captured_stderr())
    answer(engine, [8])
    assert end(engine).outcomes["drafted"] >= 22


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"record": "/proc/nowhere"}, "cannot record in '/proc/nowhere'"), ({"record_share": 0}, "share of requests")],
)
def test_bad_options_stop_the_start(client, folder, options, complaint):
    with pytest.raises(dsparkd.ConfigError, match=complaint):
        ToyEngine(client, **{"record": folder, **options})
