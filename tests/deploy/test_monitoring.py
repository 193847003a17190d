"""The alerts, the dashboard and the runbook agree with each other and with the code."""

import re
import sys

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from followd.cli import followd
from tests.deploy.shipped import ALERTS, QUERIES
from tests.deploy.tools import run
from tests.support.processes import ROOT

RULE_TESTS = ROOT / "deploy/alerts.test.yaml"
RUNBOOK = ROOT / "docs/runbook.md"


@pytest.mark.long
def test_the_rules_pass_their_unit_tests():
    run("promtool", "test", "rules", RULE_TESTS)


def test_each_alert_fires_in_a_unit_test():
    tested = set(re.findall(r'alertname="(\w+)"', RULE_TESTS.read_text()))
    assert tested == {rule["alert"] for rule in ALERTS}


def test_each_alert_links_to_its_own_section():
    sections = re.findall(r"^### (Followd\w+)$", RUNBOOK.read_text(), re.MULTILINE)
    links = {rule["alert"]: rule["annotations"]["runbook_url"] for rule in ALERTS}
    assert links == {name: f"docs/runbook.md#{name.lower()}" for name in sections}


@pytest.mark.parametrize("page", ["deploying.md", "database.md", "runbook.md"])
def test_documented_commands_and_options_exist(page):
    text = (ROOT / "docs" / page).read_text()
    commands = re.findall(r"(?:`|-- )followd ([a-z-]+)([^`\n]*)", text)
    assert commands
    for name, rest in commands:
        options = {option for each in followd.commands[name].params for option in each.opts}
        assert set(re.findall(r"--[a-z-]+", rest)) <= options


async def test_each_selector_matches_a_series_of_a_running_replica(app, cloud, follow):
    follower = await follow(app)
    async with aiohttp.ClientSession() as http, http.get(f"{follower.url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    samples = [sample for family in families for sample in family.samples]

    expressions = "\n".join([*QUERIES, *(rule["expr"] for rule in ALERTS)])
    # Only Linux has the process's own metrics.
    prefixes = "followd|process" if sys.platform == "linux" else "followd"
    selectors = set(re.findall(rf"\b((?:{prefixes})_\w+)(\{{.*?\}})?", expressions))
    assert selectors
    for name, matchers in selectors:
        labels = dict(re.findall(r'(\w+)="(.*?)"', matchers))
        assert labels.pop("job", None), f"{name} would mix up two installations"
        assert any(s.name == name and labels.items() <= s.labels.items() for s in samples), name
