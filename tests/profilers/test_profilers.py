"""The profilers on their own, and their arguments."""

import copy
import json
import pickle
import pstats
import threading
from pathlib import Path

import pytest
import torch

import torchere as pl
from torchere.profilers import AdvancedProfiler, PassThroughProfiler, PyTorchProfiler, SimpleProfiler

from reference import Net, assert_same_weights, loader, plain_loop, trainer

of_torch = pytest.mark.filterwarnings("ignore::UserWarning:torch")


def first(): ...


def second(): ...


def third(): ...


def functions_in(source):
    return {name for _, _, name in pstats.Stats(source).stats}


def test_the_advanced_profiler_goes_on_with_the_outer_action():
    profiler = AdvancedProfiler()
    with profiler.profile("outer"):
        first()
        with profiler.profile("inner"):
            second()
        assert "second" in profiler.summary()
        third()
    found = {
        name: functions_in(each) & {"first", "second", "third"} for name, each in profiler.profiled_actions.items()
    }
    assert found == {"outer": {"first", "third"}, "inner": {"second"}}


def test_the_advanced_profiler_passes_over_other_threads():
    profiler = AdvancedProfiler()
    with profiler.profile("main"):
        (thread := threading.Thread(target=profiler.timed("other", first))).start()
        thread.join()
        second()
    assert list(profiler.profiled_actions) == ["main"] and "second" in functions_in(profiler.profiled_actions["main"])


def test_each_action_is_dumped_to_a_file_of_its_own():
    profiler = AdvancedProfiler("out", dump_stats=True)
    for name, function in {"../a/b": first, "..:a:b": second, "größe": third}.items():
        profiler.timed(name, function)()
    profiler.describe(prints=False)
    found = {path.name: functions_in(str(path)) & {"first", "second", "third"} for path in Path("out").iterdir()}
    assert found == {"..%2Fa%2Fb.prof": {"first"}, "..%3Aa%3Ab.prof": {"second"}, "größe.prof": {"third"}}


def test_the_advanced_profiler_names_its_files_by_stage_and_rank():
    profiler = AdvancedProfiler("out", "report", line_count_restriction=3, dump_stats=True)
    trainer(profiler=profiler).fit(Net(), loader())
    report = Path("out/fit-report.txt").read_text()
    assert "training_step\n" in report and "to 3 due to restriction" in report
    assert "mse_loss" in functions_in("out/fit-report-training_step.prof")
    profiler.setup("test", local_rank=1)
    profiler.timed("part", first)(), profiler.describe()
    assert sorted(path.name for path in Path("out").glob("test*")) == ["test-report-1-part.prof", "test-report-1.txt"]


def test_the_simple_profiler_records_each_call(monkeypatch):
    """A counter stands in for the clock."""
    monkeypatch.setattr("torchere.profilers.simple.perf_counter", iter(range(100)).__next__)
    profiler = SimpleProfiler()
    with profiler.profile("outer") as name, profiler.profile("outer"):
        profiler.timed("inner", first)(), profiler.timed("inner", first)()
        with pytest.raises(ValueError, match="running already"):
            profiler.start("outer")
    assert name == "outer" and profiler.recorded_durations == {"outer": [5], "inner": [1, 1]}
    assert profiler.seconds == {"everything else": 1, "outer": 3, "inner": 2}


@pytest.mark.parametrize("cls", [SimpleProfiler, AdvancedProfiler])
def test_a_stop_without_a_start_is_refused(cls):
    (profiler := cls()).timed("once", first)()
    for name in ("once", "never"):
        with pytest.raises(pl.ConfigurationError, match=f"stop.'{name}'.*not running"):
            profiler.stop(name)


@of_torch
@pytest.mark.parametrize("cls", [SimpleProfiler, AdvancedProfiler, PyTorchProfiler])
def test_a_profiler_changes_no_weight_follows_the_log_folder_and_can_be_copied(cls):
    profiler = cls(filename="report")
    for folder in ("one", "two"):
        (run := trainer(profiler=profiler, default_root_dir=folder)).fit(model := Net(), loader())
        assert profiler.dirpath == run.log_dir and "training_step" in Path(folder, "fit-report.txt").read_text()
        assert_same_weights(model.net, plain_loop(loader()))
    assert pickle.loads(pickle.dumps(profiler)).filename == copy.deepcopy(profiler).filename == "report"


def test_the_pass_through_profiler_costs_nothing():
    assert PassThroughProfiler().timed("step", first) is first
    assert not isinstance(SimpleProfiler(), PassThroughProfiler)


@of_torch
def test_the_pytorch_profiler_works_without_a_trainer():
    profiler = PyTorchProfiler("out", record_shapes=True, group_by_input_shapes=True, table_kwargs={"header": "Mine"})
    with profiler.profile("part"):
        torch.ones(3, 7).sum()
    summary = profiler.summary()
    assert "Mine" in summary and "[[3, 7]" in summary and summary == profiler.summary()
    assert {"part", "aten::sum"} <= {event.name for event in profiler.function_events}
    assert json.loads(Path("out/profile.trace.json").read_text())["traceEvents"]


@of_torch
@pytest.mark.parametrize("names_modules", [True, False])
def test_without_a_schedule_the_whole_run_is_recorded(names_modules):
    class Model(Net):
        def on_fit_start(self): ...

        def on_fit_end(self): ...

    profiler, model = PyTorchProfiler(schedule=None, record_module_names=names_modules), Model()
    trainer(profiler=profiler).fit(model, loader())
    names = [event.name for event in profiler.function_events]
    assert names.count("training_step") == 6 and "Model.on_fit_start" in names
    assert names.count("[pl][module]torch.nn.modules.linear.Linear: net.3") == 6 * names_modules
    assert profiler.profiler is None and b"module_labels" not in pickle.dumps(model.net)


@of_torch
def test_naming_layers_does_not_compile_them_again():
    model, graphs = Net(), []
    model.net = torch.compile(model.net, backend=lambda graph, inputs: graphs.append(graph) or graph)
    trainer(profiler="pytorch").fit(model, loader(4, 24))
    assert len(graphs) == 1


@of_torch
def test_each_cycle_of_a_schedule_is_kept():
    schedule, seen = torch.profiler.schedule(wait=0, warmup=1, active=2, repeat=2), []
    trainer(profiler=PyTorchProfiler("files", schedule=schedule)).fit(Net(), loader())
    assert sorted(path.name for path in Path("files").iterdir()) == ["fit.1.trace.json", "fit.trace.json"]
    profiler = PyTorchProfiler("own", schedule=schedule, on_trace_ready=seen.append)
    trainer(profiler=profiler).fit(Net(), loader())
    assert len(seen) == 2 and not Path("own").exists() and "training_step" in profiler.summary()


@of_torch
def test_a_run_that_is_too_short_to_record_says_so(capsys):
    trainer(profiler="pytorch", max_steps=1).fit(Net(), loader())
    assert "schedule=None" in capsys.readouterr().out
    trainer(profiler="pytorch", fast_dev_run=True).fit(Net(), loader())
    assert "training_step" in capsys.readouterr().out


def test_bad_arguments():
    with pytest.raises(KeyError, match=r"table_kwargs=.*max_name_column_width"):
        PyTorchProfiler(table_kwargs={"row_limit": 3})
    with pytest.raises(pl.ConfigurationError, match=r"line_count_restriction=2\.5"):
        AdvancedProfiler(line_count_restriction=2.5)
