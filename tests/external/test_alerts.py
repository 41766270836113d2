import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility.surface import metrics
from tests.helpers import observed, scrape
from tests.lab.process import eventually

pytestmark = pytest.mark.external
ROOT = Path(__file__).parents[2]
RULES = ROOT / "k8s/alerts.yaml"
# For each alert: series that set it off, then the same series when all is well.
CASES = {
    "WaypostDaemonDown": {'up{job="waypost"}': ("0x30", "1x30")},
    "WaypostDaemonDown, once its pod has gone": {'waypost_info{name="m"}': ("1x9 stale", "1x30")},
    "WaypostNoStandby": {"waypost_standbys": ("0x30", "1x30")},
    "WaypostNoStandby, in the database": {"waypost_postgres_synchronous_standby": ("0x30", "1x30")},
    "WaypostEtcdMemberLost": {
        f'etcd_server_has_leader{{job="waypost", n="{n}"}}': ("1x30" if n else "1x5 stale", "1x30")
        for n in range(3)
    },
    "WaypostShopSilent": {"waypost_machine_away_seconds": ("0+60x30", "0x30")},
    "WaypostOutgoingStuck, unless its shop is silent": {
        'waypost_outgoing_oldest_age_seconds{machine="s"}': ("0+60x30", "0+60x30"),
        'waypost_machine_away_seconds{machine="s"}': ("0x30", "0+60x30"),
    },
    "WaypostNoConsumer": {
        "waypost_queue_oldest_age_seconds": ("0+60x30", "0+60x30"),
        "waypost_queue_consumers": ("0x30", "0x30"),
        "waypost_queue_removed_total": ("7x30", "7+1x30"),
    },
    "WaypostPoison": {"waypost_queue_poison_depth": ("1x30", "0x30")},
    "WaypostDiskFilling": {
        "waypost_disk_free_bytes": ("50x30", "400x30"),
        "waypost_disk_bytes": ("1000x30", "1000x30"),
    },
    "WaypostDiskFilling, within hours": {
        "waypost_disk_free_bytes": ("490-5x30", "990-5x30"),
        "waypost_disk_bytes": ("1000x30", "1000x30"),
    },
    "WaypostOffline": {'waypost_mode{mode="offline"}': ("1x30", "0x30")},
    "WaypostOutgoingStuck": {"waypost_outgoing_oldest_age_seconds": ("0+60x30", "5x30")},
    "WaypostDeadLetters": {"waypost_dead_letters": ("2x30", "0x30")},
    "WaypostQueueNearlyFull": {
        "waypost_queue_bytes": ("95x30", "5x30"),
        "waypost_queue_quota_bytes": ("100x30", "100x30"),
    },
    "WaypostMessagesMissing": {"waypost_missing_messages": ("3x30", "0x30")},
    "WaypostSlowDisk": {
        "waypost_commit_seconds_sum": ("0+30x30", "0+1x30"),
        "waypost_commit_seconds_count": ("0+60x30", "0+60x30"),
    },
    "WaypostDirectoryLostEtcd": {"waypost_directory_linked": ("0x30", "1x30")},
    "WaypostReplicationBehind": {
        "waypost_directory_replication_lag_seconds": ("0+60x30", "599x30"),
        "waypost_directory_delay_seconds": ("600x30", "600x30"),
    },
    "WaypostCertificateExpiring": {
        "waypost_certificate_expiry_timestamp_seconds": ("2500000x30", "2700000x30")
    },
}


def test_each_alert_fires_on_trouble_only(tool, tmp_path):
    (group,) = yaml.safe_load(RULES.read_text())["groups"]
    assert {rule["alert"] for rule in group["rules"]} == {case.split(",")[0] for case in CASES}
    tests = [
        {
            "input_series": [{"series": k, "values": v[well]} for k, v in CASES[name].items()],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})',
                    "eval_time": "29m",
                    "exp_samples": [] if well else [{"labels": "{}", "value": 1}],
                }
            ],
            "interval": "1m",
        }
        for name in CASES
        for alert in name.split(",")[:1]
        for well in (False, True)
    ]
    (file := tmp_path / "t.yaml").write_text(
        yaml.dump({"rule_files": [str(RULES)], "tests": tests})
    )
    subprocess.run([tool("promtool"), "check", "rules", RULES], check=True)
    subprocess.run([tool("promtool"), "test", "rules", file], check=True)


def test_each_alert_links_to_a_runbook():
    headings = re.findall("^## (.*)", (ROOT / "docs/runbooks.md").read_text(), re.M)
    links = {f"docs/runbooks.md#{each.lower().replace(' ', '-')}" for each in headings}
    (group,) = yaml.safe_load(RULES.read_text())["groups"]
    assert {rule["annotations"]["runbook_url"] for rule in group["rules"]} <= links


def queries():
    """Those of the dashboard and of the KEDA example."""
    panels = json.loads((ROOT / "k8s/chart/files/dashboard.json").read_text())["panels"]
    found = [target["expr"] for panel in panels for target in panel["targets"]]
    (trigger,) = yaml.safe_load((ROOT / "k8s/examples/keda.yaml").read_text())["spec"]["triggers"]
    return [each.replace("$__rate_interval", "5m") for each in found], trigger["metadata"]["query"]


def test_the_dashboards_queries_parse_and_keda_counts_what_is_not_delayed(tool, tmp_path):
    dashboard, keda = queries()
    series = {"waypost_queue_depth": "250", "waypost_queue_delayed": "50"}
    inputs = [{"series": k + r'{queue="office\\orders"}', "values": v} for k, v in series.items()]
    checks = [{"expr": keda, "exp_samples": [{"labels": "{}", "value": 200}]}]
    checks += [{"expr": f"({each}) unless ({each})", "exp_samples": []} for each in dashboard]
    test = {"input_series": inputs, "promql_expr_test": checks, "interval": "1m"}
    (file := tmp_path / "t.yaml").write_text(yaml.dump({"tests": [test]}))
    subprocess.run([tool("promtool"), "test", "rules", file], check=True)


def test_the_daemons_serve_the_metrics_that_they_and_the_manual_name(lab, postgres, tool):
    machines = lab.machine("m", start=False), lab.machine("p", start=False)
    machines[1].flags += ["--postgres", postgres.url(postgres.new_database())]
    daemons = [observed(each) for each in (lab.directory("ds", start=False), *machines)]
    machines[0].client.send("DIRECT=TCP:127.0.0.1:1\\private$\\far", "outgoing")
    eventually(lambda: "waypost_standbys" in scrape(daemons[-1]))
    texts = [scrape(daemon) for daemon in daemons]
    for text in texts:
        subprocess.run([tool("promtool"), "check", "metrics"], input=text, text=True, check=True)
    for name in set(re.findall(r"waypost_\w+", f"{RULES.read_text()} {queries()}")):
        assert re.search(rf"^(# TYPE )?{name}\b", "".join(texts), re.M), name
    documented = metrics()
    served = set(re.findall(r"^# TYPE (waypost_\w+)", "".join(texts), re.M))
    assert served - {"waypost_commit_seconds_created"} == documented.keys()
    for family in (each for text in texts for each in text_string_to_metric_families(text)):
        for sample in (each for each in family.samples if each.name in documented):
            assert sorted(sample.labels) == documented[sample.name], sample.name
