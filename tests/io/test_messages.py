import logging
import re

from svgenes._call.pipeline import Tool, run_tool
from svgenes._model.questions import Question
from svgenes._read.selection import Selection
from svgenes._results.run import Result
from svgenes._runtime.messages import report


def test_a_report_is_seen_without_setting_up_logging(capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("svgenes"), "propagate", False)  # Keeps pytest's own handlers out.
    monkeypatch.setattr(logging.getLogger("svgenes"), "handlers", [])
    report("5% of the spots")
    assert capsys.readouterr() == ("", "5% of the spots\n")


def test_a_report_follows_scanpys_verbosity(caplog):
    import scanpy as sc

    report("seen")
    with sc.settings.verbosity.override(sc.Verbosity.error):
        report("unseen")
    assert caplog.messages == ["seen"]


def test_notes_that_differ_only_in_a_number_are_all_told(tissue, caplog):
    class Twice(Tool):
        name, question = "twice", Question("twice", "twice", "")

        def compute(self, call):
            call.tell(["obs['batch1'] is partly empty", "obs['batch2'] is partly empty"])
            call.on(call.spots).tell(["obs['batch2'] is partly empty", "obs['batch3'] is partly empty"])
            return Result()

    run_tool(Twice(), tissue, Selection(), key_added=None, copy=False)
    assert re.findall(r"batch\d", caplog.text) == ["batch1", "batch2", "batch3"]
