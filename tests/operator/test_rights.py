"""An operator whose image was upgraded without its chart."""

from unittest import mock

from kvseal_operator import main
from kvseal_operator.cluster.api import Api


def test_with_an_older_charts_rights_the_operator_does_not_start_and_says_what_to_do(
    space, monkeypatch, capsys
):
    role = ("role", "older", "--verb=list", "--resource=secureinferencedeployments")
    space.cluster.kubectl("create", *role)
    space.cluster.kubectl("create", "rolebinding", "older", "--role=older", "--user=older")
    space.until(lambda: space.allows("older", "list", "secureinferencedeployments", "kvseal.io"))
    older = Api.connect(str(space.cluster.kubeconfig), user="older")
    monkeypatch.setattr(Api, "connect", lambda *_: older)
    monkeypatch.setattr("sys.argv", ["operator", "--runtime-image=new", "--namespace", space.name])
    monkeypatch.setattr(main, "logging", mock.Mock())
    monkeypatch.setattr(main, "_operate", mock.AsyncMock())
    assert main.main() == 1
    said = capsys.readouterr().err
    assert "may not watch statefulsets, delete pods, delete configmaps" in said
    assert "run `helm upgrade` with that release's chart" in said
