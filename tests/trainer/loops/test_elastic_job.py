"""A job under real torchrun agents loses a node to SIGKILL, goes on with fewer, and regains it."""

import os
import signal
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import torch

import torchere as pl

from clusters import free_port
from jobs import PYTHON, Job
from reference import assert_same_weights, loader, network, trainer
from test_batches_per_update import Scheduled, by_hand

BATCHES_PER_UPDATE, EPOCHS = 5, 3  # Neither 3 ranks nor 2 divide it. An epoch has 4 updates.
STEP_OF_LOSS, STEP_OF_RETURN = 2, 5  # In the middle of the first epoch, and of the second.

# Agents may form other worlds on the way, if one is slow to come. Those wait for the next restart.
WORKER = f'[ "$WORLD_SIZE" = "$(cat wanted_world)" ] && exec "$0" -m {__name__}; exec sleep 600'


def data():
    return loader(2, 33, shuffle=True)


class Waiting(Scheduled):
    """Holds the job partway through an update, until the test has taken a node away or brought it back."""

    told_to_end = threading.Event()

    def training_step(self, batch, batch_idx):
        world, step = self.trainer.world_size, self.global_step
        Path(f"step_{step}_on_{world}").touch()
        if step == STEP_OF_LOSS and self.trainer.updates.pending and not Path("killed").exists():
            Path("ready_to_lose").touch()
            while not Path("killed").exists():
                time.sleep(0.05)
        if step == STEP_OF_RETURN and world == 2:
            Path("ready_to_regain").touch()
            self.told_to_end.wait()
        return super().training_step(batch, batch_idx)


def train():
    signal.signal(signal.SIGTERM, lambda *_: Waiting.told_to_end.set())
    torch.manual_seed(0)
    fitting = trainer(
        max_epochs=EPOCHS,
        batches_per_update=BATCHES_PER_UPDATE,
        logger=pl.loggers.CSVLogger("."),
        enable_checkpointing=True,
        callbacks=pl.callbacks.ModelCheckpoint(every_n_train_steps=1),
    )
    fitting.fit(model := Waiting(), data(), ckpt_path="last")
    torch.save(model.net.state_dict(), f"weights_{fitting.global_rank}.pt")


def kill_node(agent):
    """The agent and its worker, which is in a process group of its own."""
    if agent.process.poll() is None:
        agent.process.send_signal(signal.SIGSTOP)  # Or it might start another worker.
        workers = subprocess.run(["pgrep", "-P", str(agent.process.pid)], capture_output=True, text=True).stdout
        agent.process.kill()
        for pid in workers.split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)


@pytest.mark.heavy
@pytest.mark.processes
def test_a_job_that_loses_a_node_and_regains_it_ends_on_the_unbroken_runs_weights(tmp_path):
    meeting = ("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1")
    options = ("--nnodes=1:3", "--nproc-per-node=1", "--max-restarts=10", "--monitor-interval=0.1", *meeting)
    with ExitStack() as stack:

        def start_node(is_host=False):
            settings = f"--rdzv-conf=is_host={int(is_host)},last_call_timeout=3,keep_alive_interval=2"
            command = (PYTHON, "-m", "torch.distributed.run", *options, settings, "--no-python", "sh", "-c", WORKER)
            agent = stack.enter_context(Job(*command, PYTHON, cwd=tmp_path, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1"))
            stack.callback(kill_node, agent)
            return agent

        (tmp_path / "wanted_world").write_text("3")
        host, second, third = start_node(is_host=True), start_node(), start_node()
        host.wait_until((tmp_path / "ready_to_lose").exists, timeout=300)
        (tmp_path / "wanted_world").write_text("2")
        kill_node(third)
        (tmp_path / "killed").touch()
        host.wait_until((tmp_path / "ready_to_regain").exists, timeout=300)
        (tmp_path / "wanted_world").write_text("3")
        for agent in (host, second, start_node()):
            assert agent.wait(300) == 0, agent.output

    # The killed update is made again. The one under way when the node returns is finished, and saved.
    on_two = range(STEP_OF_LOSS, STEP_OF_RETURN + 1)
    on_three = {*range(STEP_OF_LOSS + 1), *range(STEP_OF_RETURN + 1, 4 * EPOCHS)}
    steps = {f"step_{step}_on_2" for step in on_two} | {f"step_{step}_on_3" for step in on_three}
    assert {path.name for path in tmp_path.glob("step_*")} == steps
    torch.manual_seed(0)
    unbroken, net = by_hand(data(), BATCHES_PER_UPDATE, EPOCHS), network()
    for rank in range(3):
        net.load_state_dict(torch.load(tmp_path / f"weights_{rank}.pt"))
        assert_same_weights(net, unbroken, 2e-6)


def test_agents_that_could_not_take_a_new_node_get_a_notice(monkeypatch, capsys):
    """The variables stand in for an agent that was started without the setting above."""
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    for shares_store in (True, False):
        monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", str(shares_store))
        trainer(batches_per_update=2).fit(Scheduled(), loader())
        assert ("TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1" in capsys.readouterr().err) == shares_store


if __name__ == "__main__":
    train()
