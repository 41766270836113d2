"""What a real API server makes of the chart and the manifests, and of its own tokens."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.helpers import CLI, refused
from tests.lab.daemons import Lab
from tests.lab.kubernetes import ApiServer
from tests.lab.process import eventually
from tests.lab.programs import program
from tests.lab.secure import Authority
from waypost import Client
from waypost.model.callers import MACHINES
from waypost.model.queues import PROPERTIES

pytestmark = [pytest.mark.external, pytest.mark.timeout(400)]
ROOT = Path(__file__).parents[2]
OVERLAYS = {"base": "k8s", "dev": "k8s/overlays/dev", "per-node": "k8s/overlays/per-node"}


def certs(folder, *arguments):
    return subprocess.check_output([*CLI, "certs", *arguments, "--dir", folder], text=True)


def rendered(overlay):
    text = subprocess.check_output([program("kubectl"), "kustomize", ROOT / OVERLAYS[overlay]])
    return list(yaml.safe_load_all(text))


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("kubernetes")) as lab:
        server = lab.add(ApiServer(lab))
        server.kubectl("apply", "--server-side", "-f-", input=certs(lab.folder, "kubernetes"))
        # Only a namespace that really exists has its policy checked.
        server.kubectl("apply", "-f", ROOT / "k8s/base/namespace.yaml")
        yield server


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_api_server_takes_each_overlay_without_a_warning(api, overlay):
    api.kubectl("apply", "--dry-run=server", "-k", ROOT / OVERLAYS[overlay])


def test_a_pod_that_breaks_the_policy_would_fail_that(api):
    broken = next(each for each in rendered("base") if each["kind"] == "StatefulSet")
    del broken["spec"]["template"]["spec"]["securityContext"]
    done = api.run("apply", "--dry-run=server", "-f-", input=json.dumps(broken))
    assert (done.returncode, 'PodSecurity "restricted' in done.stderr) == (1, True)


def test_a_real_service_account_token_names_the_caller(api, lab):
    authority = Authority(lab.folder / "certs")
    (authority.folder / "jwks.json").write_text(api.kubectl("get", "--raw", "/openid/v1/jwks"))
    machine = authority.protect(lab.machine("m", start=False), MACHINES)
    machine.start()
    api.kubectl("-n", "waypost", "create", "serviceaccount", "till")
    token, create = lab.folder / "token", ("-n", "waypost", "create", "token", "till")
    token.write_text(api.kubectl(*create, "--audience=waypost"))
    with Client(machine.address, token_file=token, **authority.files(None)) as client:
        owner = client.create_queue("./private$/q").security.owner
        assert owner == "system:serviceaccount:waypost:till"
        token.write_text(api.kubectl(*create))
        with refused("ACCESS_DENIED", "Audience"):
            client.list_queues()


def test_token_keys_follow_the_cluster_and_the_last_good_ones_serve_offline(lab):
    api, authority = lab.add(ApiServer(lab)), Authority(lab.folder / "certs")
    api.kubectl("create", "namespace", "waypost")
    api.kubectl("create", "serviceaccount", "qm")
    (account := lab.folder / "account").mkdir()
    shutil.copy(api.authority.folder / "ca.crt", account)
    token = lab.folder / "token"

    def renew_tokens():
        (account / "token").write_text(api.kubectl("create", "token", "qm"))
        token.write_text(api.kubectl("create", "token", "qm", "--audience=waypost"))

    def is_accepted():
        with Client(machine.address, token_file=token, **authority.files(None)) as client:
            return client.list_queues() == []

    renew_tokens()
    authority.issue("m", MACHINES)
    flags = [*authority.flags("m"), "--cluster-tokens", str(account)]
    machine = lab.machine("m", flags=flags, start=False)
    host, _, port = api.address.partition(":")
    machine.environment |= {"KUBERNETES_SERVICE_HOST": host, "KUBERNETES_SERVICE_PORT": port}
    machine.start()
    assert is_accepted()

    api.kill()
    machine.restart()
    assert is_accepted()
    eventually(lambda: "Keeping the last good ones" in machine.log)

    old = token.read_text()
    api.change_its_key()
    api.start()
    renew_tokens()
    eventually(is_accepted)
    token.write_text(old)
    with refused("ACCESS_DENIED", "signature"):
        is_accepted()


def template(values):
    command = [program("helm"), "template", "waypost", ROOT / "k8s/chart", "-nwaypost", "-f-"]
    return subprocess.run(command, input=yaml.dump(values), capture_output=True, text=True)


def objects(values):
    done = template(values)
    assert done.returncode == 0, done.stderr
    found = filter(None, yaml.safe_load_all(done.stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in found}


def manuals_values():
    return yaml.safe_load(
        (ROOT / "docs/kubernetes.md").read_text().split("```yaml")[1].split("```")[0]
    )


def test_the_api_server_takes_the_manuals_values_without_a_warning(api):
    found = objects(manuals_values())
    own = [each for each in found.values() if each["apiVersion"] != "monitoring.coreos.com/v1"]
    api.kubectl("apply", "--dry-run=server", "-f-", input=yaml.dump_all(own))
    rules = yaml.safe_load((ROOT / "k8s/alerts.yaml").read_text())
    assert found["PrometheusRule", "waypost"]["spec"] == rules
    assert json.loads(found["ConfigMap", "waypost-dashboard"]["data"]["waypost.json"])["panels"]


def test_cert_manager_is_asked_for_each_secret_that_a_pod_mounts():
    found = objects({**manuals_values(), "certManager": {"enabled": True}})
    wanted = {name: each["spec"] for (kind, name), each in found.items() if kind == "Certificate"}
    mounted = set(
        re.findall(r'"secret": {[^}]*"secretName": "(.*?)"', json.dumps([*found.values()]))
    )
    assert mounted == {each["secretName"] for each in wanted.values() if not each.get("isCA")}
    assert all(("Issuer", each["issuerRef"]["name"]) in found for each in wanted.values())
    assert wanted["etcd"]["issuerRef"] != wanted["office"]["issuerRef"]
    assert "mq.example.com" in wanted["office"]["dnsNames"]
    assert wanted["office"]["subject"] == {"organizations": [MACHINES]}


def test_a_gateway_takes_the_load_balancers_place():
    hub = {"hosts": ["mq.example.com"], "gateway": {"name": "edge"}}
    found = objects({"machines": {"office": {"hub": hub}}})
    route = found["TLSRoute", "office-hub"]["spec"]
    assert (route["hostnames"], route["parentRefs"]) == (hub["hosts"], [hub["gateway"]])
    ((backend,),) = (rule["backendRefs"] for rule in route["rules"])
    assert found["Service", backend["name"]]["spec"]["ports"][0]["port"] == backend["port"]
    assert ("Service", "office-hub") not in found


@pytest.mark.parametrize(
    ("machines", "cause"),
    [
        ({"office": {"volumes": {}}}, "volumes"),
        ({"etcd": {}}, "etcd"),
        ({"office": {"queues": [{"path": "./q", "transactonal": True}]}}, "transactonal"),
        ({"office": {"restoreFrom": "volume"}}, "postgres.secret"),
        ({"Office": {}}, "Office"),
        ({"office": {"hub": {"hosts": ["mq.example.com"], "allowFrom": []}}}, "allowFrom"),
        ({"office": {"hub": {"hosts": ["mq.example.com:443"]}}}, "hosts"),
        ({"office": {"backups": {"schedule": "hourly"}}}, "schedule"),
    ],
)
def test_the_chart_refuses_bad_values(machines, cause):
    done = template({"machines": machines})
    assert (done.returncode, cause in done.stderr) == (1, True)


def test_the_schema_has_every_property_of_a_queue():
    schema = json.loads((ROOT / "k8s/chart/values.schema.json").read_text())
    assert [*schema["definitions"]["queue"]["properties"]] == ["path", *PROPERTIES]


@pytest.mark.parametrize("file", sorted((ROOT / "k8s/examples").iterdir()), ids=lambda f: f.name)
def test_each_example_is_yaml_of_whole_objects(file):
    for each in yaml.safe_load_all(file.read_text()):
        assert each.keys() == {"apiVersion", "kind", "metadata", "spec"}
