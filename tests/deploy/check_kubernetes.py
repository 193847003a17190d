"""A real API server, with no nodes, admits the chart under the `restricted` profile."""

import json
import secrets

import pytest
import trustme

from tests.deploy.shipped import ALL_OPTIONS, CHART, render
from tests.deploy.tools import Refused, eventually, run, serving
from tests.support.postgres_proxy import free_port


@pytest.fixture
async def cluster(tmp_path, monkeypatch):
    """Points kubectl and helm at a server of this test's own."""
    etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, token, key = free_port(), secrets.token_hex(), tmp_path / "accounts.key"
    trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.write_to_path(key)
    (tmp_path / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    server = {
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority": str(tmp_path / "apiserver.crt"),
    }
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [
            {"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "agents"}}
        ],
        "current-context": "test",
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    monkeypatch.setenv("KUBECACHEDIR", str(tmp_path / "cache"))

    async def ready():
        run("kubectl", "get", "--raw=/readyz")

    async with (
        serving(
            "etcd",
            f"--data-dir={tmp_path}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        ),
        serving(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={port}",
            f"--cert-dir={tmp_path}",
            f"--token-auth-file={tmp_path}/tokens.csv",
            f"--service-account-issuer={server['server']}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=10.96.0.0/24",
        ),
    ):
        await eventually(ready)
        yield


def create(manifest, *options):
    run("kubectl", "create", "--validate=strict", "-f-", *options, stdin=json.dumps(manifest))


def define_operator_kind(kind):
    """Stands in for the Prometheus Operator's definition, and takes any content."""
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    create(
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.{group}"},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
            },
        }
    )
    run("kubectl", "wait", "--for=condition=established", f"crd/{plural}.{group}")


def admit_pod(workload):
    """The profile is enforced on pods alone, and here no controller makes them."""
    spec = workload["spec"]["template"]["spec"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec}
    create(pod, "--dry-run=server")


async def test_the_chart_is_admitted(cluster):
    run("kubectl", "create", "namespace", "agents")
    run("kubectl", "label", "namespace", "agents", "pod-security.kubernetes.io/enforce=restricted")
    run("kubectl", "create", "priorityclass", "important")
    for account in ("default", "handlers"):
        run("kubectl", "create", "serviceaccount", account)

    notes = run("helm", "install", "acme", CHART)
    assert "neither wamp.api nor wardrik.api is set" in notes
    admit_pod(render()["Deployment"])

    for kind in ("ServiceMonitor", "PrometheusRule"):
        define_operator_kind(kind)
    # Without a node the hook would never finish, so its Job is made by hand.
    notes = run("helm", "upgrade", "acme", CHART, "--values", ALL_OPTIONS, "--no-hooks")
    assert "WARNING" not in notes
    assert "wardrik/bearer" in notes
    manifests = render("--values", ALL_OPTIONS)
    create(manifests["Job"])
    for kind, manifest in manifests.items():
        run("kubectl", "get", kind, manifest["metadata"]["name"])
    admit_pod(manifests["Deployment"])
    admit_pod(manifests["Job"])

    with pytest.raises(Refused, match='violates PodSecurity "restricted'):
        admit_pod(render("--set=securityContext.allowPrivilegeEscalation=true")["Deployment"])
