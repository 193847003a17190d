import json
import shutil
from importlib.metadata import version

import pytest
import yaml

from followd import Settings
from followd.settings import variable
from tests.deploy.shipped import ALERTS, ALL_OPTIONS, CHART, DASHBOARD, code_blocks, render
from tests.deploy.tools import Refused, run
from tests.support.processes import ROOT
from tests.support.releases import FIRST_RELEASE, in_history

SECRETS = {
    "database-url": "postgresql://followd_service@db/app",
    "webhook-url": "https://example.com/hook",
    "webhook-secret": "whsec_" + "A" * 32,
}


@pytest.fixture(scope="module")
def everything():
    return render("--values", ALL_OPTIONS)


def pod(workload):
    return workload["spec"]["template"]["spec"]


def variables(workload):
    return {each["name"]: each for each in pod(workload)["containers"][0]["env"]}


def settings_of(workload, monkeypatch):
    """What followd makes of the container's environment."""
    assert variables(workload).keys() <= {variable(field) for field in Settings.model_fields}
    for name, each in variables(workload).items():
        secret = each.get("valueFrom", {}).get("secretKeyRef")
        monkeypatch.setenv(name, SECRETS[secret["key"]] if secret else each["value"])
    return Settings.load()


@pytest.mark.parametrize("options", [[], ["--values", ALL_OPTIONS]])
def test_lint(options):
    run("helm", "lint", "--strict", "--kube-version=1.27.0", CHART, *options)


def test_the_defaults_need_no_operator(monkeypatch):
    manifests = render()
    assert manifests.keys() == {"Deployment", "Service", "PodDisruptionBudget"}
    deployment = manifests["Deployment"]
    assert deployment["spec"]["replicas"] == 2
    with pytest.raises(Refused, match="could not find template"):
        render("--show-only=templates/console.yaml")
    assert pod(deployment)["containers"][0]["image"] == f"followd:{version('followd')}"
    assert settings_of(deployment, monkeypatch).migrate


def test_followd_understands_what_the_chart_sets(everything, monkeypatch):
    deployment = everything["Deployment"]
    settings = settings_of(deployment, monkeypatch)
    assert settings.wardrik_api == "https://wardrik.example.com/v1"
    assert settings.webhook_types == ["wamp.run.*", "*.failed"]
    assert settings.retention.days == 90
    assert not settings.migrate
    grace = pod(deployment)["terminationGracePeriodSeconds"]
    assert grace > settings.shutdown_timeout.total_seconds() == 45
    assert settings.listen == f":{pod(deployment)['containers'][0]['ports'][0]['containerPort']}"


def mounted(workload):
    """By variable, the Secret and key that it leads to. Only a whole folder sees a rotation."""
    volumes = {each["name"]: each.get("secret") for each in pod(workload)["volumes"] or []}
    paths = {
        mount["mountPath"] + (f"/{item['path']}" if item else ""): (
            secret["secretName"],
            item.get("key"),
        )
        for mount in pod(workload)["containers"][0]["volumeMounts"] or []
        if (secret := volumes[mount["name"]]) and "subPath" not in mount
        for item in secret.get("items", [{}])
    }
    return {
        name: paths[each["value"]]
        for name, each in variables(workload).items()
        if name.endswith(("_FILE", "_DIR"))
    }


def test_tokens_and_passwords_are_files_that_rotate(everything):
    assert mounted(everything["Deployment"]) == {
        "WAMP_TOKEN_FILE": ("followd", "wamp-token"),
        "WARDRIK_TOKEN_FILE": ("wardrik", "bearer"),
        "FOLLOWD_DATABASE_PASSWORD_FILE": ("app-login", "password"),
    }


@pytest.mark.parametrize(
    ("values", "secrets"),
    [
        ("", [("service", "password")]),
        (",migrationJob.urlSecret.name=owner", []),
        (",migrationJob.urlSecret.name=a,migrationJob.passwordSecret.name=b", [("b", "password")]),
    ],
)
def test_the_migration_gets_the_password_of_its_own_url(values, secrets):
    job = render(f"--set=migrationJob.enabled=true,database.passwordSecret.name=service{values}")
    assert list(mounted(job["Job"]).values()) == secrets


def test_installations_are_a_folder_of_tokens():
    manifests = render("--set=wamp.api=https://a.example.com,wamp.installationsSecret.name=tokens")
    assert mounted(manifests["Deployment"]) == {"WAMP_TOKEN_DIR": ("tokens", None)}


def test_as_a_dependency_with_a_condition_and_an_alias(tmp_path):
    shutil.copytree(CHART, tmp_path / "charts/followd")
    wanted = {"name": "followd", "version": "*", "condition": "followd.enabled"}
    dependencies = [wanted, wanted | {"alias": "followdEu", "condition": "followdEu.enabled"}]
    chart = {"apiVersion": "v2", "name": "shop", "version": "1.0.0", "dependencies": dependencies}
    (tmp_path / "Chart.yaml").write_text(yaml.safe_dump(chart))

    def selectors(values):
        text = run("helm", "template", "shop", tmp_path, "--kube-version=1.27.0", "--set", values)
        return {
            each["metadata"]["name"]: each["spec"]["selector"]["app.kubernetes.io/name"]
            for each in yaml.safe_load_all(text)
            if each and each["kind"] == "Service"
        }

    both = {"shop-followd": "followd", "shop-followd-eu": "followd-eu"}
    assert selectors("followd.enabled=true,global.region=eu") == both
    assert selectors("followd.enabled=false").keys() == {"shop-followd-eu"}


@pytest.mark.long
def test_an_upgrade_that_reuses_the_first_releases_values(tmp_path):
    """`helm upgrade --reuse-values` takes the installed chart's defaults too."""
    chart = shutil.copytree(CHART, tmp_path / "chart")
    defaults = run("git", "show", f"{in_history(FIRST_RELEASE)}:deploy/chart/values.yaml", cwd=ROOT)
    (chart / "values.yaml").write_text(defaults)
    values = "--set=wamp.api=https://a.example.com,migrationJob.enabled=true"
    reused, fresh = (
        run("helm", "template", each, "--kube-version=1.27.0", values) for each in (chart, CHART)
    )
    assert reused == fresh
    assert "{name: wamp-token," in reused  # An injected sidecar may mount the volume by its name.


def test_one_source_with_a_callable_needs_no_token():
    deployment = render("--set=wardrik.api=https://a.example.com,wardrik.tokenSecret.name=")[
        "Deployment"
    ]
    assert [name for name in variables(deployment) if name.startswith("WA")] == ["WARDRIK_API"]
    assert not any("secret" in volume for volume in pod(deployment)["volumes"])


def test_only_the_migration_gets_the_owners_url(everything, monkeypatch):
    assert "followd-owner" in json.dumps(everything["Job"])
    assert "followd-owner" not in json.dumps(everything["Deployment"])
    assert settings_of(everything["Job"], monkeypatch).database_schema == "agents"
    assert pod(everything["Job"])["containers"][0]["args"] == ["migrate", "--app", "handlers:app"]
    one_role = render("--set=migrationJob.enabled=true")
    job, deployment = (variables(one_role[kind]) for kind in ("Job", "Deployment"))
    assert job["FOLLOWD_DATABASE_URL"] == deployment["FOLLOWD_DATABASE_URL"]


def test_selectors_take_the_replicas_and_not_the_migration(everything):
    replica, migration = (
        everything[kind]["spec"]["template"]["metadata"]["labels"].items()
        for kind in ("Deployment", "Job")
    )
    service = everything["Service"]
    budget = everything["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"]
    for selector in (service["spec"]["selector"], budget):
        assert selector.items() <= replica
        assert not selector.items() <= migration
    monitor = everything["ServiceMonitor"]["spec"]["selector"]["matchLabels"]
    assert monitor.items() <= service["metadata"]["labels"].items()


def test_the_console_has_its_own_pod_port_and_token(everything):
    console = render("--values", ALL_OPTIONS, "--show-only=templates/console.yaml")
    assert console.keys() == {"Deployment", "Service"}
    assert "Ingress" not in everything
    deployment, service = console["Deployment"], console["Service"]["spec"]
    (container,) = pod(deployment)["containers"]
    assert container["args"] == ["console", "--listen", ":9465", "--read-only"]
    token = variables(deployment)["FOLLOWD_CONSOLE_TOKEN"]["valueFrom"]["secretKeyRef"]
    assert token == {"name": "operators", "key": "console-token"}
    assert mounted(deployment).keys() == {"FOLLOWD_DATABASE_PASSWORD_FILE"}
    assert "console" not in json.dumps(everything["Deployment"])

    labels = deployment["spec"]["template"]["metadata"]["labels"].items()
    assert service["selector"].items() <= labels
    assert not everything["Service"]["spec"]["selector"].items() <= labels
    (port,), (scraped,) = service["ports"], everything["ServiceMonitor"]["spec"]["endpoints"]
    assert port["targetPort"] == container["ports"][0]["name"]
    assert port["name"] != scraped["port"]
    assert "type" not in service


@pytest.mark.long
def test_rules_are_scoped_and_tuned(everything, tmp_path):
    spec = everything["PrometheusRule"]["spec"]
    rules = {rule["alert"]: rule for rule in spec["groups"][0]["rules"]}
    assert rules.keys() == {rule["alert"] for rule in ALERTS} - {"FollowdThrottled"}
    scope = f'{{job="{everything["Service"]["metadata"]["name"]}", namespace="agents"'
    for name, rule in rules.items():
        assert rule["expr"].count(scope) == rule["expr"].count("{") > 0
        assert rule["annotations"]["runbook_url"] == f"https://example.com/runbook#{name.lower()}"
    assert rules["FollowdHandlerLag"]["for"] == "30m"
    assert rules["FollowdHandlerLag"]["labels"] == {"severity": "critical", "team": "agents"}
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(spec))
    run("promtool", "check", "rules", tmp_path / "rules.yaml")


def test_the_dashboard_arrives_whole(everything):
    assert json.loads(everything["ConfigMap"]["data"]["followd.json"]) == DASHBOARD


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ("replicaCount=3", "replicaCount"),
        ("replicas=-1", "replicas"),
        ("wamp.api=wamp.example.com", "api"),
        ("wamp.api=https://user:password@wamp.example.com", "api"),
        ("wamp.token=in-the-clear", "token"),
        ("database.urlSecret.name=", "name"),
        ("console.enabled=true,console.tokenSecret.name=", "name"),
        ("shutdownTimeoutSeconds=10s", "shutdownTimeoutSeconds"),
        ("extraEnv[0].name=FOLLOWD_MAX_STREAMS,extraEnv[0].value=8", "value"),
        ("extraEnv[0].name=FOLLOWD_SHUTDOWN_TIMEOUT,extraEnv[0].value=5m", "the chart sets"),
        ("prometheusRule.enabled=true,prometheusRule.disabled={FollowdLag}", "FollowdLag,"),
    ],
)
@pytest.mark.many_cases
def test_a_wrong_value_is_refused_by_name(value, named):
    with pytest.raises(Refused, match=named):
        render("--set", value)


@pytest.mark.parametrize("values", code_blocks("deploying.md", "yaml"), ids=lambda text: text[:5])
def test_the_documented_values_take_effect(values, tmp_path):
    (tmp_path / "values.yaml").write_text(values)
    assert render("--values", tmp_path / "values.yaml") != render()
