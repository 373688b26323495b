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
    def run(*settings, file=""):
        command = [program("helm"), "template", "demo", CHART, "--values=-", *(f"--set={each}" for each in settings)]
        result = subprocess.run(command, input=file, capture_output=True, text=True, check=True)
        return {manifest["kind"]: manifest for manifest in yaml.safe_load_all(result.stdout)}

    return run


def pod_of(manifests):
    pod = manifests["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    return pod, container, {each["name"]: each.get("value", each.get("valueFrom")) for each in container["env"]}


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


def test_the_read_token_is_an_optional_key_of_the_same_secret(render):
    manifests = render("token.value=sesame", "token.readValue=reader")
    source = pod_of(manifests)[2]["RESTRIDE_READ_TOKEN"]["secretKeyRef"]
    assert source["optional"] and source["name"] == manifests["Secret"]["metadata"]["name"]
    assert base64.b64decode(manifests["Secret"]["data"][source["key"]]) == b"reader"


def volume_at(pod, container, path):
    (name,) = (mount["name"] for mount in container["volumeMounts"] if mount["mountPath"] == path)
    (volume,) = (volume for volume in pod["volumes"] if volume["name"] == name)
    return {key: value for key, value in volume.items() if key != "name"}


def test_with_no_store_a_pod_has_nowhere_to_write(render):
    pod, container, variables = pod_of(render())
    assert "RESTRIDE_STORE" not in variables and "volumes" not in pod
    assert container["securityContext"]["readOnlyRootFilesystem"]


def test_a_store_on_s3_gets_its_keys_and_a_cache_that_the_node_has_room_for(render):
    pod, container, variables = pod_of(
        render("store.url=s3://models/a", "store.existingSecret=aws", "cache.limitGiB=7")
    )
    assert (variables["RESTRIDE_STORE"], variables["RESTRIDE_CACHE_LIMIT"]) == ("s3://models/a", "7GiB")
    assert container["envFrom"] == [{"secretRef": {"name": "aws"}}]
    assert volume_at(pod, container, variables["RESTRIDE_CACHE_DIR"]) == {"emptyDir": {}}
    assert container["resources"]["requests"]["ephemeral-storage"] == "7Gi"


def test_a_store_on_s3_can_have_files_such_as_its_authority(render):
    settings = "store.url=s3://a", "store.filesSecret=mine", "env.SSL_CERT_FILE=/etc/restride/store/ca.crt"
    pod, container, variables = pod_of(render(*settings))
    assert volume_at(pod, container, str(Path(variables["SSL_CERT_FILE"]).parent)) == {"secret": {"secretName": "mine"}}


def test_the_store_and_the_cache_can_be_volumes_of_the_users_choice(render):
    settings = "store.existingClaim=mine", "cache.volume.hostPath.path=/mnt/a", "tls.existingSecret=tls"
    assert pod_of(render(*settings, "cache.readers=all"))[2]["RESTRIDE_CACHE_READERS"] == "all"
    pod, container, variables = pod_of(render(*settings))
    assert variables["RESTRIDE_CACHE_READERS"] == "group"
    assert volume_at(pod, container, variables["RESTRIDE_STORE"]) == {"persistentVolumeClaim": {"claimName": "mine"}}
    assert volume_at(pod, container, variables["RESTRIDE_CACHE_DIR"]) == {"hostPath": {"path": "/mnt/a"}}
    assert f"USER 10001:{pod['securityContext']['fsGroup']}" in (CHART.parents[2] / "Dockerfile").read_text()


@pytest.mark.parametrize("tag", ["20261226", "0", "9007199254740991", "v1.10"])
def test_numbers_are_rendered_as_written(render, tag):
    values = {"A": "4294967296", "B": "-20261226", "C": "0.25", "D": "1234567.5", "E": "false", "F": "4GiB", "G": "0"}
    file = f"""
        image: {{tag: {tag}}}
        drain: {{timeoutSeconds: 2000000}}
        autoscaling: {{maxReplicas: 1000000}}
        env: {{{", ".join(f"{name}: {value}" for name, value in values.items())}}}
    """
    manifests = render(file=file)
    _, container, variables = pod_of(manifests)
    assert container["image"] == pod_of(render(f"image.tag={tag}"))[1]["image"] == f"restride:{tag}"
    assert (values | {"RESTRIDE_DRAIN_TIMEOUT": "2000000"}).items() <= variables.items()
    assert manifests["HorizontalPodAutoscaler"]["spec"]["maxReplicas"] == 1000000


@pytest.mark.parametrize(
    ("file", "complaint"), [("env: {A: 20261226093000123}", "Put it in quotes"), ("image: {tag: 1.10}", "tag")]
)
def test_a_number_that_yaml_has_already_changed_is_refused(render, file, complaint):
    with pytest.raises(subprocess.CalledProcessError) as failure:
        render(file=file)
    assert complaint in failure.value.stderr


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
        ("env.RESTRIDE_STORE=s3://a", "set store.url"),
        ("env.RESTRIDE_CACHE_LIMIT=1GiB", "set cache.limitGiB"),
        ("store.url=s3://a,store.existingClaim=b", "both set"),
        ("store.filesSecret=a", "Set store.url"),
        ("store.url=/models", "url"),
        ("token.readValue=a", "needs token.value"),
        ("memoryBudgetMiB=2Gi", "memoryBudgetMiB"),
        ("token.existingsecret=a", "existingsecret"),
    ],
)
def test_a_mistaken_value_is_refused(render, settings, complaint):
    with pytest.raises(subprocess.CalledProcessError) as failure:
        render(settings)
    assert complaint in failure.value.stderr
