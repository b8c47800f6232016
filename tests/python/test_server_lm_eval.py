"""lm-eval scores a local task through `slantile serve`, and through stock transformers."""

import json
import os

import pytest
from test_server import command
from tiny_models import TEXT, build, save


@pytest.mark.skipif(not os.environ.get("SLANTILE_TEST_FULL"), reason="it runs in make test-full")
def test_lm_eval_agrees_with_itself_on_transformers(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    lm_eval = pytest.importorskip("lm_eval", reason="it needs `pip install --group lm-eval`")
    from lm_eval.tasks import TaskManager

    folder = save(build(eos_token_id=None), tmp_path / "model")
    choices = [" times", " is 0", " café."]
    rows = [{"text": line[:-9], "gold": n % 3} for n, line in enumerate(TEXT.splitlines()[:12])]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"dataset_path": "json", "test_split": "test", "doc_to_text": "text"}
    data["dataset_kwargs"] = {"data_files": {"test": str(tmp_path / "rows.jsonl")}}
    kinds = {
        "choose": {
            "output_type": "multiple_choice",
            "doc_to_target": "gold",
            "doc_to_choice": choices,
        },
        "write": {
            "output_type": "generate_until",
            "doc_to_target": "text",
            "generation_kwargs": {"until": ["e"], "max_gen_toks": 8, "do_sample": False},
        },
    }
    for name, fields in kinds.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, **data, **fields}))

    def evaluate(kind, **arguments):
        tasks = TaskManager(include_path=str(tmp_path), include_defaults=False)
        found = lm_eval.simple_evaluate(
            kind, arguments, list(kinds), task_manager=tasks, batch_size=4, device="cpu"
        )
        scores = [each[0] for row in found["samples"]["choose"] for each in row["resps"]]
        texts = [row["resps"][0][0] for row in found["samples"]["write"]]
        return *zip(*scores, strict=True), texts, found["results"]["choose"]["acc,none"]

    with command(folder, "--dtype", "float32") as (_, about):
        url = about["url"] + "/completions"
        ours = evaluate("local-completions", model=str(folder), base_url=url, max_length=128)
    stock = evaluate("hf", pretrained=str(folder), dtype="float32")
    assert len(set(ours[0])) == 36 and any(ours[2])
    assert ours[0] == pytest.approx(stock[0], abs=1e-3)
    assert ours[1:] == stock[1:]
