"""Who hears the package's log."""

import logging
import sys

import pytest

from fedcm_lightning.cli.command import command
from fedcm_lightning.config.logs import captured

log = logging.getLogger("fedcm_lightning.deployment.site")


def test_a_command_prints_each_message_once_and_the_root_logger_hears_none(monkeypatch, capsys, caplog):
    @command("key")
    def main(config):
        log.info("Taking part.")
        log.error("Error: a cell holds %s.", "100%")

    monkeypatch.setattr(sys, "argv", ["fedcm-key", "out=sites.key"])
    for _ in range(2):
        with caplog.at_level(logging.INFO):
            main()
        assert capsys.readouterr() == ("Taking part.\nError: a cell holds 100%.\n", "")
    assert not [each for each in caplog.records if each.name == log.name]


def test_a_capture_takes_one_modules_messages_and_ends_with_its_block():
    planning = logging.getLogger("fedcm_lightning.planning")
    with captured() as console:
        with pytest.raises(KeyError), captured(planning.name) as sent:
            planning.info("Shared.")
            log.error("A cell.")
            raise KeyError
        planning.info("Later.")
    assert (sent, console) == (["Shared."], ["A cell.", "Later."])
    assert not planning.isEnabledFor(logging.INFO)
