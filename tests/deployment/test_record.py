"""The coordinator's folder, when it is damaged or its replacement is cut short."""

import pytest

from fedcm_lightning.data.synthetic import LinearSCM
from fedcm_lightning.errors import FedcmWarning, RunFolderError
from fedcm_lightning.graph import ADMG

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

GRAPH = "X -> T -> Y\nX -> Y"
TABLE = LinearSCM.random(ADMG.parse(GRAPH), 0, ["T"]).sample(300, 0)
TABLES = {"north": TABLE[:150], "south": TABLE[150:]}


def interrupt(record):
    if record["stage"] == "proxies":
        raise KeyboardInterrupt


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_a_record_stands_until_its_replacement_is_whole_and_is_refused_if_changed(consortium):
    sites = consortium(TABLES, answers=True)
    old = sites.launch(GRAPH, "query.treatment=T", "query.outcome=Y")["study"]
    with pytest.raises(KeyboardInterrupt):
        sites.launch(GRAPH, "overwrite=true", "seed=5", log=interrupt)
    assert sites.finished().effect("T", "Y").estimate == pytest.approx(sites.effect.estimate)
    assert (sites.study / "effect.json").exists()
    assert sites.launch(GRAPH, "seed=5")["study"] != old and not (sites.study / "effect.json").exists()

    for name, line in {"graph.txt": "T -> Y\n", "result.json": '  "north",\n'}.items():
        whole = (sites.study / name).read_text()
        (sites.study / name).write_text(whole.replace(line, "", 1))
        with pytest.raises(RunFolderError, match=f'damaged: "{name}"'):
            sites.finished()
        (sites.study / name).write_text(whole)


def test_a_truncated_checkpoint_gives_way_to_the_one_before_or_stops_the_study(consortium):
    sites = consortium(TABLES)
    with pytest.raises(KeyboardInterrupt):
        sites.launch(GRAPH, log=interrupt)
    halve(sites.study / "coordinator.pt")
    with pytest.warns(FedcmWarning, match="coordinator.pt is damaged, so the study goes on"):
        name = sites.launch(GRAPH)["study"]
    assert {each["study"] for each in sites.sent("north")} == {name}

    for each in sites.study.glob("coordinator*.pt"):
        halve(each)
    with pytest.raises(RunFolderError, match=r"coordinator.pt is damaged.*overwrite=true"):
        sites.launch(GRAPH)
    assert sites.launch(GRAPH, "overwrite=true")["study"] != name


def test_the_answers_of_a_study_go_with_it_and_the_users_files_stay(consortium):
    sites = consortium(TABLES, answers=True)
    TABLE[:3].to_csv(rows := sites.folder / "people.csv", index=False)
    asked, short = ["query.treatment=T", "query.outcome=Y"], "federation.tuning_rounds=0"
    (folder := sites.folder / "study").mkdir()
    (folder / "effect_1.json").write_text("mine")
    sites.launch(GRAPH, short, *asked, f"query.rows={rows}")
    assert (folder / "individual_effects.csv").exists()
    sites.launch(GRAPH, short, *asked, "query.values=[1,0]")
    assert (folder / "effect_2.json").exists() and not (folder / "individual_effects.csv").exists()
    (folder / "report.html").write_text("of the first study")
    sites.launch(GRAPH, short, "overwrite=true")
    assert [each.name for each in folder.glob("effect*")] == ["effect_1.json"] and not (folder / "report.html").exists()
