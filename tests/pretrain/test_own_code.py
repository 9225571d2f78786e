"""A model with its own code, built as NeoBERT is: it has no loss, and names no embeddings."""

import json
import sys
from pathlib import Path

import pytest
from jobs import TEXT, saved, train, workplace  # noqa: F401
from safetensors.torch import save_file
from support import toy_text, toy_tokenizer, write_lines

from mlm_collator.cli.main import main as tool

pytestmark = pytest.mark.filterwarnings("ignore")

SOURCE = """
import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, MaskedLMOutput


class NeoConfig(PretrainedConfig):
    model_type = "neo_for_tests"

    def __init__(self, vocab_size=100, hidden_size=16, **others):
        super().__init__(**others)
        self.vocab_size, self.hidden_size = vocab_size, hidden_size


class Base(PreTrainedModel):
    config_class, base_model_prefix = NeoConfig, "model"


class Neo(Base):
    def __init__(self, config):
        super().__init__(config)
        self.encoder = nn.Embedding(config.vocab_size, config.hidden_size)
        self.mixer = nn.Linear(config.hidden_size, config.hidden_size)
        self.post_init()

    def forward(self, input_ids, attention_mask=None, **others):
        states = self.encoder(input_ids)
        mask = (torch.ones_like(input_ids) if attention_mask is None else attention_mask)[..., None]
        context = (states * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
        return BaseModelOutput(states + self.mixer(context))


class NeoLMHead(Base):
    def __init__(self, config):
        super().__init__(config)
        self.model, self.decoder = Neo(config), nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def forward(self, input_ids, attention_mask=None, **others):
        return MaskedLMOutput(logits=self.decoder(self.model(input_ids, attention_mask)[0]))
"""
CLASSES = {"AutoConfig": "NeoConfig", "AutoModel": "Neo", "AutoModelForMaskedLM": "NeoLMHead"}
TASK = "--task_file=task.csv --task_options seeds=1 steps=2 learning_rates=1e-3"
COMMANDS = [
    "score neo few.txt",
    "unmask neo [MASK]",
    "compare neo neo/ few.txt",
    "task neo --train=task.csv --seeds=1 --steps=2 --learning_rates=1e-3",
]


def publish(source=SOURCE, classes=CLASSES):
    import torch

    size = len(toy_tokenizer())
    toy_tokenizer().save_pretrained("neo")
    Path("neo/neo.py").write_text(source)
    config = {"model_type": "neo_for_tests", "vocab_size": size, "hidden_size": 16}
    config["auto_map"] = {auto: f"neo.{name}" for auto, name in classes.items()}
    Path("neo/config.json").write_text(json.dumps(config))
    shapes = {"model.encoder.weight": (size, 16), "decoder.weight": (size, 16)}
    shapes |= {"model.mixer.weight": (16, 16), "model.mixer.bias": (16,), "decoder.bias": (size,)}
    torch.manual_seed(0)
    weights = {name: 0.1 * torch.randn(shape) for name, shape in shapes.items()}
    save_file(weights, "neo/model.safetensors", {"format": "pt"})


@pytest.fixture(autouse=True)
def _inputs(workplace, tmp_path, monkeypatch):  # noqa: F811
    from transformers import CONFIG_MAPPING, dynamic_module_utils

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(CONFIG_MAPPING, "_extra_content", {})
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it stopped to ask"))
    write_lines(Path("few.txt"), toy_text(12))
    texts = sorted(set(toy_text(60, seed=1)))
    write_lines(Path("task.csv"), ["text,label", *(f"{x} so,{'fox' in x}" for x in texts)])
    publish()
    yield
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_tool_runs_it_only_when_told_to(command, capsys):
    with pytest.raises(SystemExit, match="Pass --trust_remote_code"):
        tool(command.split())
    assert not [name for name in sys.modules if name.endswith(".neo")]
    capsys.readouterr()
    tool([*command.split(), "--trust_remote_code"])
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("has_auto_model", [True, False])
def test_train_py_trains_resumes_and_judges_it(has_auto_model):
    publish(classes={k: v for k, v in CLASSES.items() if has_auto_model or k != "AutoModel"})
    flags = f"{TEXT} --model_name_or_path=neo --learning_rate=0.03 --save_steps=2 {TASK}"
    with pytest.raises(SystemExit, match="Pass --trust_remote_code"):
        train(flags)
    results = train(f"{flags} --trust_remote_code")
    assert results["eval_loss"] < results["before_loss"]
    assert "task_after_accuracy" in results
    resumed = train(
        f"{flags} --trust_remote_code --resume_from_checkpoint=out/checkpoint-2", "next"
    )
    assert resumed["eval_loss"] == pytest.approx(results["eval_loss"])


def test_a_model_that_a_task_cannot_use_is_refused_before_training():
    publish(
        SOURCE.replace(
            "return BaseModelOutput(states + self.mixer(context))", "return [[states]]"
        ).replace("attention_mask)[0]))", "attention_mask)[0][0]))")
    )
    with pytest.raises(SystemExit, match=r"cannot be fine-tuned.*Drop --task_file"):
        train(f"{TEXT} --model_name_or_path=neo --trust_remote_code {TASK}")
    assert not list(Path().glob("out/*"))
    assert train(f"{TEXT} --model_name_or_path=neo --trust_remote_code")["eval_loss"] > 0
