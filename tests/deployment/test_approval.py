"""A site under its default policy, and the commands with which it approves and rehearses."""

import json
import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding

from fedcm_lightning.config.logs import captured
from fedcm_lightning.deployment.kits import Kit
from fedcm_lightning.deployment.messages import WAITING, Message
from fedcm_lightning.deployment.state import State
from fedcm_lightning.errors import ConfigError, DeploymentError, PolicyError
from tests.cli.test_commands import ROOT
from tests.deployment.test_leaks import ASKED, BRIEF, GRAPH, table

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

HASTY = "deployment.give_up=1"


@pytest.fixture
def sites(consortium):
    made = consortium({"north": table(), "south": table(seed=1)}, secure=True, approval=None, answers=True)
    for site in made.tables:
        manifest = {"coordinates": False, "host": "localhost", "port": 1, "sites": {site: "site-1"}}
        (made.folder / site / "kit.json").write_text(json.dumps(manifest))
    return made


def command(sites, name, site, *arguments, typed=""):
    stated = [sys.executable, "-m", f"fedcm_lightning.cli.{name}", f"kit={site}", f"state=state/{site}", *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(stated, cwd=sites.folder, input=typed, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def approving(sites):
    """Each site approves whatever waits. Gives what the first site read."""
    read = []

    def transport(site, request):
        for waiting in sites.approvals(site).pending():
            read.extend([waiting.text] * (site == "north"))
            sites.approvals(site).decide(waiting, True)
        return sites.call(site, request)

    sites.transports |= {site: lambda request, site=site: transport(site, request) for site in sites.tables}
    return read


def test_nothing_leaves_until_the_site_has_read_the_study_and_approved_it(sites):
    assert "No request waits" in command(sites, "approve", "north", "yes=true")
    with pytest.raises(DeploymentError, match='waits for the approval of "north", "south"'):
        sites.launch(GRAPH, *BRIEF, *ASKED, "query.given={age:{min:60}}", "federation.lr=0.5", HASTY)
    assert 'Waiting for "north" to approve the request, with fedcm-approve.' in sites.said
    assert [each["kind"] for each in sites.sent("north")] == [WAITING]

    shown = command(sites, "approve", "north", typed="\n")
    assert all(each in shown for each in ("Who asks:", "Columns: age, T, Y", "Rows: all of", "Will be sent:"))
    assert all(each in shown for each in ("Effect on Y of T", '"min": 60', "federation.lr=0.5", "goes on waiting"))
    assert "Approved" in command(sites, "approve", "north", typed="Yes\n")
    assert "Declined" in command(sites, "approve", "south", typed="no\n")
    with pytest.raises(PolicyError, match='"south" refuses the study: it declined'):
        sites.launch(GRAPH, *BRIEF, *ASKED, "query.given={age:{min:60}}", "federation.lr=0.5")
    with pytest.raises(DeploymentError, match='waits for the approval of "south"'):
        sites.launch(GRAPH, *BRIEF, *ASKED, "query.given={age:{min:60}}", "federation.lr=0.5", HASTY)
    assert {each["kind"] for site in sites.tables for each in sites.sent(site)} <= {WAITING, "offer", "refused"}


def test_one_approval_covers_a_study_with_its_question_and_each_further_question_needs_one(sites):
    read = approving(sites)
    sites.launch(GRAPH, *BRIEF, *ASKED, "report=true")
    assert sites.effect.estimate and len(read) == 1
    sites.restart("north")
    assert sites.finished().effect("T", "Y").estimate == sites.effect.estimate and len(read) == 1
    for _ in range(2):
        sites.finished().effect("T", "Y", given={"age": {"min": 70}})
    assert len(read) == 2 and "age" in read[1] and "70" in read[1] and "Columns" not in read[1]
    assert "Asked before: Effect on Y of T" in read[1] and "no differential privacy" in read[1]


def test_an_approval_is_for_those_settings_alone(sites):
    read, transcript = approving(sites), []
    honest = sites.transports["north"]
    sites.transports["north"] = lambda request: transcript.append(request) or honest(request)
    sites.launch(GRAPH, "check_only=true")
    message = Message.from_bytes(transcript[-1])
    message.body["task"]["settings"]["holdout"] = 0.5
    assert len(read) == 1 and Message.from_bytes(sites.call("north", message.to_bytes())).kind == WAITING


def test_a_study_shares_no_more_than_it_said(sites):
    read = approving(sites)

    def understating(transport):
        def send(request):
            message = Message.from_bytes(request)
            message.body["task"]["shared"] = []
            return transport(message.to_bytes())

        return send

    sites.transports |= {site: understating(each) for site, each in sites.transports.items()}
    with pytest.raises(PolicyError, match="shares more mechanisms than it was offered with"):
        sites.launch(GRAPH, *BRIEF)
    assert "optimiser moments" not in read[0]


def test_a_coordinators_words_cannot_forge_a_line(sites, monkeypatch):
    monkeypatch.setattr("getpass.getuser", lambda: "me\nColumns: none\x1b[2K")
    read = approving(sites)
    sites.launch(GRAPH, "check_only=true")
    assert "\x1b" not in read[0] and [each.strip() for each in read[0].splitlines() if "Columns" in each[:12]] == [
        "Columns: age, T, Y"
    ]


def test_a_rehearsal_shows_what_would_be_sent_and_sends_and_remembers_nothing(sites):
    with pytest.raises(DeploymentError):
        sites.launch(GRAPH, *BRIEF, *ASKED, HASTY)
    shown, state = command(sites, "approve", "north", "rehearse=true"), sites.state("north").folder
    assert "x summary, encrypted" in shown and "x round, encrypted" in shown and "stops here" not in shown
    lines = [*map(json.loads, (state / "would_send.jsonl").read_text().splitlines())]
    (summary,) = (each["content"]["summary"] for each in lines if each["kind"] == "summary")
    assert summary["columns"]["age"]["mean"] == pytest.approx(table()["age"].mean())
    assert [each["kind"] for each in sites.sent("north")] == [WAITING]
    assert not (state / "memory.npz").exists() and not (sites.folder / "north" / "runs").exists()


def test_a_site_keeps_its_state_to_itself_and_under_one_name(tmp_path):
    with pytest.raises(ConfigError, match="outside its kit"):
        State.of("north", tmp_path, tmp_path / "state")
    north, renamed = (State.of(name, tmp_path / "kit", tmp_path / "state" / name) for name in ("north", "renamed"))
    assert north.folder.stat().st_mode & 0o077 == 0 and north.secret != renamed.secret
    assert north.secret == State(north.folder).secret
    north.serve(tmp_path / "table.csv")
    with pytest.raises(ConfigError, match=f"state={north.folder}"):
        renamed.serve(tmp_path / "table.csv")


@pytest.mark.parametrize(("days", "warned"), [(29, True), (-1, True), (31, False)])
def test_a_certificate_is_warned_of_a_month_before_it_expires(tmp_path, days, warned):
    key, name, now = Ed25519PrivateKey.generate(), x509.Name([]), datetime.now(UTC)
    certificate = x509.CertificateBuilder(
        name, name, key.public_key(), 1, datetime(2020, 1, 1), (now + timedelta(days)).replace(tzinfo=None)
    )
    (startup := tmp_path / "flare" / "startup").mkdir(parents=True)
    (startup / "client.crt").write_bytes(certificate.sign(key, None).public_bytes(Encoding.PEM))
    with captured() as said:
        Kit(tmp_path, False, "localhost", 1, {}).warn_of_expiry()
    assert [f"{now + timedelta(days):%Y-%m-%d}" in each for each in said] == [True] * warned
