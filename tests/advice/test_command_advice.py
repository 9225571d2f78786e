"""Each error of the two commands that names a remedy: cause it, follow the remedy, and succeed.

tests/evaluation/tasks/test_task_advice.py does so for a task's columns and labels.
"""

import errno
import gzip
import itertools
import json
import shlex
import shutil
import zipfile
from pathlib import Path

import datasets
import pytest
import transformers
from jobs import saved, workplace  # noqa: F401
from support import tiny_model, toy_collator, toy_text, toy_tokenizer, toy_trainer, write_lines

from mlm_collator import pretrain
from mlm_collator.cli.main import main as tool
from mlm_collator.corpus import cache

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]

LINES = sorted(set(toy_text()))
QUICK = "--use_cpu --cache_dir=cache --output_dir=out --max_seq_length=24 --max_steps=1 --do_train"
QUICK += " --per_device_train_batch_size=4 --save_strategy=no"
SMALL = "--config_overrides=hidden_size=8,intermediate_size=8"
WORDS = f"--tokenizer_name=tokenizer {SMALL}"
NEW, OLD = f"--train_file=text.txt {WORDS}", "--train_file=text.txt --model_name_or_path=model"
SPANS = "--train_file=text.txt --objective=span_corruption"
is_new_transformers = transformers.__version__ >= "5"


def write_files():
    tiny_model(vocab_size=len(toy_tokenizer())).save_pretrained("model")
    tiny_model(vocab_size=len(toy_tokenizer())).bert.save_pretrained("encoder")
    tiny_model(vocab_size=len(toy_tokenizer())).save_pretrained("bare_model")
    for folder in ("model", "encoder"):
        toy_tokenizer().save_pretrained(folder)
    toy_tokenizer(-30).save_pretrained("smaller")
    toy_collator(50).save_pretrained("collator")
    texts = {
        "terms.txt": ["red fox"],
        "empty.txt": [""],
        "weights.txt": ["red fox\tmuch"],
        "other.txt": [f"{line} {line}" for line in toy_text(40, seed=5)],
        "one.txt": LINES[:1],
        "greek.txt": [f"αβγ δεζ {'η' * size}" for size in range(1, 40)],
        "dna.txt": [
            "".join("ACGT"[(at * size + at * at // 3) % 4] for at in range(60))
            for size in range(40)
        ],
        "ids.jsonl": [json.dumps({"input_ids": toy_tokenizer().encode(line)}) for line in LINES],
        "two.csv": [
            "claim,evidence",
            *(f"{a},{b}" for a, b in itertools.pairwise(LINES)),
        ],
        "quoted.tsv": ["text\tid", f'"{LINES[0]}\t1', *(f"{line}\t2" for line in LINES[1:])],
        "headless.csv": LINES,
        "plain.fasta": ["MKTAYIAK", "QRQISFVK", "SHFSRQLE"],
        "variants.csv": ["change,note", "K2R,x"],
    }
    for name, lines in texts.items():
        write_lines(Path(name), lines)
    Path("latin.txt").write_text("\n".join(f"{line} é" for line in LINES), encoding="cp1252")
    Path("wide.txt").write_text("\n".join(LINES), encoding="utf-16-le")
    Path("text.txt.gz").write_bytes(gzip.compress(Path("text.txt").read_bytes()))
    Path("cut.txt.gz").write_bytes(Path("text.txt.gz").read_bytes()[:-40])
    with zipfile.ZipFile("texts.zip", "w") as archive:
        archive.write("text.txt")
    shutil.unpack_archive("texts.zip", "unpacked")
    datasets.DatasetDict(books=datasets.Dataset.from_dict({"text": LINES})).save_to_disk("splits")


@pytest.fixture(autouse=True)
def _files(workplace):  # noqa: F811
    write_files()


def train(flags, usual=QUICK):
    pretrain.main(shlex.split(f"{usual} {flags}"))


def assert_trains(flags, usual=QUICK):
    train(flags, usual)
    assert saved("all_results")["train_loss"] > 0
    shutil.rmtree("out")


# The flags that stay, those that cause the error, its advice, and what takes their place.
TRAINING = [
    # Flags that do not go together
    (NEW, "--objective=diffusion --unit=word", "or pass --objective mlm", ["--unit=word"]),
    (WORDS, "--validation_file=text.txt", "Add --train_file", ["--train_file=text.txt"]),
    (f"{NEW} --streaming", "--max_steps=-1", "Add --max_steps", [""]),
    (NEW, "--dtype=float16", "Drop --dtype", [""]),
    (NEW, "--lora_rank=2", "Add --model_name_or_path", []),
    (f"{OLD} --lora_rank=2", "--optim=muon", "Drop --optim", [""]),
    (f"{NEW} --term_weight=2", "", "Add --weight_terms", ["--weight_terms=terms.txt"]),
    (f"{NEW} --token_weights 9:2", "--rare_token_power=0.5", "Drop one of them", [""]),
    (OLD, "--model_size=mini", "Drop one of them", [""]),
    (NEW, "--rare_token_power=3", "Try 0.5", ["--rare_token_power=0.5"]),
    (NEW, "--file_weights 1 2", "Give one for each", ["--file_weights 1"]),
    (NEW, "--task_options seeds=1", "Add --task_file", []),
    (NEW, "--report_to=nowhere", "or choose among", ["--report_to=none"]),
    (
        NEW,
        "--attn_implementation=flash_attention_2",
        "Drop --attn",
        ["--attn_implementation=eager"],
    ),
    (NEW, "--extend_positions", "Add --model_name_or_path", []),
    (f"{OLD} --new_vocabulary", "--lora_rank=2", "without --lora_rank", ["--vocab_size=80"]),
    (
        f"{NEW} --early_stopping_patience=1",
        "",
        "drop the flags on saving",
        ["--save_strategy=steps --eval_steps=1"],
    ),
    (
        f"{NEW} --lr_scheduler_type=cosine_with_min_lr",
        "",
        "as JSON in --lr_scheduler_kwargs",
        ["""--lr_scheduler_kwargs='{"min_lr_rate": 0.1}'"""],
    ),
    # Flags of older tutorials
    (NEW, "--evaluation_strategy epoch", "Use --eval_strategy", ["--eval_strategy epoch"]),
    (NEW, "--torch_dtype=bfloat16", "Use --dtype", ["--dtype=bfloat16"]),
    (
        NEW,
        "--block_size 16 --mlm",
        "Use --max_seq_length. --mlm .* Drop it",
        ["--max_seq_length 16"],
    ),
    (NEW, "--learing_rate 0.1", "Use --learning_rate", ["--learning_rate 0.1"]),
    *[
        (NEW, "--no_cuda", "Use --use_cpu", [""]),
        (
            f"{NEW} --line_by_line",
            "--group_by_length",
            "Use --train_sampling_strategy group_by_length",
            ["--train_sampling_strategy group_by_length"],
        ),
    ]
    * is_new_transformers,
    # The model and its rows
    (NEW, "--model_type=gpt9", "Try bert", ["--model_type=bert"]),
    (NEW, "--config_overrides=hidden_size", "Give name=value pairs", [""]),
    (NEW, "--config_overrides=width=8", "It has .*hidden_size", [""]),
    (
        f"{OLD} --max_seq_length=140",
        "",
        "--extend_positions",
        ["--extend_positions", "--max_seq_length=130"],
    ),
    (
        f"{OLD} --pad_to_multiple_of=64",
        "--max_seq_length=130",
        "Lower --max_seq",
        ["--max_seq_length=128"],
    ),
    (
        f"{NEW} --dataloader_drop_last",
        "--per_device_train_batch_size=999",
        "lower --per_device_train_batch_size",
        [""],
    ),
    (SPANS, "--packing", "Drop --packing", [""]),
    (
        f"{OLD} --tokenizer_name=smaller",
        "",
        "the model's own as --tokenizer_name, or .* --new_vocabulary",
        ["--tokenizer_name=model", "--new_vocabulary"],
    ),
    (
        NEW,
        "--collator_name_or_path=collator",
        "give its settings as flags",
        ["--mlm_probability=0.15"],
    ),
    (f"--train_file=ids.jsonl {SMALL}", "", "--tokenizer_name", ["--tokenizer_name=tokenizer"]),
    (OLD, "--add_tokens=empty.txt", "Give one a line", ["--add_tokens=terms.txt"]),
    (OLD, "--weight_terms=weights.txt", "perhaps a tab", ["--weight_terms=terms.txt"]),
    (
        f"--train_file=dna.txt --tokenizer_type=6mer --vocab_size=12 {SMALL}",
        "",
        "a larger --vocab_size, shorter units",
        ["--vocab_size=5000", "--tokenizer_type=1mer"],
    ),
    (f"--train_file=greek.txt {SMALL}", "--tokenizer_name=tokenizer", "for a new one", [""]),
    # The text
    (WORDS, "--train_file=txet.txt", "Check the path", ["--train_file=text.txt"]),
    (WORDS, "--train_file=texts.zip", "Unpack it, and name the folder", ["--train_file=unpacked"]),
    (WORDS, "--train_file=cut.txt.gz", "Copy it again", ["--train_file=text.txt.gz"]),
    (f"--train_file=latin.txt {WORDS}", "", "--encoding cp1252", ["--encoding cp1252"]),
    (f"--train_file=wide.txt {WORDS}", "", "such as utf-16-le", ["--encoding utf-16-le"]),
    (f"--train_file=latin.txt {WORDS}", "--encoding=western", "Try cp1252", ["--encoding=cp1252"]),
    (f"--train_file=two.csv {WORDS}", "", "--text_column", ["--text_column claim evidence"]),
    (f"--train_file=quoted.tsv {WORDS}", "", "--no_quotes", ["--no_quotes"]),
    (f"--train_file=headless.csv {WORDS}", "", "--format text", ["--format text"]),
    (f"--train_file=plain.fasta {SMALL}", "", "--format text", ["--format text"]),
    (WORDS, "--train_file=splits", "Name the folder of one", ["--train_file=splits/books"]),
    (
        f"{NEW} --eval_strategy=epoch --validation_split_percentage=0",
        "",
        "Add --validation_file",
        ["--validation_file=other.txt"],
    ),
    (
        f"--train_file=one.txt {WORDS} --eval_strategy=epoch",
        "",
        "a --validation_file with other text",
        ["--validation_file=dna.txt --tokenizer_name=tokenizer --validation_file=other.txt"],
    ),
    (NEW, "--validation_file text.txt one.txt", "Give other validation text, or drop it", [""]),
    (
        f"{WORDS} --train_file text.txt one.txt --file_weights 1e-6 1",
        "--max_steps=-1",
        "Set the run's length with --max_steps",
        [""],
    ),
    (
        f"{NEW} --max_steps=30 --logging_steps=1",
        "--learning_rate=1e30",
        "Lower --learning_rate",
        [""],
    ),
]


@pytest.mark.parametrize(
    ("flags", "cause", "advice", "remedies"), TRAINING, ids=lambda x: str(x)[-28:]
)
def test_train_py(flags, cause, advice, remedies):
    with pytest.raises(SystemExit, match=advice):
        train(f"{flags} {cause}")
    shutil.rmtree("out", ignore_errors=True)
    for remedy in remedies:
        assert_trains(f"{flags} {remedy}")
    if "--model_name_or_path" in advice:
        assert_trains(f"{OLD} {cause}")
    if "--task_file" in advice:
        write_lines(Path("task.csv"), ["text,label", *(f"{x} so,{'fox' in x}" for x in LINES[:40])])
        assert_trains(f"{flags} {cause} steps=2 learning_rates=1e-3 --task_file=task.csv")


@pytest.mark.skipif(not is_new_transformers, reason="it is still a flag")
def test_the_folder_of_tensorboards_logs(monkeypatch):
    pytest.importorskip("tensorboard")
    with pytest.raises(SystemExit, match="TENSORBOARD_LOGGING_DIR"):
        train(f"{NEW} --report_to=tensorboard --logging_dir=logs")
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", "logs")
    assert_trains(f"{NEW} --report_to=tensorboard")
    assert list(Path("logs").rglob("events.*"))


def test_an_empty_list_in_a_file_of_arguments():
    Path("arguments.json").write_text(json.dumps({"report_to": [], "train_file": "text.txt"}))
    assert_trains(f"{QUICK} {WORDS}", usual="arguments.json")


def test_an_output_folder_with_earlier_work():
    saving = f"{NEW} --save_strategy=steps"
    with pytest.raises(SystemExit, match="--resume_from_checkpoint auto to start afresh"):
        train(f"{saving} --resume_from_checkpoint")
    train(f"{saving} --resume_from_checkpoint=auto")
    with pytest.raises(
        SystemExit, match=r"Choose another --output_dir, or .* --overwrite_output_dir"
    ):
        train(saving)
    train(f"{saving} --output_dir=elsewhere")
    train(f"{saving} --overwrite_output_dir")
    with pytest.raises(SystemExit, match=r"one of its inputs. Choose another --output_dir"):
        train("--train_file=text.txt --model_name_or_path=out --overwrite_output_dir")
    train("--train_file=text.txt --model_name_or_path=out --output_dir=further")

    shutil.copytree("out/checkpoint-1", "killed/checkpoint-1")
    with pytest.raises(SystemExit, match="Pass --resume_from_checkpoint to carry on"):
        train(f"{saving} --output_dir=killed")
    with pytest.raises(SystemExit, match="start a new run from the checkpoint"):
        train(f"{saving} --output_dir=killed --resume_from_checkpoint --validation_file=other.txt")
    train("--train_file=text.txt --model_name_or_path=killed/checkpoint-1 --output_dir=new")
    train(f"{saving} --output_dir=killed --resume_from_checkpoint --max_steps=2")
    assert saved("trainer_state", "killed")["global_step"] == 2


def test_a_file_of_the_users_in_the_way():
    Path("out").mkdir()
    Path("out/config.json").write_text("{}")
    with pytest.raises(SystemExit, match="or replace it with --overwrite_output_dir"):
        train(NEW)
    assert_trains(f"{NEW} --overwrite_output_dir")


@pytest.mark.parametrize("resume", ["=stock/checkpoint-2", "=auto --output_dir=stock"])
def test_a_stock_trainers_checkpoint(resume):
    model, rows = tiny_model(vocab_size=len(toy_tokenizer())), [toy_tokenizer()(x) for x in LINES]
    collator = transformers.DataCollatorForLanguageModeling(toy_tokenizer())
    saving = {"save_strategy": "steps", "save_steps": 2}
    args = toy_trainer("stock", max_steps=2, **saving).args
    transformers.Trainer(model, args, collator, rows, processing_class=toy_tokenizer()).train()

    with pytest.raises(SystemExit, match=r"MLMTrainer.*--model_name_or_path .*stock.checkpoint-2"):
        train(f"{NEW} --resume_from_checkpoint{resume}")
    assert_trains("--train_file=text.txt --model_name_or_path stock/checkpoint-2")
    trainer = toy_trainer("stock", model, collator, rows, max_steps=4, **saving)
    assert trainer.train("stock/checkpoint-2").global_step == 4


def failing_with(number):
    def fail(path, *_, **__):
        raise OSError(number, "as the file system would say")

    return fail


def test_a_cache_that_is_read_only_serves_a_copy_of_the_corpus(monkeypatch):
    train(f"{NEW} --prepare_only")
    shutil.copy("text.txt", "copy.txt")
    monkeypatch.setattr(cache, "_CLOCK_TICK", 0)
    monkeypatch.setattr(cache, "FileLock", failing_with(errno.EROFS))
    assert_trains(f"--train_file=copy.txt {WORDS}")
    with pytest.raises(SystemExit, match=r"cache/mlm_collator .* another --cache_dir"):
        train(f"--train_file=other.txt {WORDS}")


def test_a_full_disk_under_the_cache(monkeypatch):
    with monkeypatch.context() as full:
        full.setattr(cache, "move", failing_with(errno.ENOSPC))
        with pytest.raises(SystemExit, match=r"cache/mlm_collator .* another --cache_dir"):
            train(NEW)
    assert_trains(f"{NEW} --cache_dir=roomy")


TOOLS = [
    (
        "score bare_model one.txt",
        "give --tokenizer",
        "score bare_model one.txt --tokenizer=tokenizer",
    ),
    ("score encoder one.txt", "saved with its masked-LM head", "score model one.txt"),
    ("score model empty.txt", "Name a file that does", "score model one.txt"),
    ("score model two.csv", "--text_column", "score model two.csv --text_column=claim --lines=2"),
    ("compare model one.txt", "two different models", "compare model bare_model other.txt"),
    (
        "compare model bare_model other.txt --plot=no/x.png",
        "a folder that exists",
        "compare model bare_model other.txt --plot=x.png",
    ),
]


@pytest.mark.parametrize(("command", "advice", "remedy"), TOOLS, ids=lambda x: x[-24:])
def test_a_tool(command, advice, remedy, capsys):
    with pytest.raises(SystemExit, match=advice):
        tool(command.split())
    capsys.readouterr()
    tool(remedy.split())
    assert any(each.isdigit() for each in capsys.readouterr().out)
