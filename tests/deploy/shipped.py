"""What deploy/ and its docs hold, parsed."""

import json
import re
from pathlib import Path

import yaml

from tests.deploy.tools import run
from tests.support.processes import ROOT

CHART = ROOT / "deploy/chart"
ALL_OPTIONS = Path(__file__).with_name("all-options.yaml")
ALERTS = yaml.safe_load((CHART / "alerts.yaml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((CHART / "dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]


def render(*options):
    """The manifests of the release `acme` in the namespace `agents`, by kind."""
    text = run(
        "helm", "template", "acme", CHART, "--namespace=agents", "--kube-version=1.27.0", *options
    )
    return {each["kind"]: each for each in yaml.safe_load_all(text) if each}


def code_blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
