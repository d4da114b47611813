"""Each alert fires on its own fault and on no other, by promtool's evaluation."""

import json
from pathlib import Path

import yaml
from monitoring import ALERTS
from programs import Json, run

# An hour of a run, minute by minute.
HEALTHY = {
    "run_complete{}": "0x60",
    "store_up{}": "1x60",
    "weights_step{}": "0+1x60",
    "workers{}": "4x60",
    "hosts{}": "2x60",
    "tickets_open{}": "8x60",
    # Each of these has a short fault, which is over before anyone should be called.
    'pool_workers{pool="judge"}': "2x56 0x3",
    'environment_failing_hosts{environment="a"}': "0x56 1x3",
    'environment_stuck{environment="a"}': "0x56 1x3",
    # A sound one must not hide another's fault.
    'pool_workers{pool="teacher"}': "2x60",
    'environment_failing_hosts{environment="b"}': "0x60",
    'environment_stuck{environment="b"}': "0x60",
    'host_rollouts_total{outcome="scored"}': "0+100x60",
    'host_rollouts_total{outcome="failed"}': "0+1x60",
    'trainer_metric{name="train/flat_share"}': "0.3x60",
    'trainer_metric{name="train/skipped_not_finite"}': "0x60",
    "worker_requests_in_flight{}": "20x60",
    "refused_requests_total{}": "0x10 3x49",
}
FAULTS = {
    "ServerDown": {"run_complete{}": "0x40 stale"},
    "StoreDown": {"store_up{}": "1x50 0x9"},
    "Stalled": {"weights_step{}": "0+1x20 20x39"},
    "NoWorkers": {"workers{}": "4x30 0x29"},
    "NoHosts": {"hosts{}": "2x30 0x29"},
    "PoolMissing": {'pool_workers{pool="judge"}': "2x50 0x9"},
    "HostFailing": {'environment_failing_hosts{environment="a"}': "0x50 1x9"},
    "EnvironmentStuck": {'environment_stuck{environment="a"}': "0x50 1x9"},
    "RolloutsFailing": {'host_rollouts_total{outcome="failed"}': "0+20x60"},
    "NoSignal": {'trainer_metric{name="train/flat_share"}': "1x60"},
    "GradientsNotFinite": {'trainer_metric{name="train/skipped_not_finite"}': "0x59 1"},
    "WorkerFull": {"worker_requests_in_flight{}": "1024x60"},
    "RequestsRefused": {"refused_requests_total{}": "0+5x60"},
}
FINISHED = {"run_complete{}": "1x40 stale", "weights_step{}": "9x60", "workers{}": "0x60"}


def case(changes: dict[str, str], firing: list[str]) -> Json:
    series = [
        {"series": "rollcage_" + name.replace("{", '{run="r",'), "values": values}
        for name, values in (HEALTHY | changes).items()
    ]
    expected = [{"labels": f'{{alertname="Rollcage{name}", run="r"}}', "value": 1} for name in firing]
    query = 'count by (alertname, run) (ALERTS{alertstate="firing"})'
    check = {"expr": query, "eval_time": "60m", "exp_samples": expected}
    return {"interval": "1m", "input_series": series, "promql_expr_test": [check]}


def test_each_alert_fires_on_its_fault_alone(tmp_path: Path) -> None:
    run("promtool", "check", "rules", ALERTS)
    (group,) = yaml.safe_load(ALERTS.read_text())["groups"]
    assert [rule["alert"] for rule in group["rules"]] == [f"Rollcage{name}" for name in FAULTS]
    cases = [case({}, []), case(FINISHED, []), *(case(fault, [name]) for name, fault in FAULTS.items())]
    (tmp_path / "cases.yaml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": cases}))
    run("promtool", "test", "rules", tmp_path / "cases.yaml")
