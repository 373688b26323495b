import runpy
import socket
import subprocess
from pathlib import Path

import yaml

DEPLOY = Path(__file__).parents[2] / "deploy"


def published(services):
    return {
        name: [(port["host_ip"], port["published"]) for port in service["ports"]]
        for name, service in services.items()
        if "ports" in service
    }


def port_of(address):
    return int(address.rpartition(":")[2])


def test_only_traefik_is_published_and_on_loopback(compose):
    assert published(compose()["services"]) == {"traefik": [("127.0.0.1", "50051")]}


def test_the_environment_gives_the_token_the_address_and_the_memory(compose):
    services = compose(RESTRIDE_TOKEN="sesame", RESTRIDE_PUBLISH="0.0.0.0:7", RESTRIDE_CONTAINER_MEMORY="1g")[
        "services"
    ]
    assert services["restride"]["environment"]["RESTRIDE_TOKEN"] == "sesame"
    assert int(services["restride"]["mem_limit"]) == 1 << 30
    assert published(services) == {"traefik": [("0.0.0.0", "7")]}


def test_a_profile_adds_prometheus(compose):
    assert "prometheus" not in compose()["services"]
    assert published(compose("--profile", "metrics")["services"])["prometheus"] == [("127.0.0.1", "9090")]


def test_every_container_is_checked_limited_and_sees_nothing_of_the_host_but_its_settings(compose):
    for name, service in compose("--profile", "metrics")["services"].items():
        assert service["read_only"] and service["healthcheck"]["test"] and int(service["mem_limit"]), name
        for volume in service.get("volumes", ()):
            if volume["type"] == "bind":
                assert volume["read_only"] and Path(volume["source"]) in DEPLOY.iterdir(), name


def test_a_server_has_drained_before_docker_kills_it(compose):
    service = compose()["services"]["restride"]
    drain_seconds = sum(float(service["environment"][f"RESTRIDE_DRAIN_{part}"]) for part in ("DELAY", "TIMEOUT"))
    assert drain_seconds < float(service["stop_grace_period"].removesuffix("s"))


def test_the_files_agree_on_names_and_ports(compose):
    services = compose()["services"]
    traefik = yaml.safe_load((DEPLOY / "traefik/traefik.yaml").read_text())
    ports = {name: port_of(entry["address"]) for name, entry in traefik["entryPoints"].items()}
    *_, discovery_address, replicas = services["discovery"]["command"]
    assert (
        f"RESTRIDE_LISTEN=0.0.0.0:{replicas.removeprefix('restride:')} " in (DEPLOY.parent / "Dockerfile").read_text()
    )
    assert traefik["providers"]["http"]["endpoint"] == f"http://discovery:{port_of(discovery_address)}"
    assert services["traefik"]["ports"][0]["target"] == ports["grpc"]

    servers, proxy = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    (lookup,) = servers["dns_sd_configs"]
    metrics_port = port_of(services["restride"]["environment"]["RESTRIDE_METRICS_LISTEN"])
    assert (lookup["names"], lookup["port"]) == (["restride"], metrics_port)
    assert proxy["static_configs"] == [{"targets": [f"traefik:{ports['status']}"]}]


def test_discovery_lists_each_address_of_a_name_once_and_in_a_fixed_order(monkeypatch):
    hosts = ["127.0.0.4", "127.0.0.2", "127.0.0.3"]
    answers = [answer for host in hosts for answer in socket.getaddrinfo(host, 50051)]

    def look_up(name, *_):
        if name != "restride":
            raise socket.gaierror
        return answers

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    routes = runpy.run_path(DEPLOY / "traefik/discovery.py")["routes"]([("restride", 50051), ("stopped", 50051)])
    servers = yaml.safe_load(routes)["http"]["services"]["restride"]["loadBalancer"]["servers"]
    assert servers == [{"url": f"h2c://{host}:50051"} for host in sorted(hosts)]


def test_promtool_accepts_the_settings_and_the_alerts(program):
    report = subprocess.check_output([program("promtool"), "check", "config", DEPLOY / "prometheus/prometheus.yml"])
    assert b"SUCCESS: 3 rules found" in report
