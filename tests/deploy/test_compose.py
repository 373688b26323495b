import re
import subprocess
import tomllib
from pathlib import Path

import typer
import yaml

from restride.cli import serve
from restride.io import aws
from tests.deploy.proxy import SETTINGS

DEPLOY = Path(__file__).parents[2] / "deploy"


def published(services):
    return {
        name: [(port["host_ip"], port["published"]) for port in service["ports"]]
        for name, service in services.items()
        if "ports" in service
    }


def port_of(address):
    return int(address.rpartition(":")[2])


def test_only_nginx_is_published_and_on_loopback(compose):
    assert published(compose()["services"]) == {"nginx": [("127.0.0.1", "50051")]}


def test_the_environment_gives_the_token_the_address_and_the_memory(compose):
    services = compose(RESTRIDE_TOKEN="sesame", RESTRIDE_PUBLISH="0.0.0.0:7", RESTRIDE_CONTAINER_MEMORY="1g")[
        "services"
    ]
    assert services["restride"]["environment"]["RESTRIDE_TOKEN"] == "sesame"
    assert int(services["restride"]["mem_limit"]) == 1 << 30
    assert published(services) == {"nginx": [("0.0.0.0", "7")]}


def test_a_profile_adds_prometheus(compose):
    assert "prometheus" not in compose()["services"]
    assert published(compose("--profile", "metrics")["services"])["prometheus"] == [("127.0.0.1", "9090")]


def test_every_variable_of_the_server_but_its_addresses_comes_from_the_environment(compose):
    app = typer.Typer(add_completion=False)
    app.command()(serve.command)
    names = {option.envvar for option in typer.main.get_command(app).params}
    names |= {"RESTRIDE_TOKEN", "RESTRIDE_READ_TOKEN", "RESTRIDE_KERNEL", "RESTRIDE_THREADS", "AWS_SESSION_TOKEN"}
    names |= {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION", "AWS_ENDPOINT_URL"}
    names |= {"RESTRIDE_CACHE_READERS"}
    environment = compose(**dict.fromkeys(names, "mine"))["services"]["restride"]["environment"]
    assert {name for name in names if environment.get(name) != "mine"} == {"RESTRIDE_LISTEN", "RESTRIDE_METRICS_LISTEN"}


def test_every_aws_variable_that_the_code_names_comes_from_the_environment(compose):
    variables = dict.fromkeys(re.findall(r'"(AWS_\w+)"', Path(aws.__file__).read_text()), "mine")
    assert variables and variables.items() <= compose(**variables)["services"]["restride"]["environment"].items()


def test_the_image_has_every_extra_that_a_server_can_use():
    extras = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    installed = re.search(r'"/source\[(.*)\]"', (DEPLOY.parent / "Dockerfile").read_text())[1]
    assert set(installed.split(",")) == extras.keys() - {"torch"}


def test_an_aws_variable_that_is_not_set_is_not_passed_as_empty(compose):
    environment = compose()["services"]["restride"]["environment"]
    assert {value for name, value in environment.items() if name.startswith("AWS_")} == {None}


def test_the_store_and_the_cache_are_on_volumes_that_the_image_gives_to_its_user(compose):
    service = compose()["services"]["restride"]
    folders = {service["environment"][name] for name in ("RESTRIDE_STORE", "RESTRIDE_CACHE_DIR")}
    assert folders == {volume["target"] for volume in service["volumes"] if volume["source"]}
    owned = re.search(
        r"install --directory --owner 10001 --group 10001 (.*)", (DEPLOY.parent / "Dockerfile").read_text()
    )
    assert folders == set(owned[1].split())


def test_an_empty_store_variable_turns_the_store_off(compose):
    assert compose(RESTRIDE_STORE="")["services"]["restride"]["environment"]["RESTRIDE_STORE"] == ""


def test_the_servers_have_a_route_out(compose):
    assert not any(network.get("internal") for network in compose()["networks"].values())


def test_every_container_is_checked_limited_and_sees_nothing_of_the_host(compose):
    for name, service in compose("--profile", "metrics")["services"].items():
        assert service["read_only"] and service["healthcheck"]["test"] and int(service["mem_limit"]), name
        assert all(volume["type"] == "volume" for volume in service.get("volumes", ())), name
        assert Path(service["build"]["context"], "Dockerfile").is_file(), name


def test_a_server_has_drained_before_docker_kills_it(compose):
    service = compose()["services"]["restride"]
    drain_seconds = sum(float(service["environment"][f"RESTRIDE_DRAIN_{part}"]) for part in ("DELAY", "TIMEOUT"))
    assert drain_seconds < float(service["stop_grace_period"].removesuffix("s"))


def test_the_files_agree_on_names_and_ports(compose):
    services, nginx = compose()["services"], SETTINGS.read_text()
    environment = services["restride"]["environment"]
    assert f" restride:{port_of(environment['RESTRIDE_LISTEN'])};" in nginx
    assert f"listen {services['nginx']['ports'][0]['target']} " in nginx
    assert f"listen {services['nginx']['healthcheck']['test'][-1].removeprefix('http://')};" in nginx

    (servers,) = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    (lookup,) = servers["dns_sd_configs"]
    assert (lookup["names"], lookup["port"]) == (["restride"], port_of(environment["RESTRIDE_METRICS_LISTEN"]))


def test_promtool_accepts_the_settings_and_the_alerts(program):
    report = subprocess.check_output([program("promtool"), "check", "config", DEPLOY / "prometheus/prometheus.yml"])
    assert b"SUCCESS: 3 rules found" in report
