"""A simulation of Windows: what Python has only on Unix is hidden, once torch is loaded. Real Windows has never run.

Run as a program, this file hides those names and then trains.
"""

import importlib
import multiprocessing
import os
import pkgutil
import signal
import socket
import sys
from pathlib import Path

import pytest
import torch

UNIX_MODULES = ["fcntl", "grp", "pty", "pwd", "resource", "termios", "tty", "posix", "_posixsubprocess"]
UNIX_MODULES += [f"multiprocessing.{name}" for name in ("popen_fork", "popen_forkserver", "popen_spawn_posix")]
UNIX_NAMES = {
    os: "fork forkpty register_at_fork killpg getpgid setpgid setsid sched_getaffinity getuid geteuid uname sysconf "
    "statvfs fchmod fdatasync pread pwrite mkfifo WNOHANG O_DIRECTORY O_NONBLOCK O_CLOEXEC O_NOFOLLOW",
    signal: "alarm pause pthread_kill pthread_sigmask setitimer siginterrupt sigtimedwait sigwait",
    socket: "AF_UNIX SO_PEERCRED",
}
SIGNALS_OF_WINDOWS = {"SIGABRT", "SIGFPE", "SIGILL", "SIGINT", "SIGSEGV", "SIGTERM", "SIG_DFL", "SIG_IGN"}


def hide_unix():
    # torch asks sys.platform which names there are, so its parts are loaded first.
    torch.optim.SGD([torch.zeros(1)]).step()
    importlib.import_module("torch.distributed.checkpoint")
    sys.modules.update(dict.fromkeys(UNIX_MODULES))
    for name in UNIX_MODULES:
        vars(multiprocessing).pop(name.removeprefix("multiprocessing."), None)
    for module, names in UNIX_NAMES.items():
        for name in names.split():
            vars(module).pop(name, None)
    for name in {name for name in vars(signal) if name.startswith("SIG")} - SIGNALS_OF_WINDOWS:
        delattr(signal, name)


def import_all_of_torchere():
    import torchere

    needs_an_extra_or_unix = ("torchere.cli.", "torchere.alias.on_path", "torchere.internals.fork_server")
    for module in pkgutil.walk_packages(torchere.__path__, "torchere."):
        if not module.name.startswith((*needs_an_extra_or_unix, "torchere.__main__")):
            try:
                importlib.import_module(module.name)
            except ImportError as error:
                assert error.name not in UNIX_MODULES, f"{module.name}: {error}"


def train_until_told_to_end_and_resume():
    import torchere as pl

    from reference import Net, assert_same_weights, loader, plain_loop, trainer

    class ToldToEnd(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if trainer.global_step == 7:
                signal.raise_signal(signal.SIGTERM)

    def fit():
        torch.manual_seed(0)
        options = {"enable_checkpointing": True, "enable_progress_bar": True, "log_every_n_steps": 1}
        run = trainer(max_epochs=2, logger=pl.loggers.CSVLogger("."), callbacks=ToldToEnd(), **options)
        run.fit(model := Net(), loader(), loader(), ckpt_path="last")
        return run, model

    with pytest.raises(SystemExit, match="143"):
        fit()
    run, model = fit()
    assert run.ckpt_path.endswith("interrupted.ckpt") and list(Path().rglob("metrics.csv"))
    torch.manual_seed(0)
    assert_same_weights(model.net, plain_loop(loader(), epochs=2))
    torch.testing.assert_close(torch.cat(run.predict(model, loader())), model(loader().dataset.tensors))


@pytest.mark.processes
def test_one_process_trains_saves_and_resumes_without_fork_or_sigusr1():
    from jobs import PYTHON, run  # It imports torchere, which the program must do only after hiding.

    run(PYTHON, __file__, SLURM_JOB_ID="1")  # With that variable, SIGUSR1 would be listened for.


if __name__ == "__main__":
    hide_unix()
    train_until_told_to_end_and_resume()
    import_all_of_torchere()
