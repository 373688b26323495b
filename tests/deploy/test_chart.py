import base64
import subprocess
from pathlib import Path

import pytest
import yaml

import restride
from tests.servers import start_server

CHART = Path(__file__).parents[2] / "deploy/helm/restride"


@pytest.fixture
def render(program):
    def run(*settings):
        command = [program("helm"), "template", "demo", CHART, *(f"--set={setting}" for setting in settings)]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        return {manifest["kind"]: manifest for manifest in yaml.safe_load_all(result.stdout)}

    return run


def pod_of(manifests):
    pod = manifests["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    return pod, container, {each["name"]: each.get("value") or each["valueFrom"] for each in container["env"]}


def test_the_chart_passes_lint_and_has_the_version_of_the_code(program):
    subprocess.run([program("helm"), "lint", "--strict", CHART], check=True)
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == restride.__version__


def test_a_headless_service_a_disruption_budget_and_an_autoscaler_all_find_the_pods(render):
    manifests = render()
    deployment = manifests["Deployment"]
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    assert manifests["Service"]["spec"]["clusterIP"] == "None"
    assert manifests["Service"]["spec"]["selector"] == labels
    assert manifests["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    assert manifests["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    assert "replicas" not in deployment["spec"]


def test_without_the_autoscaler_the_number_of_replicas_is_fixed(render):
    manifests = render("autoscaling.enabled=false", "replicas=5")
    assert "HorizontalPodAutoscaler" not in manifests
    assert manifests["Deployment"]["spec"]["replicas"] == 5


def test_the_probes_use_grpc_health(render):
    _, container, variables = pod_of(render())
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert variables["RESTRIDE_LISTEN"] == f"0.0.0.0:{container[probe]['grpc']['port']}"


def test_a_server_with_the_pods_variables_has_the_budget_that_sized_the_pod(render):
    _, container, variables = pod_of(render("memoryBudgetMiB=1000", "env.RESTRIDE_QUEUE_LIMIT=7"))
    assert container["resources"]["requests"]["memory"] == container["resources"]["limits"]["memory"] == "1756Mi"
    loopback = {"RESTRIDE_LISTEN": "127.0.0.1:0", "RESTRIDE_METRICS_LISTEN": "127.0.0.1:0"}
    with start_server(env=variables | loopback) as server:
        assert server.metric("restride_memory_limit_bytes") == 1000 << 20


def test_the_token_comes_from_a_secret(render):
    manifests = render("token.value=sesame")
    source = pod_of(manifests)[2]["RESTRIDE_TOKEN"]["secretKeyRef"]
    assert source["name"] == manifests["Secret"]["metadata"]["name"]
    assert base64.b64decode(manifests["Secret"]["data"][source["key"]]) == b"sesame"

    manifests = render("token.existingSecret=mine")
    assert pod_of(manifests)[2]["RESTRIDE_TOKEN"] == {"secretKeyRef": {"name": "mine", "key": "token"}}
    assert "Secret" not in manifests


def test_tls_mounts_its_secret_and_probes_without_grpc(render):
    pod, container, variables = pod_of(render("tls.existingSecret=mine", "tls.requireClientCertificate=true"))
    (volume,), (mount,) = pod["volumes"], container["volumeMounts"]
    assert (volume["name"], volume["secret"]["secretName"]) == (mount["name"], "mine")
    for variable, file in {"CERT": "tls.crt", "KEY": "tls.key", "CLIENT_CA": "ca.crt"}.items():
        assert variables[f"RESTRIDE_TLS_{variable}"] == f"{mount['mountPath']}/{file}"
    assert all("tcpSocket" in container[probe] for probe in ("startupProbe", "readinessProbe", "livenessProbe"))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ("token.value=a,token.existingSecret=b", "both set"),
        ("tls.requireClientCertificate=true", "needs tls.existingSecret"),
        ("env.RESTRIDE_MEMORY_LIMIT=8GiB", "set memoryBudgetMiB"),
        ("memoryBudgetMiB=2Gi", "memoryBudgetMiB"),
        ("token.existingsecret=a", "existingsecret"),
    ],
)
def test_a_mistaken_value_is_refused(render, settings, complaint):
    with pytest.raises(subprocess.CalledProcessError) as failure:
        render(settings)
    assert complaint in failure.value.stderr
