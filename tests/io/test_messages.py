import logging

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
