import json

import pytest
import yaml


@pytest.fixture
def make_run(tmp_path, monkeypatch):
    """Writes a run folder by hand, so that its figures are known."""
    monkeypatch.chdir(tmp_path)

    def make_run(name, loss=1.0, status="finished", files=(), **config):
        folder = tmp_path / "runs" / name
        folder.mkdir(parents=True)
        config = {"name": name, "seed": 0, "optimizer": {"type": "sgd", "lr": 0.1}, **config}
        (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        contents = {
            "summary.json": {"status": status, "step": 20, "val_loss": loss, "best_val_loss": loss},
            "env.json": {"data_fingerprint": "a"},
            "metrics.jsonl": [{"step": 10, "split": "train", "loss": 2.0}, {"step": 20, "split": "val", "loss": loss}],
            **dict(files),
        }
        for file, content in contents.items():
            rows = content if isinstance(content, list) else [content]
            (folder / file).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return folder

    return make_run
