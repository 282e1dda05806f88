"""Each example runs, and learns."""

import ast
import re
import shutil
from pathlib import Path

import pytest

from jobs import PYTHON, TESTS, Job, run

pytestmark = [pytest.mark.processes, pytest.mark.examples]
EXAMPLES = TESTS.parent / "examples"


def numbers_after(label, output):
    return [float(number) for number in re.findall(r"\d+\.\d+", output.rpartition(label)[2].splitlines()[0])]


def test_digits():
    output = run(PYTHON, EXAMPLES / "digits.py", "--accelerator=cpu", "--strategy=dp", "--devices=2").output
    assert numbers_after("Held-out accuracy", output)[0] >= 95


def test_gan():
    """An untrained generator's images are about 3 from the nearest digit."""
    output = run(PYTHON, EXAMPLES / "gan.py", "--epochs=40", CUDA_VISIBLE_DEVICES="").output
    assert numbers_after("Mean distance", output)[0] < 2


@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed_stage_3"])
def test_finetuning_distilgpt2(strategy):
    hub, _ = pytest.importorskip("huggingface_hub"), pytest.importorskip("peft")
    try:
        hub.hf_hub_download("distilbert/distilgpt2", "config.json")
    except Exception as error:
        pytest.skip(f"the Hugging Face hub is out of reach: {error}")
    options = ("--steps=6", "--val-batches=3", f"--strategy={strategy}", "--devices=2")
    output = run(PYTHON, EXAMPLES / "finetune_gpt2.py", *options, timeout=600).output
    before, after = numbers_after("Held-out perplexity", output)
    assert after < 0.9 * before
    assert 0 < max(path.stat().st_size for path in Path().rglob("*.ckpt")) < 10e6  # The base model has 330 MB.

    from transformers import AutoModelForCausalLM, AutoTokenizer

    (sample,) = re.findall(r"Sample: (.*)", output)
    tokenizer, sample = AutoTokenizer.from_pretrained("finetuned"), ast.literal_eval(sample)
    prompt = tokenizer(sample, return_tensors="pt")["input_ids"][:, :6]
    (tokens,) = AutoModelForCausalLM.from_pretrained("finetuned").generate(prompt, max_new_tokens=12)
    assert tokenizer.decode(tokens) == sample


def test_the_slurm_job_survives_a_requeue(slurm):
    shutil.copytree(EXAMPLES, "examples")
    submit = ("sbatch", "--wait", "--output=log", "examples/slurm_job.sh", "--accelerator=cpu", "--epochs=40")
    with Job(*slurm(*submit), PYTHON=PYTHON) as job:
        job.wait_until(lambda: any(Path().rglob("*.ckpt")))
        slurm.ask("scancel", "--signal=USR1", slurm.ask("squeue", "--noheader", "--format=%i"))
        assert job.wait() == 0, Path("log").read_text()
    log = Path("log").read_text()
    assert "Requeued job" in log and re.search(r"Resuming from \S+interrupted\.ckpt", log) and "\x1b" not in log
    assert numbers_after("Held-out accuracy", log)[0] >= 95
