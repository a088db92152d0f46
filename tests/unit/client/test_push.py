from rollserve.client import push
from rollserve.core.limits import MIB


def test_a_slow_push_reports_only_while_there_is_more_to_send(monkeypatch, capsys):
    monkeypatch.setattr(push, "_REPORT_SECONDS", -1)
    report = push._report_when_slow("p")
    report(64 * MIB, 100 * MIB)
    report(100 * MIB, 100 * MIB)
    assert capsys.readouterr().err == "rollserve: pushing p: 64 of 100 MiB\n"
