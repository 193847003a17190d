"""A real Prometheus scrapes two replicas, answers the dashboard, and fires an alert."""

from functools import partial

import aiohttp
import pytest
import yaml

from tests.deploy.shipped import QUERIES, render
from tests.deploy.tools import eventually, serving
from tests.support.postgres_proxy import free_port

HANDLERS = """
from followd import App

app = App()

@app.handler("billing")
async def bill(event, tx):
    if event.type == "poison":
        raise ValueError
"""
JOB, NAMESPACE = "acme-followd", "agents"
VARIABLES = {"$job": JOB, "$namespace": NAMESPACE, "$__rate_interval": "1m"}


@pytest.fixture
async def prometheus(cloud, launch, tmp_path):
    """Yields `await get(path, **parameters)` for its API."""
    (tmp_path / "handlers.py").write_text(HANDLERS)
    replicas = [await launch("handlers:app") for _ in range(2)]
    targets = [(await replica.url()).removeprefix("http://") for replica in replicas]
    rules = render("--set=prometheusRule.enabled=true")["PrometheusRule"]["spec"]
    for rule in rules["groups"][0]["rules"]:
        rule["for"] = "5s"  # The unit tests cover the real waits.
    scrape = {"targets": targets, "labels": {"namespace": NAMESPACE}}
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [{"job_name": JOB, "static_configs": [scrape]}],
    }
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"

    async def get(path, **parameters):
        async with http.get(f"http://{address}/api/v1/{path}", params=parameters) as response:
            assert response.ok, await response.text()
            return (await response.json())["data"]

    async with (
        serving(
            "prometheus",
            f"--config.file={tmp_path}/prometheus.yaml",
            f"--storage.tsdb.path={tmp_path}/samples",
            f"--web.listen-address={address}",
        ),
        aiohttp.ClientSession() as http,
    ):
        yield get


async def test_the_dashboard_has_data_and_a_failing_handler_fires(prometheus, cloud, cli):
    async def values(query):
        for name, value in VARIABLES.items():
            query = query.replace(name, value)
        return [each["value"][1] for each in (await prometheus("query", query=query))["result"]]

    async def both_are_scraped():
        assert await values("followd_replicas") == ["2", "2"]

    async def has_data(query):
        cloud.append("busy")
        assert set(await values(query)) - {"NaN"}, query

    async def firing_are(*expected):
        alerts = (await prometheus("alerts"))["alerts"]
        firing = [alert for alert in alerts if alert["state"] == "firing"]
        assert [alert["annotations"]["summary"] for alert in firing] == list(expected)

    await eventually(both_are_scraped)
    for query in QUERIES:
        await eventually(partial(has_data, query))
    await eventually(firing_are)

    cloud.append("stuck", "poison")
    await eventually(partial(firing_are, "Logs in which billing keeps failing: 1."))
    (group,) = (await prometheus("rules"))["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}

    assert (await cli("skip", "billing", "stuck")).status == 0
    await eventually(firing_are)
